"""A runtime that its user has dropped is stopped, and one that is still in use never is."""

import asyncio
import copy
import dataclasses
import gc
import itertools
import logging
import os
import pickle
import threading
import warnings
import weakref

import pytest

import anyruntime as ar

from ..support import leaks
from ..support.backends import PlainConfig, PlainRuntime, SpawnOnlyRuntime
from ..support.guestless import GroupProcess, GuestlessConfig, GuestlessRuntime
from ..support.specs import DEBIAN, DOCKER, on_channel_backends, on_every_backend, source_of
from ..support.waiting import until


@pytest.fixture
def drops():
    """Collects garbage, and returns the text of each warning so far."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", ".* was dropped", ResourceWarning)

        def so_far():
            gc.collect()
            return [str(warning.message) for warning in caught]

        yield so_far


@pytest.fixture
def stopped(caplog):
    """Waits until the sandbox of this name has been removed."""
    caplog.set_level(logging.DEBUG, "anyruntime")  # At this level, tasks follow each command.

    def has_stopped(name):
        events = [record for record in caplog.records if getattr(record, "event", "") == "stop"]
        return (name, "ok") in [(record.sandbox_name, record.outcome) for record in events]

    return lambda name: until(lambda: has_stopped(name))


async def dropped(drops, name):
    [warning] = await until(drops)
    assert name in warning


@on_every_backend()
async def test_it_is_stopped_whatever_still_runs_in_it(spec, drops, stopped):
    rt = await ar.create(spec, lifetime="10m").start()
    await rt.spawn(["sleep", "600"])
    await rt.bind(cwd="/").start_job(["sleep", "600"])
    await rt.session()
    await rt.expose(8000)
    name = rt.name
    assert drops() == []
    del rt
    await dropped(drops, name)
    await stopped(name)


@on_channel_backends()
@pytest.mark.slow("docker")
async def test_a_blocking_one_is_stopped(spec, drops, stopped):
    rt = ar.sync.create(spec).start()
    process, name = rt.spawn(["cat"]), rt.name
    del rt
    assert drops() == []
    process.write("x")
    assert next(process.stdout) == b"x"
    del process
    await dropped(drops, name)
    await stopped(name)


async def _view(rt):
    return rt.bind(cwd="/").bind(user=None)


async def _copy(rt):
    return copy.copy(rt)


async def _stdout(rt):
    return (await rt.spawn(["cat"])).stdout


async def _text(rt):
    return (await rt.spawn(["cat"])).stderr_text()


async def _call(rt):
    return asyncio.create_task(rt.run(["sleep", "600"]))


HOLDERS = {
    "view": _view,
    "copy": _copy,
    "process": lambda rt: rt.spawn(["cat"]),
    "process_of_a_view": lambda rt: rt.bind().spawn(["cat"]),
    "stdout": _stdout,
    "text": _text,
    "job": lambda rt: rt.start_job(["sleep", "600"]),
    "session": lambda rt: rt.session(),
    "exposed": lambda rt: rt.expose(8000),
    "reached": lambda rt: rt.reach_host(8000),
    "call": _call,
}


@pytest.mark.parametrize("make", HOLDERS.values(), ids=HOLDERS)
async def test_it_lives_while_a_part_of_it_is_held(make, drops, stopped):
    rt = await ar.create().start()
    held, name, peek = await make(rt), rt.name, weakref.ref(rt)
    del rt
    assert drops() == []
    assert (await peek().run(["true"])).ok
    if isinstance(held, asyncio.Task):
        held.cancel()
    del held
    await dropped(drops, name)
    await stopped(name)


async def test_a_call_that_nobody_holds_runs_to_its_end(tmp_path, drops, stopped):
    rt = await ar.create(workdir=tmp_path).start()
    name, results = rt.name, []
    task = asyncio.create_task(rt.shell(": > begun; until [ -e go ]; do sleep 0.02; done"))
    task.add_done_callback(lambda task: results.append(task.result()))
    del rt, task
    await until((tmp_path / "begun").exists)
    assert drops() == []
    (tmp_path / "go").touch()
    await stopped(name)
    assert results[0].ok


async def test_one_in_a_cycle_may_be_collected_on_another_thread(drops, stopped):
    cycle = [await ar.create().start()]
    cycle.append(cycle)
    name, peek = cycle[0].name, weakref.ref(cycle[0])
    del cycle
    # A collection does nothing while another thread is in one.
    await until(lambda: asyncio.to_thread(lambda: gc.collect() >= 0 and peek() is None))
    await stopped(name)
    await dropped(drops, name)


async def test_one_that_has_ended_or_never_started_is_collected_in_silence(drops):
    unstarted, expired = ar.create(), await ar.create().start()
    expired._channel.end("lifetime")  # As its timer does.
    async with ar.create() as used:
        await used.spawn(["cat"])
    states = [weakref.ref(rt._lifecycle) for rt in (unstarted, expired, used)]
    del unstarted, expired, used
    await until(lambda: drops() or not any(state() for state in states))
    assert drops() == []


async def test_a_stopped_one_is_collected_although_it_refers_to_its_handles(drops):
    async def use():
        async with ar.create() as rt:
            rt.view, job = rt.bind(cwd="/"), await rt.start_job(["sleep", "600"])
        with pytest.raises(ar.SandboxGone):  # The job keeps this error, and so this frame.
            await job.wait()
        return weakref.ref(rt)

    peek = await use()
    await until(lambda: drops() or peek() is None)
    assert drops() == []


def pickled(rt):
    return pickle.loads(pickle.dumps(rt))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
async def test_a_duplicate_of_an_unstarted_one_is_a_runtime_of_its_own(duplicate, drops, stopped):
    original = ar.create(env={"A": "b"})
    view = original.bind(cwd="/")
    rt = await duplicate(original).start()
    assert not await original.alive()
    del original, view
    assert drops() == []
    assert (await rt.shell("echo $A $PWD")).stdout.split() == ["b", rt.workdir]
    name = rt.name
    del rt
    await dropped(drops, name)
    await stopped(name)


class RebuildsItself(ar.SubprocessRuntime):
    def __getstate__(self):
        return {"config": self.config}

    def __setstate__(self, state):
        self.__init__(state["config"])


class ReducesItself(ar.SubprocessRuntime):
    def __reduce__(self):
        return type(self), (self.config,)


class LeavesOutALock(ar.SubprocessRuntime):
    def __init__(self, config):
        super().__init__(config)
        self.lock = threading.Lock()

    def __getstate__(self):
        attributes, slots = super().__getstate__()
        return {name: value for name, value in attributes.items() if name != "lock"}, slots


@pytest.mark.parametrize(
    ("backend", "duplicate"),
    [
        *itertools.product([RebuildsItself, ReducesItself], [copy.copy, copy.deepcopy, pickled]),
        *itertools.product([LeavesOutALock], [copy.deepcopy, pickled]),
    ],
)
async def test_a_backend_that_chooses_its_state_can_be_duplicated(backend, duplicate):
    async with duplicate(backend(ar.SubprocessConfig(env={"A": "b"}))) as rt:
        assert (await rt.shell("echo $A $PWD")).stdout.split() == ["b", rt.workdir]


async def test_a_copy_that_is_looked_up_leaves_the_runtime_whole():
    class LooksItselfUp(ar.SubprocessRuntime):
        def __init__(self, config):
            super().__init__(config)
            self.by_name = {self.name: self}

        def __reduce__(self):
            return self.by_name.get, (self.name,)

    async with LooksItselfUp(ar.SubprocessConfig()) as rt:
        found = copy.copy(rt)
        rt.note = "shared"
        assert (found == rt, found.note) == (True, "shared")
        assert found is rt  # Its twin would not keep the sandbox alive.


class ResetsItsCache(ar.SubprocessRuntime):
    def __setstate__(self, state):
        super().__setstate__(state)
        self.cache = {}


class ReducesWithItsAttributes(ar.SubprocessRuntime):
    def __reduce__(self):
        return type(self), (self.config,), self.__dict__


@pytest.mark.parametrize("backend", [ResetsItsCache, ReducesWithItsAttributes])
async def test_a_copy_of_a_running_one_works_and_changes_nothing_of_it(backend):
    async with backend(ar.SubprocessConfig()) as rt:
        rt.cache = {"kept": 1}
        other = copy.copy(rt)
        other.cache = None
        assert rt.cache == {"kept": 1}
        assert (await other.shell("echo $PWD")).stdout.strip() == rt.workdir


async def test_a_third_party_s_process_is_handed_out_as_it_is(drops, stopped):
    @dataclasses.dataclass(eq=False)
    class Listed(GroupProcess):
        stdout: object
        stderr: object
        _child: object

    class Listing(GuestlessRuntime):
        async def _spawn(self, request):
            plain = await super()._spawn(request)
            made.append(Listed(plain.stdout, plain.stderr, plain._child))
            return made[-1]

    made, rt = [], await Listing(GuestlessConfig()).start()
    async with await rt.spawn(["cat"]) as process:
        assert process is made.pop() and process.stdout is vars(process)["stdout"]
    stdout, name = process.stdout, rt.name
    del rt, process
    assert drops() == []
    del stdout
    await dropped(drops, name)
    await stopped(name)


class Tangled(SpawnOnlyRuntime):
    """Stores itself in all the ways that a backend might."""

    def __init__(self, python):
        self.before = self._alive
        super().__init__(PlainConfig(python=python))
        self.after = {"helper": lambda: self}

    async def _spawn(self, request):
        process = await super()._spawn(request)
        process.runtime, self.last = self, process
        return process


async def test_a_third_party_s_is_stopped(drops, stopped):
    rt = await Tangled(PlainConfig().python).start()
    assert (await rt.run(["true"])).ok
    assert rt in {rt.after["helper"]()} and rt != rt.bind()
    await rt.spawn(["cat"])
    name = rt.name
    del rt
    await dropped(drops, name)
    await stopped(name)


async def test_a_subclass_with_slots_still_works():
    class Slotted(PlainRuntime):
        __slots__ = ("made",)

        async def _start(self):
            self.made = True
            await super()._start()

    async with Slotted(PlainConfig()) as rt:
        assert rt.made and (await rt.run(["true"])).ok


@pytest.mark.docker
@pytest.mark.compose
async def test_a_service_holds_its_project(tmp_path, drops, stopped):
    service = f"{{image: '{DEBIAN}', command: sleep 600, network_mode: none}}"
    (tmp_path / "compose.yaml").write_text(f"services: {{main: {service}, db: {service}}}")
    rt = await ar.create(DOCKER, image=None, compose=tmp_path).start()
    db, name = rt.service("db"), rt.name
    assert db is rt.services["db"]
    del rt
    assert drops() == []
    assert (await db.run(["true"])).ok
    del db
    await dropped(drops, name)
    await stopped(name)


@pytest.mark.parametrize("is_blocking", [False, True])
async def test_a_pool_is_closed_once_its_loans_have_ended(is_blocking, drops, scratch_root):
    if is_blocking:
        earlier = ar.sync._wrapper.call(_tasks())  # That loop serves the other tests too.
        loan = ar.sync.Pool(size=1).start().acquire()
        with loan as rt:
            assert drops() == []
            assert rt.run(["true"]).ok
    else:
        loan = (await ar.Pool(size=1).start()).acquire()
        async with loan as rt:
            assert drops() == []
            assert (await rt.run(["true"])).ok
    del loan
    await dropped(drops, "A pool of subprocess")
    if is_blocking:
        ar.sync._wrapper.call(_other_tasks_end(earlier))
    else:
        await _other_tasks_end()
    assert leaks.scratch_folders(scratch_root) == []


async def test_an_unstarted_pool_can_be_pickled():
    async with pickle.loads(pickle.dumps(ar.Pool())) as pool, pool.acquire() as rt:
        assert (await rt.run(["true"])).ok


async def _tasks():
    return asyncio.all_tasks()


async def _other_tasks_end(earlier=frozenset()):
    await until(lambda: len(asyncio.all_tasks() - earlier) == 1)


@on_every_backend()
async def test_one_that_main_drops_as_it_returns_is_removed_before_the_loop_ends(spec, harness):
    program = harness(f"""
        import warnings
        async def main():
            rt = await ar.create({source_of(spec)}).start()
            names.append(rt.name)
        names = []
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", ".* was dropped")
            asyncio.run(main())
        left = [s for s in ar.sync.list_sandboxes({source_of(spec)}) if s.name in names]
        print(len(caught), left)
    """)
    assert (await program.line(), await program.wait()) == ("1 []", 0)


@on_every_backend()
@pytest.mark.parametrize("ending", ["dropped", "in_a_task", "stopping"])
async def test_a_loop_that_ends_finishes_each_stop_in_silence(spec, ending, harness, capfd):
    """A loop cancels its last tasks in any order, so this is repeated."""
    program = harness(f"""
        import logging, warnings
        from anyruntime._core.watchdog import watchdog
        warnings.filterwarnings("ignore", ".* was dropped")
        logging.basicConfig()
        kind = type(ar.create({source_of(spec)}))
        stop, stopped = kind._stop, set()

        async def counted(self):
            await stop(self)
            stopped.add(self.name)

        async def stopping():
            rt = await ar.create({source_of(spec)}).start()
            asyncio.create_task(rt.stop())
            for _ in range(1 + len(stopped) ** 2):
                await asyncio.sleep(0)

        async def dropped():
            rt = await ar.create({source_of(spec)}).start()

        async def hold(started):
            async with ar.create({source_of(spec)}):
                started.set()
                await asyncio.sleep(600)

        async def in_a_task():
            task = asyncio.create_task(hold(started := asyncio.Event()))
            task.add_done_callback(lambda _: started.set())
            await started.wait()

        kind._stop = counted
        for _ in range(8):
            asyncio.run({ending}())
            assert not watchdog._orders, [*watchdog._orders]
        print(len(stopped))
    """)
    assert (await program.line(), await program.wait()) == ("8", 0)
    assert capfd.readouterr().err == ""


async def test_one_that_is_held_until_the_program_ends_is_not_reported(harness, capfd):
    program = harness(
        "rt = ar.sync.create().start(); job = rt.start_job(['cat']); print(rt.workdir)"
    )
    workdir = await program.line()
    assert await program.wait() == 0
    await until(lambda: not os.path.exists(os.path.dirname(workdir)))
    errors = capfd.readouterr().err
    assert "dropped" not in errors and "destroyed" not in errors
