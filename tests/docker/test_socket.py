"""On a local engine the guest dials a mounted socket. Elsewhere it uses the attached stream."""

import json
import os
import socket
import stat
import tempfile
from contextlib import ExitStack

import docker
import pytest

import anyruntime as ar
from anyruntime._engine.mounted_socket import MountedSocket

from ..support import leaks
from ..support.specs import BARE_DOCKER, DOCKER, GVISOR, source_of
from ..support.waiting import until

pytestmark = pytest.mark.docker

CREATE, START = "POST /containers/create", "POST /containers/.*/start"
TARGET = "/dev/.anyruntime"
DIAL = f"import socket; socket.socket(socket.AF_UNIX).connect({TARGET!r})"


def is_on_socket(rt):
    return getattr(rt._link, "peer", None) is not None


async def works(rt):
    data = os.urandom(1 << 20)
    return (await rt.run(["cat"], input=data)).stdout_bytes == data


@pytest.mark.parametrize(
    "options",
    [{}, {"read_only": True, "user": "1234:1234", "cap_drop": "ALL", "workdir": "/"}],
    ids=["root", "confined"],
)
async def test_the_socket_takes_the_attached_streams_place(proxy, local, scratch_root, options):
    async with ar.create(local, **options) as rt:
        proxy.cut_streams()
        assert await works(rt)
        assert len(leaks.socket_files(scratch_root)) == 1
    assert leaks.socket_files(scratch_root) == []


async def test_a_command_can_neither_dial_the_socket_nor_change_its_file(rt, scratch_root):
    assert is_on_socket(rt)
    assert "ConnectionRefusedError" in (await rt.run(["python3", "-c", DIAL])).stderr
    for script in ("chmod 4777 $0", "chown 1 $0", "echo x > $0", "rm $0", "touch $0/x"):
        assert not (await rt.run(["sh", "-c", script, TARGET])).ok, script
    (file,) = leaks.socket_files(scratch_root)
    assert (file.stat().st_mode, file.stat().st_uid) == (stat.S_IFSOCK | 0o666, os.getuid())


@pytest.mark.parametrize(("count", "has_room"), [(3, True), (30, False)])
async def test_callers_without_the_secret_get_nothing(proxy, local, scratch_root, count, has_room):
    callers = []

    async def dial_first(request):
        for number in range(count):
            caller = stack.enter_context(socket.socket(socket.AF_UNIX))
            caller.setblocking(False)
            if not caller.connect_ex(str(*leaks.socket_files(scratch_root))):
                caller.send(b"0123456789abcdef"[: 16 * (number % 2)])
                callers.append(caller)
        await request.forward()

    proxy.on(START, dial_first)
    with ExitStack() as stack:
        async with ar.create(local) as rt:
            assert (await works(rt), is_on_socket(rt)) == (True, has_room)
            assert {caller.recv(1) for caller in callers} == {b""}


async def test_an_engine_that_lacks_the_file_is_asked_once_and_makes_no_folder(
    proxy, local, tmp_path, monkeypatch
):
    mount = MountedSocket.mount
    elsewhere = {"Source": str(tmp_path / "folder" / "socket")}
    monkeypatch.setattr(MountedSocket, "mount", lambda self: mount(self) | elsewhere)
    for _ in range(2):
        async with ar.create(local) as rt:
            assert await works(rt)
    assert [request.mounts_socket for request in proxy.seen(CREATE)] == [True, False, False]
    assert [*tmp_path.iterdir()] == []


async def test_an_engine_that_fails_the_start_with_the_mount_is_asked_once(proxy, local):
    proxy.fail(START, 500, times=1)
    for _ in range(2):
        async with ar.create(local) as rt:
            assert await works(rt)
    assert [request.mounts_socket for request in proxy.seen(CREATE)] == [True, False, False]


async def test_one_failure_does_not_rule_out_a_socket_that_has_worked(proxy, local):
    used = []
    for fails in (False, True, False):
        proxy.fail(START, 500, times=int(fails))
        async with ar.create(local) as rt:
            used.append(is_on_socket(rt))
    assert used == [True, False, True]


async def test_a_guest_that_cannot_dial_needs_no_second_container(main_engine, proxy, local):
    for _ in range(2):
        async with ar.create(GVISOR, docker_host=proxy.host) as rt:
            assert (await works(rt), is_on_socket(rt)) == (True, False)
    assert [request.mounts_socket for request in proxy.seen(CREATE)] == [True, False]


@pytest.mark.parametrize("name", ["missing", "long" * 30])
async def test_a_temporary_folder_that_takes_no_socket_fails_no_start(tmp_path, monkeypatch, name):
    (tmp_path / ("long" * 30)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / name))
    async with ar.create(DOCKER, network="none") as rt:
        assert (await works(rt), is_on_socket(rt)) == (True, False)
    assert leaks.socket_files(tmp_path / name) == []


async def test_no_mount_point_is_made_in_a_folder_of_the_host(proxy, local, tmp_path):
    proxy.fail(CREATE, 500)
    overlay = {"HostConfig": {"Binds": [f"{tmp_path}:/dev/"]}}
    for options in ({"mounts": f"{tmp_path}:/dev:rw"}, {"container_overlay": overlay}):
        with pytest.raises(ar.StartFailed, match="staged failure"):
            await ar.create(local, **options).start()
    assert [request.mounts_socket for request in proxy.seen(CREATE)] == [False, False]


async def test_stderr_explains_a_python_that_fails_after_it_has_dialled(derive):
    hide = "import sys; sys.modules['_ctypes'] = None;"
    shim = f'#!/bin/sh\nfor last; do :; done; exec /usr/bin/python3 -c "{hide}$last"'
    image = derive("ENV PATH=/shims:/usr/bin", files={"/shims/python3": shim})
    with pytest.raises(ar.StartFailed, match="ModuleNotFoundError: import of _ctypes halted"):
        await ar.create(DOCKER, image=image, guest_image="anyruntime-test:missing").start()


async def test_the_socket_is_in_no_snapshot_and_does_not_hinder_a_copy(engine):
    async with ar.create(BARE_DOCKER) as rt:
        assert is_on_socket(rt)
        snapshot = await rt.snapshot(keep=False)
        assert b"root" in b"".join(engine.api.get_archive(rt.id, "/etc/passwd")[0])
    try:
        assert TARGET not in json.dumps(engine.api.inspect_image(snapshot.id))
        container = engine.containers.create(snapshot.id, ["true"])
        try:
            with pytest.raises(docker.errors.NotFound):
                container.get_archive(TARGET)
        finally:
            container.remove()
    finally:
        await snapshot.delete()


@pytest.mark.parametrize("moment", ["starting", "running"])
async def test_a_killed_harness_leaves_no_file(proxy, local, harness, engine, scratch_root, moment):
    if moment == "starting":
        proxy.on("POST .*/attach", lambda request: request.hang())
    program = harness(f"rt = ar.sync.create({source_of(local)}); rt.start(); print(); input()")
    await (program.line() if moment == "running" else until(lambda: proxy.seen("POST .*/attach")))
    assert leaks.socket_files(scratch_root)
    await program.kill()
    await program.close()
    assert (leaks.socket_files(scratch_root), leaks.containers_of(engine, program.pid)) == ([], [])


async def test_the_next_harness_removes_what_one_left_with_no_watchdog(
    rt, harness, engine, scratch_root
):
    ours, source = leaks.socket_files(scratch_root), source_of(BARE_DOCKER)
    killed = harness(f"rt = ar.sync.create({source}); rt.start(); print(); input()")
    await killed.line()
    await killed.kill(helpers_too=True)
    assert len(leaks.socket_files(scratch_root)) == 2
    assert await harness(f"with ar.sync.create({source}): pass").wait() == 0
    assert leaks.socket_files(scratch_root) == ours
    await until(lambda: not leaks.containers_of(engine, killed.pid))
