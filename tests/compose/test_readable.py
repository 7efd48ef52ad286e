"""`readable` lets a project read further folders, and nothing more."""

import os
import random
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import anyruntime as ar
from anyruntime._compose.model import read_model
from anyruntime._compose.program import find_compose

from ..support.specs import BUSYBOX, DEBIAN
from ..support.waiting import until

pytestmark = pytest.mark.compose


@pytest.fixture
def common(folder, write):
    """A folder beside the project, with a link to a file that is in neither."""
    (common := folder.parent / "common").mkdir()
    (common / "data").mkdir()
    (common / "data/f").write_text("bound\n")
    (common / "a.env").write_text("WHO=common\n")
    (common / "Dockerfile").write_text(f"FROM {BUSYBOX}\nCOPY data/f /copied\n")
    write("services: {side: {env_file: a.env}}", "../common/side.yaml")
    (folder.parent / "secret.env").write_text("KEY=s3cret\n")
    (common / "link").symlink_to("../secret.env")
    return common


@pytest.fixture
def read(write, common):
    async def read(text, readable=common):
        compose = ar.Compose(write(text), readable=readable)
        return (await read_model(await find_compose(), compose, "test", 60)).table

    return read


def main(keys, top=""):
    return f"services: {{main: {{{keys}}}}}\n{top}"


READING = [
    main("", "include: [../common/side.yaml]"),
    main("", "include: [{path: ../common/side.yaml, env_file: ../common/a.env}]"),
    main("extends: {file: ../common/side.yaml, service: side}"),
    main("env_file: ../common/a.env"),
    main("label_file: ../common/a.env"),
    main("build: ../common"),
    main("build: {context: ., dockerfile: ../common/Dockerfile}"),
    main("build: {context: ., additional_contexts: {x: ../common/data}}"),
    main("secrets: [s]", "secrets: {s: {file: ../common/a.env}}"),
    main("configs: [c]", "configs: {c: {file: ../common/a.env}}"),
    main("volumes: ['../common:/c:ro', './own:/own']"),
]


@pytest.mark.parametrize("text", READING)
async def test_each_way_to_read_a_folder_takes_its_name(read, text):
    with pytest.raises(ar.Unsupported, match=r"(?s)common.*outside the project.*readable=\["):
        await read(text, readable=())
    assert "main" in (await read(text))["services"]


def bind(options):
    mount = f"type: bind, source: ../common, target: /c, read_only: true, bind: {{{options}}}"
    return main(f"volumes: [{{{mount}}}]")


WRITING = {
    main("volumes: ['../common/data:/d']"): r"data, which the project may only read \(add :ro",
    main("volumes: ['./to-common:/d']"): "to-common, which the project may only read",
    main("", "include: [../common/writes.yaml]"): "writer.volumes: .*may only read",
    main("volumes: ['../common/new:/d:ro']"): "new, which does not exist",
    main("volumes: ['../common:/c:ro,z']"): "selinux: z",
    bind("propagation: rshared"): "propagation: rshared",
    main("volumes: ['.:/all', './to-common:/c:ro']"): "to-common, below a bind",
    main("privileged: true, volumes: ['../common:/c:ro']"): "privileged",
}


@pytest.mark.parametrize("text", WRITING)
async def test_no_way_to_write_to_it_is_allowed(read, write, folder, common, text):
    (folder / "to-common").symlink_to(common)
    write("services: {writer: {volumes: ['./data:/d']}}", "../common/writes.yaml")
    with pytest.raises(ar.Unsupported, match=WRITING[text]) as refusal:
        await read(text)
    assert "readable=" not in str(refusal.value)


LEAVING = [
    main("env_file: ../common/link"),
    main("env_file: ../common/../secret.env"),
    main("", "include: [../common/leaves.yaml]"),
    main("", "include: [../common/linked/side.yaml]"),
    main("volumes: ['../common/link:/l:ro']"),
    main("volumes: ['../common-2:/twin:ro']"),
    main("volumes: ['..:/up:ro']"),
    # The kernel would stay inside, but the engine shortens the path first.
    main("volumes: ['COMMON/deep/../../secret.env:/s:ro']"),
    main("secrets: [s]", "secrets: {s: {file: ../common/link}}"),
    main("build: {context: ../common, dockerfile: link}"),
]


@pytest.mark.parametrize("text", LEAVING)
async def test_no_link_or_dots_lead_out_of_it(read, write, common, text):
    write("services: {side: {env_file: ../secret.env}}", "../common/leaves.yaml")
    (common / "linked/below").mkdir(parents=True)
    write("services: {side: }", "../common/linked/side.yaml")
    (common / "linked/.env").symlink_to("../../secret.env")
    (common / "deep").symlink_to("linked/below")
    with pytest.raises(ar.Unsupported, match="outside the project"):
        await read(text.replace("COMMON", str(common)))


def listen_at(name):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(name)


@pytest.mark.parametrize("make", [listen_at, os.mkfifo])
async def test_a_socket_or_a_pipe_in_it_is_not_bound(read, common, monkeypatch, make):
    """A read-only mount does not stop a service from writing to one."""
    monkeypatch.chdir(common / "data")  # A socket's path must be short.
    make("door")
    for text in (
        main("volumes: ['../common:/c:ro']"),
        main("volumes: ['../common/data/door:/door:ro']"),
        main("secrets: [s]", "secrets: {s: {file: ../common/data/door}}"),
    ):
        with pytest.raises(ar.Unsupported, match=f"socket, pipe or device {common}/data/door"):
            await read(text)
    assert await read(main("volumes: ['../common/data/f:/f:ro']"))


async def test_a_project_inside_it_keeps_its_own_folder(read, folder):
    os.mkfifo(folder / "own-pipe")
    table = await read(main("volumes: ['..:/all:ro', './out:/out']"), readable=folder.parent)
    assert len(table["services"]["main"]["volumes"]) == 2


def test_a_writable_mount_below_a_bind_is_refused(write, common):
    unshare = ["unshare", "--map-root-user", "--mount"]
    if sys.platform != "linux" or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("it takes a mount namespace")
    (point := common / "a mount").mkdir()
    program = """if True:
        import asyncio, subprocess, sys, anyruntime as ar
        from anyruntime._compose.model import read_model
        from anyruntime._compose.program import find_compose
        point, file, common = sys.argv[1:]
        subprocess.run(["mount", "-t", "tmpfs", "none", point], check=True)
        compose = ar.Compose(file, readable=common)
        asyncio.run(read_model(asyncio.run(find_compose()), compose, "test", 60))
    """
    file = write(main("volumes: ['../common:/c:ro']"))
    argv = [*unshare, sys.executable, "-c", program, point, file, common]
    said = subprocess.run(argv, capture_output=True, text=True).stderr
    assert f"which holds the writable mount {point}\n" in said


async def test_it_may_be_a_file_or_a_link_but_must_exist(read, common):
    text = main("env_file: ../common/a.env")
    (alias := common.with_name("alias")).symlink_to(common)
    assert await read(text, readable=common / "a.env") == await read(text, readable=[alias])
    with pytest.raises(ar.ConfigError, match=r"no folder or file at .*comon\. Check `readable`"):
        await read(text, readable=common.with_name("comon"))
    with pytest.raises(ar.ConfigError, match=r"readable\.0: must be a path"):
        await read(text, readable=" ")


def test_it_comes_last_and_a_profile_gives_it_from_its_own_folder(folder, common):
    compose = ar.Compose("a.yaml", "web", {}, False, folder, common)
    assert (compose.directory, compose.readable) == (folder, (common,))
    profile = folder / "profile.toml"
    profile.write_text('type = "docker"\n[compose]\nfiles = "."\nreadable = ["../common"]')
    assert ar.create(profile).config.compose.readable == (common,)


@pytest.mark.parametrize(
    ("keys", "is_allowed"),
    [
        ("networks: [closed]", True),
        ("network_mode: none", True),
        ("networks: [closed, default]", False),
        ("network_mode: bridge", False),
    ],
)
async def test_the_host_may_be_named_only_where_no_route_leads_to_it(read, keys, is_allowed):
    text = main(f"extra_hosts: ['h:host-gateway'], {keys}", "networks: {closed: {internal: true}}")
    if is_allowed:
        assert "host-gateway" in str((await read(text))["services"]["main"]["extra_hosts"])
    else:
        with pytest.raises(ar.Unsupported, match="host-gateway, on a network that is not internal"):
            await read(text)


@pytest.mark.docker
async def test_a_suite_shares_services_builds_and_data(project, write, common, mark):
    (common / "Dockerfile").write_text(f"FROM {BUSYBOX}\nLABEL {mark}\nCOPY data/f /copied")
    # As in real suites, the shared service joins a network that only the task defines.
    shared = "build: ., command: httpd -f -p 80 -h /, extra_hosts: ['h:host-gateway']"
    write(f"services: {{web: {{{shared}, networks: [closed]}}}}", "../common/web.yaml")
    text = """
    include: [{path: ../common/web.yaml}]
    services:
      main:
        extends: {file: ../common/side.yaml, service: side}
        volumes: ["../common:/common:ro"]
        secrets: [key]
        networks: [closed, default]
      borrower: {volumes_from: ["main:rw"]}
    networks: {closed: {internal: true}}
    secrets: {key: {file: ../common/data/f}}
    """
    async with project(text, readable=common) as rt:
        seen = await rt.shell("echo $WHO; cat /common/data/f /run/secrets/key; curl -s web/copied")
        assert seen.stdout == "common\nbound\nbound\nbound\n"
        assert "No such file" in (await rt.run(["cat", "/common/link"])).stderr
        for service in (rt, rt.service("borrower")):
            for path in ("/common/new", "/common/data/f"):
                assert "Read-only" in (await service.run(["touch", path])).stderr
        assert "Read-only" in (await rt.run(["touch", "/run/secrets/key"])).stderr


@pytest.mark.docker
async def test_the_hosts_name_leads_nowhere_on_an_internal_network(project, main_engine):
    """The host is the throwaway engine's own network namespace."""
    port = str(random.randrange(20000, 30000))
    serve = f"httpd -p {port} -h /etc && echo up && exec sleep 600"
    server = main_engine.docker("run", "-d", "--network=host", BUSYBOX, "sh", "-c", serve).strip()
    fetch = ["curl", "-sf", "--connect-timeout", "2", f"h:{port}/passwd"]
    keys = "extra_hosts: ['h:host-gateway'], networks: [closed]"
    try:
        await until(lambda: main_engine.docker("logs", server))
        plain = main_engine.docker("run", "--rm", "--add-host=h:host-gateway", DEBIAN, *fetch)
        assert plain.startswith("root:")
        async with project(main(keys, "networks: {closed: {internal: true}}")) as rt:
            assert (await rt.run(fetch)).exit_code in (7, 28)  # No connection, or none in time.
    finally:
        main_engine.docker("rm", "--force", server)


@pytest.mark.slow
async def test_on_prime_the_folders_reach_the_vm_and_links_stay_links(prime, write, common):
    (common / "data/link").symlink_to(common / "link")
    text = """
    include: [../common/side.yaml]
    services:
      main:
        build: ../common
        volumes: ["../common/data:/data:ro", "/etc/hosts:/hosts:ro"]
        secrets: [key]
    secrets: {key: {file: ../common/a.env}}
    """
    compose = ar.Compose(write(text), readable=[common, "/etc/hosts"])  # The VM has one too.
    async with ar.create("prime", compose=compose, guest_image=DEBIAN) as rt:
        seen = await rt.shell("cat /copied /data/f /run/secrets/key /data/link; touch /data/f")
        assert seen.stdout == "bound\nbound\nWHO=common\n"
        assert "No such file" in seen.stderr
        assert "Read-only" in seen.stderr
        assert (await rt.service("side").shell("echo $WHO")).stdout == "common\n"
        assert await rt.read_text("/hosts") == Path("/etc/hosts").read_text()
