"""Compose on an engine in the VM. The Docker backend's tests cover the project itself."""

import asyncio
import textwrap

import pytest

import anyruntime as ar

from ..support.specs import BUSYBOX, DEBIAN

pytestmark = pytest.mark.compose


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


async def test_a_bad_file_is_refused_before_anything_is_paid_for(prime, tmp_path):
    with pytest.raises(ar.Unsupported, match="privileged"):
        await project(tmp_path, "services: {main: {image: x, privileged: true}}").start()
    assert prime.requests() == []


@pytest.mark.parametrize(
    ("apt", "message"),
    [
        ("echo no mirror >&2; exit 100", "(?s)could not install it.*no mirror"),
        (
            "printf '#!/bin/sh\\necho no cgroups; exit 1' > /bin/dockerd; chmod +x /bin/dockerd",
            "(?s)did not start.*no cgroups",
        ),
    ],
)
async def test_a_host_whose_engine_fails_shows_the_log(prime, derive, tmp_path, apt, message):
    host = derive(files={"/usr/local/bin/apt-get": f"#!/bin/sh\n{apt}\n"})
    with pytest.raises(ar.StartFailed, match=message):
        await project(tmp_path, "services: {main: {image: x}}", host_image=host).start()
