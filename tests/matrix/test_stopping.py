"""Starts and stops whose callers are cancelled, or are not there to hear how they went."""

import asyncio

import anyio
import pytest

import anyruntime as ar

from ..support import leaks
from ..support.backends import PlainConfig, PlainRuntime
from ..support.waiting import until


class Gated(PlainRuntime):
    """Its start and its removal wait for a gate, and the removal fails while `errors` last."""

    def __init__(self):
        super().__init__(PlainConfig())
        self.may_start, self.may_stop = asyncio.Event(), asyncio.Event()
        self.is_starting, self.is_stopping = asyncio.Event(), asyncio.Event()
        self.errors = []

    async def _start(self):
        self.is_starting.set()
        await self.may_start.wait()
        await super()._start()

    async def _destroy(self):
        self.is_stopping.set()
        await self.may_stop.wait()
        if self.errors:
            raise self.errors.pop()
        await super()._destroy()


async def running():
    rt = Gated()
    rt.may_start.set()
    return await rt.start()


async def starts(rt, count):
    rt.may_stop.set()
    tasks = [asyncio.create_task(rt.start()) for _ in range(count)]
    await rt.is_starting.wait()
    return tasks


@pytest.mark.parametrize("quitter", [0, 1])
async def test_a_cancelled_start_leaves_the_sandbox_to_another_caller(quitter):
    tasks = await starts(rt := Gated(), 2)
    tasks[quitter].cancel()
    await asyncio.wait([tasks[quitter]])
    rt.may_start.set()
    async with await tasks[1 - quitter]:
        assert tasks[quitter].cancelled() and (await rt.run(["true"])).ok


async def test_a_start_that_is_cancelled_after_another_has_returned_leaves_the_sandbox():
    async def start_then_cancel():
        await rt.start()
        assert second.cancel()

    rt = Gated()
    first = asyncio.create_task(start_then_cancel())
    [second] = await starts(rt, 1)
    rt.may_start.set()
    await asyncio.wait([first, second])
    async with rt:
        assert (first.result(), second.cancelled(), await rt.alive()) == (None, True, True)


async def test_the_last_caller_to_give_up_stops_it():
    tasks = await starts(rt := Gated(), 3)
    for task in tasks:
        assert not rt.is_stopping.is_set()
        task.cancel()
        await asyncio.wait([task])
    assert rt.is_stopping.is_set()
    with pytest.raises(ar.SandboxGone):
        await rt.start()


def test_an_interrupted_blocking_start_spares_a_sandbox_that_was_running(monkeypatch):
    def interrupted(work):
        monkeypatch.undo()
        ar.sync._wrapper.call(work)
        raise KeyboardInterrupt

    for was_running in (True, False):
        rt = ar.sync.create()
        if was_running:
            rt.start()
        monkeypatch.setattr(ar.sync._runtime, "call", interrupted)
        with pytest.raises(KeyboardInterrupt):
            rt.start()
        assert rt.alive() == was_running
        rt.stop()


async def test_a_stop_in_a_cancelled_anyio_scope_sleeps_until_it_is_done():
    rt, stopper = await running(), asyncio.current_task()

    async def count_cancellations():
        await rt.is_stopping.wait()
        for _ in range(200):
            await asyncio.sleep(0)
        rt.may_stop.set()
        return stopper.cancelling()

    counting = asyncio.create_task(count_cancellations())
    with anyio.CancelScope() as scope:
        scope.cancel()
        await rt.stop()
    assert scope.cancelled_caught and rt._process.returncode is not None
    assert await counting <= 2


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("how", ["cancelled", "expired", "raised", "after_an_error"])
async def test_a_failed_removal_is_raised_or_logged_once(how, caplog):
    rt = await running()
    rt.errors.append(ar.SandboxError("it is stuck"))
    if how == "cancelled":
        stop = asyncio.create_task(rt.stop())
        await rt.is_stopping.wait()
        stop.cancel()
        rt.may_stop.set()
        await asyncio.wait([stop])
        assert stop.cancelled()
    elif how == "expired":
        rt._channel.end("lifetime")  # As its timer does.
        rt.may_stop.set()
        await until(lambda: warnings_in(caplog))
    else:
        rt.may_stop.set()
        with pytest.raises(KeyError if how == "after_an_error" else ar.SandboxError):
            async with rt:
                if how == "after_an_error":
                    raise KeyError
    expected = f"Sandbox {rt.name} could not be removed: it is stuck"
    assert warnings_in(caplog) == ([] if how == "raised" else [expected])
    await rt.stop()


@pytest.mark.parametrize("kind", ["snapshot", "endpoint"])
async def test_other_clean_up_that_fails_after_a_cancellation_is_logged(kind, caplog):
    async def fail(*_):
        task.cancel()
        raise ar.SandboxError("it is stuck")

    rt = ar.create()
    rt._remove_snapshot = fail
    snapshot, endpoint = ar.Snapshot(rt, id="a", created=0, source=""), ar.Endpoint("a", 1, fail)
    task = asyncio.create_task(snapshot.delete() if kind == "snapshot" else endpoint.close())
    await asyncio.wait([task])
    [warning] = warnings_in(caplog)
    assert task.cancelled() and warning.endswith(": it is stuck")


@pytest.mark.parametrize("is_blocking", [False, True])
async def test_removing_a_live_subprocess_sandbox_ends_it(is_blocking, scratch_root):
    async with ar.create() as rt:
        process = await rt.spawn(["sh", "-c", "sleep 600 & echo $$ $!; wait"])
        pids = [*map(int, (await anext(process.stdout)).split())]
        assert leaks.still_running(pids) == pids
        [found] = await ar.list_sandboxes("subprocess")
        for _ in range(2):
            if is_blocking:
                ar.sync.remove_sandbox("subprocess", found)
            else:
                await ar.remove_sandbox("subprocess", found)
            assert (leaks.still_running(pids), leaks.scratch_folders(scratch_root)) == ([], [])
        with pytest.raises(ar.SandboxGone) as caught:
            await process.wait()
        assert (caught.value.reason, await rt.alive()) == ("lost", False)


async def test_only_a_sandbox_s_folder_is_removed(tmp_path, monkeypatch):
    (root := tmp_path / "root").mkdir()
    (kept := root / "anyruntime-a").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(root))
    for name in ("", "anyruntime-a/..", str(kept)):
        info = ar.SandboxInfo(type="subprocess", id=name, name=name, created=0, labels={})
        with pytest.raises(ar.ConfigError, match="list_sandboxes"):
            await ar.remove_sandbox("subprocess", info)
    assert kept.exists()
