"""Compose on an engine in the VM. The Docker backend's tests cover the project itself."""

import asyncio
import textwrap

import pytest

import anyruntime as ar

from ..support.specs import BUSYBOX, DEBIAN

pytestmark = pytest.mark.compose

ARCHIVES = ("/opt/anyruntime/images/a.tar", "/opt/anyruntime/images/b.tar")


def project(folder, text, **options):
    (folder / "compose.yaml").write_text(textwrap.dedent(text))
    return ar.create("prime", compose=folder, guest_image=DEBIAN, **options)


async def test_a_project_with_a_build_binds_a_secret_and_a_policy(prime, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "f").write_text("bound")
    (tmp_path / "secret").write_text("secret")
    (tmp_path / "Dockerfile").write_text(f"FROM {BUSYBOX}\nRUN echo built > /built\n")
    text = f"""
        services:
          main: {{image: "{DEBIAN}", command: sleep 600, volumes: [./data:/data], secrets: [key]}}
          side: {{build: ., command: httpd -f -p 80 -h /}}
        secrets: {{key: {{file: ./secret}}}}
    """
    async with project(tmp_path, text, network="none", env={"A": "b"}, user="nobody") as rt:
        (sandbox,) = prime.sandboxes()
        assert (rt.id, sandbox["policy"]["allowlist"]) == (sandbox["id"], [])
        assert (sandbox["request"]["memory_gb"], sandbox["request"]["disk_size_gb"]) == (4, 20)
        with pytest.raises(ar.Unsupported, match="Compose project"):
            await ar.connect("prime", rt.name)
        result = await rt.shell("cat /data/f /run/secrets/key; curl -s side/built; echo $A; id -un")
        assert result.stdout == "boundsecretbuilt\nb\nnobody\n"
        endpoint = await rt.service("side").expose(80)
        reader, writer = await asyncio.open_connection(endpoint.host, endpoint.port)
        writer.write(b"GET /built HTTP/1.0\r\n\r\n")
        assert (await reader.read()).endswith(b"built\n")
        writer.close()
        await rt.service("side").set_network(ar.Network(allow=["example.com"]))
        assert prime.sandboxes()[0]["policy"]["allowlist"] == ["example.com"]

        process = await rt.service("side").spawn(["sleep", "600"])
        prime.lose_node(rt.id, "OOM_KILLED")
        for attempt in (process.wait, lambda: rt.run(["true"])):
            with pytest.raises(ar.SandboxGone) as caught:
                await attempt()
            assert caught.value.reason == "out_of_memory"


async def test_a_subclass_keeps_the_project_and_the_policy(prime, tmp_path):
    class Sealed(ar.PrimeRuntime):
        def __init__(self, folder):
            super().__init__(ar.PrimeConfig(compose=folder, network="none", memory_gb=2))

    project(
        tmp_path, f'services: {{main: {{image: "{DEBIAN}", command: sleep 600, hostname: it}}}}'
    )
    async with Sealed(tmp_path) as rt:
        (sandbox,) = prime.sandboxes()
        assert (sandbox["policy"]["allowlist"], sandbox["request"]["memory_gb"]) == ([], 2)
        assert ((await rt.run(["hostname"])).stdout, list(rt.services)) == ("it\n", ["main"])


async def test_a_bad_file_is_refused_before_anything_is_paid_for(prime, tmp_path):
    with pytest.raises(ar.Unsupported, match="privileged"):
        await project(tmp_path, "services: {main: {image: x, privileged: true}}").start()
    assert prime.requests() == []


def debian_host(derive, install, packages="docker.io", **files):
    """A host image whose apt offers `packages`, and runs `install` with those that are chosen."""
    scripts = {
        "apt-cache": f"printf '%s\\n' docker-doc {packages}",
        "apt-get": f'[ "$1" = install ] || exit 0\n{install}',
        **files,
    }
    programs = {f"/usr/local/bin/{name}": f"#!/bin/sh\n{text}\n" for name, text in scripts.items()}
    return derive(files={**programs, **dict.fromkeys(ARCHIVES, "")})


@pytest.mark.parametrize(
    ("packages", "programs", "chosen"),
    [
        ("docker.io iptables", {}, "docker.io iptables"),
        ("docker.io docker-cli docker-buildx", {}, "docker.io docker-cli docker-buildx"),
        ("docker.io docker-cli docker-buildx", {"dockerd": ""}, "docker-cli"),
    ],
    ids=["debian-12", "debian-13", "engine-alone"],
)
async def test_a_failed_install_shows_apt_s_words(
    prime, derive, tmp_path, packages, programs, chosen
):
    host = debian_host(
        derive, 'shift 4; echo "no mirror has $*." >&2; exit 100', packages, **programs
    )
    with pytest.raises(
        ar.StartFailed, match=rf"(?s)could not install it.*no mirror has {chosen}\."
    ):
        await project(tmp_path, "services: {main: {image: x}}", host_image=host).start()


async def test_a_host_whose_engine_fails_shows_the_log(prime, derive, tmp_path):
    install = "printf '#!/bin/sh\\necho no cgroups; exit 1' > /bin/dockerd; chmod +x /bin/dockerd"
    host = debian_host(derive, install, docker="")
    with pytest.raises(ar.StartFailed, match=r"(?s)did not start.*no cgroups"):
        await project(tmp_path, "services: {main: {image: x}}", host_image=host).start()


async def test_each_archive_is_removed_before_the_next_is_loaded(prime, derive, tmp_path):
    dockerd = "echo API listen; exec sleep 600"
    docker = 'case $3 in *b.tar) echo "left:" /opt/anyruntime/images/*; exit 1; esac'
    host = debian_host(derive, "exit 1", dockerd=dockerd, docker=docker)
    with pytest.raises(ar.StartFailed, match=f"left: {ARCHIVES[1]}"):
        await project(tmp_path, "services: {main: {image: x}}", host_image=host).start()
