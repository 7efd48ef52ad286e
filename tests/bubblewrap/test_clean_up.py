"""However a sandbox or its harness ends, no process, mount, cgroup or folder is left."""

import asyncio
import os
import signal
import time
from pathlib import Path

import pytest

import anyruntime as ar
from anyruntime._linux.id_mapping import IdMapping
from anyruntime._store.store import Store
from anyruntime.backends.bubblewrap._folder import SandboxFolder

from ..support import leaks
from ..support.specs import BUBBLEWRAP, source_of
from ..support.waiting import allowing_for_load, cancel_after, growing_delays, started, until

pytestmark = pytest.mark.bubblewrap

BUSY = """
async def main():
    limited = "resource_limits" in ar.create({spec}).capabilities
    async with ar.create({spec}, **({{"cpus": 1, "memory_gb": 1}} if limited else {{}})) as rt:
        await rt.shell("mkdir -p a/b; chown -R 65534 a; chmod 0 a; setsid sleep 600 &")
        print(rt.name, (await rt.snapshot(keep=False)).id)
        await asyncio.sleep(600)
asyncio.run(main())
"""


def pids_named(root, text):
    return [pid for pid, command in leaks.descendants(root).items() if command.startswith(text)]


async def busy(harness):
    program = harness(BUSY.format(spec=source_of(BUBBLEWRAP)))
    name, snapshot = (await program.line()).split()
    assert pids_named(program.pid, "sleep 600")
    assert leaks.stored_sandboxes(program.pid) == [name]
    assert bool(leaks.cgroups_of(name)) == ("resource_limits" in ar.create(BUBBLEWRAP).capabilities)
    assert name not in Path("/proc/self/mountinfo").read_text()
    return program, name, snapshot, leaks.descendants(program.pid)


@pytest.mark.parametrize("is_frozen", [False, True])
async def test_a_killed_harness_leaves_nothing(harness, store, is_frozen):
    program, name, snapshot, helpers = await busy(harness)
    if is_frozen:  # The guest then cannot notice that its stream has ended.
        os.kill(*pids_named(program.pid, "anyruntime"), signal.SIGSTOP)
    await program.kill()
    await until(lambda: not leaks.still_running(helpers))
    assert not (store.sandboxes / name).exists() and not leaks.cgroups_of(name)
    assert await store.find_snapshot(snapshot) is None


@pytest.mark.alone
async def test_gc_removes_what_a_killed_harness_and_its_watchdog_left(harness, store):
    program, name, snapshot, helpers = await busy(harness)
    os.kill(*pids_named(program.pid, "anyruntime"), signal.SIGSTOP)
    os.kill(*(pid for pid, command in helpers.items() if "watchdog" in command), signal.SIGKILL)
    await program.kill()
    assert name in [found.name for found in await ar.gc(BUBBLEWRAP)]
    await until(lambda: not leaks.still_running(helpers))
    assert not (store.sandboxes / name).exists() and not leaks.cgroups_of(name)
    assert await store.remove_snapshot(snapshot)


async def test_when_stop_returns_every_process_is_dead_even_if_the_guest_was_frozen():
    rt = await ar.create(BUBBLEWRAP).start()
    await rt.shell("for n in 1 2 3; do setsid sleep 600 & done")
    await until(lambda: len(pids_named(os.getpid(), "sleep 600")) == 3)
    inside = [*pids_named(os.getpid(), "sleep 600"), *pids_named(os.getpid(), "anyruntime")]
    os.kill(inside[-1], signal.SIGSTOP)
    await rt.stop()
    assert leaks.still_running(inside) == []
    assert rt.name not in [found.name for found in await ar.list_sandboxes(BUBBLEWRAP)]


async def test_a_guest_that_is_killed_from_outside_is_no_exit_code(rt):
    running = await started(rt, "sleep 60")
    os.kill(*pids_named(os.getpid(), "anyruntime"), signal.SIGKILL)
    with pytest.raises(ar.SandboxGone, match="killed from outside"):
        await running


async def test_a_sandbox_outlives_its_bwrap_and_still_ends_at_the_stop(store):
    async with ar.create(BUBBLEWRAP, network="none") as rt:
        (guest,) = pids_named(os.getpid(), "anyruntime")
        (parent,) = (
            pid
            for pid, row in leaks.process_table().items()
            if row[0] == os.getpid() and "bwrap" in row[-1]
        )
        os.kill(parent, signal.SIGKILL)
        await until(lambda: not leaks.still_running([parent]))
        assert (await rt.run(["true"])).ok
        os.kill(guest, signal.SIGSTOP)
    assert leaks.still_running([guest]) == []


async def test_a_name_that_is_a_path_removes_nothing(store):
    stray = ar.SandboxInfo(type="bubblewrap", id="x", name="../layers", created=0, labels={})
    with pytest.raises(ar.ConfigError, match="not a sandbox's name"):
        await ar.remove_sandbox(BUBBLEWRAP, stray)


async def test_a_loop_that_ends_takes_its_sandboxs_folder_along(store):
    rt = await asyncio.to_thread(asyncio.run, ar.create(BUBBLEWRAP).start())
    assert not (store.sandboxes / rt.name).exists()
    await rt.stop()


def processes_of(name):
    """An orphan is no descendant of ours, but its command line has the sandbox's folder."""
    return [row[-1][:99] for row in leaks.process_table().values() if f"/{name}/" in row[-1]]


async def test_a_start_that_is_cancelled_in_its_launch_leaves_no_orphan():
    for delay in growing_delays(1.15):
        rt = ar.create(BUBBLEWRAP, network="none")
        if not (await cancel_after(delay, rt.start())).cancelled():
            break
        await until(lambda rt=rt: not processes_of(rt.name))
    assert processes_of(rt.name)
    await rt.stop()


KILLED_AT_THE_LAUNCH = """
from anyruntime.backends.bubblewrap._folder import SandboxFolder
def die(folder, pid, note=SandboxFolder.note_launcher):
    note(folder, pid)
    print(folder.name, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
SandboxFolder.note_launcher = die
ar.sync.create({spec}).start()
"""


@pytest.fixture
def stalling_mount(tmp_path, monkeypatch):
    (tmp_path / "mount").write_text(f"#!/bin/sh\n: > {tmp_path}/ran; sleep 600\n")
    (tmp_path / "mount").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr("anyruntime.backends.bubblewrap._machine._found", {})
    return tmp_path / "ran"


@pytest.mark.parametrize("stalls", [False, True])
async def test_a_harness_that_is_killed_at_the_launch_leaves_no_orphan(
    harness, store, request, stalls
):
    if stalls:
        request.getfixturevalue("stalling_mount")
    name = await harness(KILLED_AT_THE_LAUNCH.format(spec=source_of(BUBBLEWRAP))).line()
    await until(lambda: not (store.sandboxes / name).exists() and not processes_of(name))


async def test_a_launcher_that_stalls_is_killed(stalling_mount):
    rt = ar.create(BUBBLEWRAP, start_timeout=allowing_for_load(0.5))
    with pytest.raises(ar.StartFailed, match="its mounts took too long"):
        await rt.start()
    assert stalling_mount.exists()
    await until(lambda: not processes_of(rt.name))


async def test_a_sandbox_that_loses_its_networks_program_says_so():
    async with ar.create(BUBBLEWRAP) as rt:
        running = await started(rt, "sleep 60")
        found = leaks.descendants(os.getpid()).items()
        os.kill(*(pid for pid, command in found if "slirp4netns" in command), signal.SIGKILL)
        with pytest.raises(ar.SandboxGone, match="carries its network"):
            await running


async def test_a_folder_with_an_empty_record_is_listed_and_can_be_removed(tmp_path):
    config = ar.create(BUBBLEWRAP, store=tmp_path).config
    (folder := Store(IdMapping.current(), tmp_path).sandboxes / "anyruntime-cut").mkdir(
        parents=True
    )
    (folder / "record.json").touch()
    assert await ar.list_sandboxes(config) == []
    os.utime(folder / "record.json", (0, 0))
    (found,) = await ar.list_sandboxes(config)
    await ar.remove_sandbox(config, found)
    assert (found.owner, folder.exists()) == (None, False)


async def test_a_network_program_that_is_frozen_is_killed_when_the_network_closes():
    async with ar.create(BUBBLEWRAP) as rt:
        found = leaks.descendants(os.getpid()).items()
        (helper,) = (pid for pid, command in found if "slirp4netns" in command)
        os.kill(helper, signal.SIGSTOP)
        await rt.set_network("none")
        assert helper not in leaks.process_table()
        assert (await rt.run(["true"])).ok


@pytest.fixture
def network_program(tmp_path, monkeypatch):
    """Puts a script in the place of slirp4netns."""

    def write(script):
        path = tmp_path / "slirp4netns"
        path.write_text(f"#!/bin/bash\nPATH=/usr/bin:/bin\ncd {tmp_path}\n{script}\n")
        path.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    return write


async def test_a_network_program_that_fails_is_quoted(network_program):
    network_program("echo noise; echo 'no tap for you' >&2")
    with pytest.raises(ar.StartFailed, match=r"could not open the network: no tap for you"):
        await ar.create(BUBBLEWRAP).start()


async def test_a_network_that_opens_during_the_stop_leaves_no_program(
    rt, network_program, tmp_path
):
    network_program(
        "echo $$ > pid; until [ -e go ]; do sleep 0.01; done\n"
        'for word; do [[ $word == --ready-fd=* ]] && echo >&"${word#*=}"; done; exec cat'
    )
    opening = asyncio.create_task(rt.set_network("open"))
    await until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
    await rt.stop()
    await leaks.removals()
    (tmp_path / "go").touch()
    await asyncio.gather(opening, return_exceptions=True)
    assert int((tmp_path / "pid").read_text()) not in leaks.process_table()


async def test_many_stops_at_once_take_turns_and_leave_nothing(monkeypatch):
    monkeypatch.setattr("anyruntime.backends.bubblewrap._sandbox._MOST_REMOVING", 1)
    monkeypatch.setattr("anyruntime._kit.background._MOST_RUNNING", 0)
    runtimes = [await ar.create(BUBBLEWRAP).start() for _ in range(4)]
    assert len(leaks.stored_sandboxes(os.getpid())) == 4
    delete, steps = SandboxFolder._delete, []

    async def noted(folder):
        steps.append("begun")
        await asyncio.sleep(0.05)
        existed = await delete(folder)
        steps.append("ended")
        return existed

    monkeypatch.setattr(SandboxFolder, "_delete", noted)
    await asyncio.gather(*(rt.stop() for rt in runtimes))
    assert steps == ["begun", "ended"] * 4
    assert leaks.stored_sandboxes(os.getpid()) == []


async def test_a_removal_gets_over_a_record_that_is_renamed_under_it(store, monkeypatch):
    (folder := SandboxFolder(store, f"anyruntime-{os.urandom(6).hex()}", 30)).own()
    folder.make({}, {})

    def list_then_rename(path):
        names = os.listdir(path)
        folder.mark_ended()
        return names

    monkeypatch.setattr("anyruntime.backends.bubblewrap._folder.names_in", list_then_rename)
    await folder.remove()
    assert not folder.path.exists()


def test_a_loop_that_ends_while_the_folder_is_being_made_leaves_none(store, monkeypatch):
    make, made = SandboxFolder.make, []

    def make_slowly(folder, *args):
        made.append(folder.path)
        time.sleep(0.3)
        make(folder, *args)

    async def main():
        starting = asyncio.create_task(ar.create(BUBBLEWRAP, network="none").start())
        await until(lambda: made or starting.done())

    monkeypatch.setattr(SandboxFolder, "make", make_slowly)
    asyncio.run(main())
    assert [path.exists() for path in made] == [False]


async def test_a_harness_that_ignores_sigchld_still_removes_its_sandbox(harness):
    program = harness(f"""
        from tests.support import leaks
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # slirp4netns would inherit that, and fail.
        with ar.sync.create({source_of(BUBBLEWRAP)}, network="none") as rt:
            rt.shell("touch $(seq 300)", check=True)  # So many files take `rm`.
            print(len(leaks.stored_sandboxes(os.getpid())))
        leaks.wait_for_removals()
        print(len(leaks.stored_sandboxes(os.getpid())))
    """)
    assert [await program.line(), await program.line(), await program.wait()] == ["1", "0", 0]
