"""On the real Podman that `make test-podman` starts."""

import asyncio
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import docker
import pytest

import anyruntime as ar
from anyruntime._engine.client import EngineError
from anyruntime._engine.mounted_socket import MountedSocket
from anyruntime.testing import CHECKS

from ..support import cli, leaks
from ..support.killing_python import check_only_own_pythons_die
from ..support.specs import BUSYBOX, DEBIAN, source_of
from ..support.waiting import started, until

pytestmark = pytest.mark.podman

PODMAN = ar.PodmanConfig(image=DEBIAN, guest_image=DEBIAN, pull="never")
BARE = ar.PodmanConfig(image=BUSYBOX, guest_image=DEBIAN, pull="never", network="none")
HOLD = f"""
async def main():
    async with ar.create({source_of(PODMAN)}) as rt, ar.create({source_of(BARE)}) as bare:
        await rt.spawn(["sleep", "600"])
        await bare.snapshot(keep=False)
        print(rt.name, bare.name)
        await asyncio.sleep(600)
asyncio.run(main())
"""
SERVE = """
import socket
with socket.create_server(("0.0.0.0", 0)) as server:
    print(server.getsockname()[1], flush=True)
    while True: server.accept()[0].close()
"""
DIAL = "import socket, sys; socket.create_connection((sys.argv[1], int(sys.argv[2])), 2)"


def ask(call, *args, **options):
    """The Docker SDK, as a witness that shares no code with the backend."""
    with docker.APIClient(os.environ["CONTAINER_HOST"], version="1.41") as api:
        return getattr(api, call)(*args, **options)


def everything():
    return {
        *(("container", found["Names"][0][1:]) for found in ask("containers", all=True)),
        *(("network", found["Name"]) for found in ask("networks")),
        *(("snapshot", i["Id"]) for i in ask("images", filters={"label": "anyruntime.snapshot"})),
    }


@pytest.fixture(autouse=True)
def leaves_nothing_in_podman():
    before = everything()
    yield
    leaks.wait_for_removals()
    assert everything() == before


def on_podmans_host(*python_args):
    pid = Path(os.environ["ANYRUNTIME_TEST_PODMAN"], "pid").read_text().strip()
    return ["nsenter", f"--net=/proc/{pid}/ns/net", sys.executable, "-c", *python_args]


def runtime(*args):
    listing = json.loads(cli.runtime(*args, "podman", "--json").stdout)
    return {found["name"] for found in listing["sandboxes"]}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("spec", [PODMAN, BARE], ids=["debian", "lent_python"])
async def test_the_capability_matrix(spec, subtests):
    async with ar.create(spec) as rt:
        assert bool(rt._python_volume) == (spec is BARE)
        for check in CHECKS:
            if not check.skip_reason(rt.capabilities):
                with subtests.test(check.name):
                    await check._run_in(rt)


async def test_a_sandbox_reaches_its_host_but_no_other_sandbox():
    def address(rt, field):
        return ask("inspect_container", rt.id)["NetworkSettings"]["Networks"][rt.name][field]

    async def reaches(rt, host, port):
        return (await rt.run(["python3", "-c", DIAL, host, port])).ok

    async with ar.create(PODMAN) as one, ar.create(PODMAN, network="none") as other:
        server = await one.spawn(["python3", "-c", SERVE])
        target = address(one, "IPAddress"), (await anext(server.stdout)).decode().strip()
        subprocess.run(on_podmans_host(DIAL, *target), check=True)
        await other.set_network("open")
        with subprocess.Popen(on_podmans_host(SERVE), stdout=subprocess.PIPE, text=True) as outside:
            try:
                gateway = address(other, "Gateway"), outside.stdout.readline().strip()
                assert await reaches(other, *gateway)
                assert not await reaches(other, *target)
                await other.set_network("none")
                assert not await reaches(other, *gateway)
            finally:
                outside.kill()
        assert re.findall(r"(\w+):", await other.read_text("/proc/net/dev")) == ["lo"]


@pytest.mark.parametrize(
    ("call", "options"), [("remove_container", {"force": True}), ("kill", {}), ("stop", {})]
)
async def test_a_container_that_is_ended_from_outside_is_an_error(call, options):
    async with ar.create(PODMAN) as rt:
        command = await started(rt, "sleep 60")
        await asyncio.to_thread(ask, call, rt.id, **options)
        with pytest.raises(ar.SandboxGone) as caught:
            await command
        assert caught.value.reason == "lost"


async def test_running_out_of_memory_ends_the_command_or_names_the_cause():
    eat = "exec dd if=/dev/zero of=/dev/null bs=1G count=1"
    wait = "until [ $(cat /proc/1/oom_score_adj) != $(cat /proc/$$/oom_score_adj) ]; do :; done"
    swap_scores = f"{wait}; echo 1000 > /proc/1/oom_score_adj; echo 0 > /proc/$$/oom_score_adj"
    async with ar.create(PODMAN, memory_gb=0.125) as rt:
        assert (await rt.shell(eat)).exit_code == 137
        with pytest.raises(ar.SandboxGone) as caught:
            await rt.shell(f"{swap_scores}; {eat}")
        assert caught.value.reason == "out_of_memory"


@pytest.mark.parametrize("spec", [PODMAN, BARE], ids=["debian", "busybox"])
async def test_killing_python_by_name_spares_the_guest(spec):
    async with ar.create(spec, memory_gb=0.125, pids_limit=100) as rt:
        await check_only_own_pythons_die(rt)


async def test_a_sandbox_that_ends_itself_is_removed_without_a_stop():
    before = everything()
    async with ar.create(PODMAN, idle_timeout=2):
        assert everything() != before
        await until(lambda: everything() == before)


async def test_a_network_goes_when_its_containers_failed_removal_is_tried_again(monkeypatch):
    async def refuse(*_, **__):
        raise EngineError(500, "not now")

    before = everything()
    stuck = await ar.create(BARE).start()
    stuck._container._init = None  # As on a Podman whose processes this one cannot see.
    with monkeypatch.context() as patch:
        patch.setattr(stuck._engine, "delete", refuse)
        with pytest.raises(ar.RemovalFailed, match="not now"):
            await stuck.stop()
    assert everything() - before == {("container", stuck.name), ("network", stuck.name)}
    async with ar.create(BARE):
        pass
    await leaks.removals()
    assert everything() == before


async def test_all_goes_when_the_harness_is_killed(harness):
    before = everything()
    held = harness(HOLD)
    await held.line()
    kinds = sorted(kind for kind, _ in everything() - before)
    assert kinds == ["container", "container", "network", "network", "snapshot"]
    await held.kill()
    await until(lambda: everything() == before)


async def test_with_no_watchdog_the_containers_stop_and_gc_takes_the_rest(harness):
    held = harness(HOLD)
    names = (await held.line()).split()
    async with ar.create(PODMAN) as ours:
        assert runtime("ls") == {*names, ours.name}
        await held.kill(helpers_too=True)
        await until(lambda: [found["Id"] for found in ask("containers")] == [ours.id])
        ask("remove_container", names[0], force=True)  # Its network is left.
        assert runtime("gc") == {*names}
        assert runtime("ls") == {ours.name}
        assert await ours.alive()
    (snapshot,) = await ar.list_snapshots("podman")
    await snapshot.delete()


async def test_a_start_that_is_cancelled_or_fails_leaves_nothing(tmp_path):
    for delay in (0.01, 0.03, 0.06, 0.1, 0.2, 0.4):
        rt = ar.create(PODMAN)
        starting = asyncio.create_task(rt.start())
        await asyncio.sleep(delay)
        starting.cancel()
        await asyncio.wait([starting])
        await rt.stop()
    with pytest.raises(ar.StartFailed, match="Podman could not start"):
        await ar.create(PODMAN, cap_add=["NO_SUCH"]).start()
    with pytest.raises(ar.StartFailed, match="`podman pull missing:1`"):
        await ar.create(PODMAN, image="missing:1").start()


async def test_many_start_at_once_by_a_full_name():
    async def use():
        async with ar.create(PODMAN, image=f"localhost/{DEBIAN}") as rt:
            return (await rt.run(["cat", "/etc/hostname"], check=True)).stdout

    assert len({*await asyncio.gather(*(use() for _ in range(12)))}) == 12


async def test_mounts_limits_and_a_lent_python_are_as_configured(tmp_path):
    for name in ("ro", "rw"):
        (tmp_path / name).mkdir()
    mounts = [f"{tmp_path}/ro:/ro", f"{tmp_path}/rw:/rw:rw"]
    async with ar.create(BARE, mounts=mounts, pids_limit=50, cap_drop=["SYS_CHROOT"]) as rt:
        await rt.write_text("/rw/file", "hi")
        for folder in ("/ro", "/.anyruntime"):
            with pytest.raises(OSError, match="Read-only"):
                await rt.write_text(f"{folder}/file", "hi")
        assert (await rt.run(["python3"])).exit_code == 127
        assert await rt.read_text("/sys/fs/cgroup/pids/pids.max") == "50\n"
        held = re.search(r"CapBnd:\s*(\w+)", await rt.read_text("/proc/self/status"))[1]
        chown, net_raw, sys_chroot = (int(held, 16) >> bit & 1 for bit in (0, 13, 18))
        assert (chown, net_raw, sys_chroot) == (1, 0, 0)
    assert (tmp_path / "rw/file").read_text() == "hi"


@pytest.mark.parametrize(
    "lines",
    ['CMD ["echo", "$A \\"b\\""]', 'WORKDIR /w\nUSER nobody\nENTRYPOINT ["echo"]\nCMD ["a"]'],
)
async def test_a_snapshot_of_a_build_keeps_the_images_settings(tmp_path, lines):
    async def seen(rt):
        return (await rt.shell("cat /built; id; env | grep -v HOSTNAME | sort", check=True)).stdout

    (tmp_path / "Dockerfile").write_text(f"FROM {DEBIAN}\nRUN echo built > /built\n{lines}")
    async with ar.create(PODMAN, image=None, dockerfile=tmp_path) as rt:
        expected, built = await seen(rt), ask("inspect_image", rt._image.id)["Config"]
        first = await rt.snapshot(keep=False)
    async with ar.create(PODMAN, snapshot=first.id) as rt:
        second = await rt.snapshot(keep=False)
        with pytest.raises(ar.SandboxError, match="in use"):
            await first.delete()
    await first.delete()
    async with ar.create(PODMAN, snapshot=second.id) as rt:
        assert await seen(rt) == expected
    kept = ask("inspect_image", second.id)["Config"]
    assert [kept.get(key) or None for key in ("Entrypoint", "Cmd")] == [
        built.get(key) for key in ("Entrypoint", "Cmd")
    ]
    await second.delete()


async def test_a_podman_that_lacks_the_sockets_file_makes_no_folder(tmp_path, monkeypatch):
    async with ar.create(BARE) as rt:
        assert rt._container._init
    mount, elsewhere = MountedSocket.mount, {"Source": str(tmp_path / "folder" / "socket")}
    monkeypatch.setattr(MountedSocket, "mount", lambda self: mount(self) | elsewhere)
    async with ar.create(BARE) as rt:
        assert (await rt.run(["true"])).ok
    assert [*tmp_path.iterdir()] == []


async def test_a_fork_of_a_fork_outlives_its_sources_and_leaves_no_image():
    async with ar.create(PODMAN) as rt:
        await rt.write_text("f", "kept")
        (child,) = await rt.fork(1)
    async with child:
        (grandchild,) = await child.fork(1)
    async with grandchild:
        assert await grandchild.read_text("f") == "kept"
    images = {child._image.id, grandchild._image.id}
    assert not images & {image["Id"] for image in ask("images", all=True)}
