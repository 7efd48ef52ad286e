"""`stop()` leaves the removal to the background only once every process is known to be dead."""

import asyncio
import os
from pathlib import Path

import pytest

import anyruntime as ar
from anyruntime._engine import container, trials
from anyruntime._kit import resources

from ..support import leaks
from ..support.specs import BARE_DOCKER, DOCKER, source_of

pytestmark = pytest.mark.docker

REMOVE = "DELETE /containers/.*"


@pytest.fixture
def patience(monkeypatch):
    """On a busy machine a guest may take its time to exit."""
    monkeypatch.setattr(container, "_OWN_EXIT_WAIT", 60)


@pytest.fixture
async def removals_go_on(proxy, patience):
    """No removal is answered until this event is set."""
    go_on = asyncio.Event()

    async def held(request):
        await go_on.wait()
        await request.forward()

    proxy.on(REMOVE, held)
    yield go_on
    go_on.set()
    await leaks.removals()


async def with_daemons(rt):
    """Start some, and return our ids of all the sandbox's processes."""
    await rt.shell("for n in 1 2 3; do setsid sleep 600 >/dev/null 2>&1 & done")
    pids = [*leaks.descendants(rt._container._init), rt._container._init]
    assert len(pids) > 3
    assert rt.id in Path(f"/proc/{pids[0]}/mountinfo").read_text()
    return pids


@pytest.mark.parametrize("has_init", [False, True])
async def test_stop_returns_once_all_are_dead(local, removals_go_on, has_init):
    overlay = {"HostConfig": {"Init": has_init}}
    async with ar.create(local, container_overlay=overlay) as rt:
        pids = await with_daemons(rt)
    assert leaks.still_running(pids) == []
    assert rt.name not in {found.name for found in await ar.list_sandboxes(DOCKER)}
    assert leaks.is_watched(rt.name)
    removals_go_on.set()
    await leaks.removals()
    assert not leaks.is_watched(rt.name)


@pytest.mark.parametrize("how", ["paused", "living on"])
async def test_a_container_that_outlives_its_stream_is_killed_first(engine, derive, how):
    shim = '#!/bin/sh\n/usr/bin/python3 "$@"; exec sleep 600'
    image = derive("ENV PATH=/shims:/usr/bin", files={"/shims/python3": shim})
    async with ar.create(DOCKER, image=image, network="none") as rt:
        pids = await with_daemons(rt)
        if how == "paused":
            engine.api.pause(rt.id)
    assert (leaks.still_running(pids), leaks.containers_of(engine, os.getpid())) == ([], [])


async def test_a_failed_removal_is_raised_while_anything_may_live(proxy, local, engine):
    async with ar.create(local) as rt:
        engine.api.pause(rt.id)
        proxy.fail(REMOVE, 500, times=1)
        with pytest.raises(ar.RemovalFailed, match="staged failure"):
            await rt.stop()


@pytest.mark.usefixtures("patience")
async def test_a_failed_removal_of_the_dead_is_logged_and_tried_again(
    proxy, local, caplog, monkeypatch
):
    monkeypatch.setattr(resources, "_RETRY_TIME_IN_BACKGROUND", 60)
    proxy.fail(REMOVE, 500, times=3)
    async with ar.create(local) as dead:
        pass
    await leaks.removals()
    assert ("staged failure" in caplog.text, leaks.is_watched(dead.name)) == (True, True)
    async with ar.create(local):
        pass
    await leaks.removals()
    assert not leaks.is_watched(dead.name)


async def test_what_an_overlay_holds_is_free_after_stop(engine):
    volume = engine.volumes.create()
    overlay = {"HostConfig": {"Binds": [f"{volume.name}:/data"]}}
    try:
        async with ar.create(DOCKER, container_overlay=overlay):
            pass
        assert leaks.containers_of(engine, os.getpid()) == []
    finally:
        volume.remove()


@pytest.mark.alone
async def test_a_stopped_sandbox_is_no_neighbour(main_engine, local, removals_go_on):
    async with ar.create(local) as rt:
        assert await trials._has_other_sandboxes(rt._engine, [])
    assert not await trials._has_other_sandboxes(rt._engine, [])


@pytest.mark.parametrize("stopper", ["this loop", "the blocking loop", "another process"])
async def test_a_snapshot_can_be_deleted_as_soon_as_its_sandbox_has_stopped(harness, stopper):
    async with ar.create(BARE_DOCKER) as rt:
        snapshot = await rt.snapshot(keep=False)
    copy = ar.create(BARE_DOCKER, image=None, snapshot=snapshot.id, network="open")
    if stopper == "this loop":
        async with copy:
            pass
    elif stopper == "the blocking loop":
        with ar.sync.create(copy.config):
            pass
    else:
        program = harness(f"with ar.sync.create({source_of(copy.config)}): pass\nprint(); input()")
        await program.line()
    await snapshot.delete()
    assert snapshot not in await ar.list_snapshots(DOCKER)


@pytest.mark.parametrize(
    "source",
    [
        "with ar.sync.create({}): pass",
        "async def main():\n async with ar.create({}): pass\nasyncio.run(main())",
    ],
    ids=["blocking", "async"],
)
async def test_a_program_that_exits_at_once_leaves_nothing(harness, engine, source):
    program = harness(source.format(source_of(DOCKER)))
    assert (await program.wait(), leaks.containers_of(engine, program.pid)) == (0, [])
