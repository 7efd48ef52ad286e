"""No container, network or volume outlives a project."""

import asyncio
import os
import threading
import time
from types import SimpleNamespace

import pytest

import anyruntime as ar

from ..support import leaks
from ..support.specs import DOCKER, source_of
from ..support.waiting import allowing_for_load, cancel_after, growing_delays, until

pytestmark = [pytest.mark.docker, pytest.mark.compose]

PROJECT = """
services:
  main: {volumes: ["data:/data", "/anonymous"], depends_on: [side]}
  side: {restart: always}
volumes: {data: }
"""


def kinds(engine, pid):
    return {kind for kind, _ in leaks.engine_resources(engine, pid)}


@pytest.fixture
def owner(harness, write):
    def start(**options):
        options = {"image": None, "compose": str(write(PROJECT)), **options}
        return harness(
            f"rt = ar.sync.create({source_of(DOCKER)}, **{options}).start(); print(1); input()"
        )

    return start


@pytest.mark.alone
async def test_stop_removes_everything(project, engine):
    volumes = {volume.name for volume in engine.volumes.list()}
    async with project(PROJECT) as rt:
        assert kinds(engine, os.getpid()) == {"container", "network", "volume"}
        assert [
            found.name for found in await ar.list_sandboxes(DOCKER) if rt.name in found.name
        ] == [rt.name]
    assert {volume.name for volume in engine.volumes.list()} == volumes


async def test_cancelling_at_any_moment_of_start(project, engine):
    for step, delay in enumerate(growing_delays(1.5)):
        task = await cancel_after(20 * delay, project(PROJECT).start(), repeatedly=True)
        if not task.cancelled():
            await task.result().stop()
        assert (kinds(engine, os.getpid()), leaks.descendants(os.getpid())) == (set(), {}), step
        if not task.cancelled():
            break
    assert step


@pytest.mark.parametrize("ending", ["failure", "end of the loop"])
@pytest.mark.parametrize("landing", ["soon", "after the removal"])
async def test_a_container_that_is_made_after_compose_has_ended(
    write, proxy, engine, monkeypatch, ending, landing
):
    """The engine goes on with a request that Compose has given up."""
    asked, is_over, made = threading.Event(), asyncio.Event(), asyncio.Event()
    monkeypatch.setattr("anyruntime._compose.resources._LATE_CREATES", allowing_for_load(2))
    monkeypatch.setattr("anyruntime._kit.resources._LATER_TRY_TIMEOUT", 60)

    async def create(request):
        if request.query["name"].endswith("-side"):
            asked.set()
            await request.hang()
            await (asyncio.sleep(0.5) if landing == "soon" else is_over.wait())
            await request.forward(lose_reply=True)
            made.set()
        elif request.query["name"].endswith("-main") and ending == "failure":
            await until(asked.is_set)
            request.reply(500, {"message": "staged failure"})
        else:
            await request.forward()

    async def main():
        file = write("services: {main: {network_mode: none}, side: {network_mode: none}}")
        rt = ar.create(DOCKER, image=None, compose=file, docker_host=proxy.host)
        starting = asyncio.create_task(rt.start())
        await until(asked.is_set)
        if ending == "failure":
            with pytest.raises(ar.StartFailed, match="staged failure"):
                await starting

    proxy.on("POST /containers/create", create)
    await asyncio.to_thread(asyncio.run, main())
    is_over.set()
    await until(made.is_set)
    assert kinds(engine, os.getpid()) == (set() if landing == "soon" else {"container"})
    later = SimpleNamespace(monotonic=lambda: time.monotonic() + 100)
    monkeypatch.setattr("anyruntime._kit.resources.time", later)
    async with ar.create(DOCKER, docker_host=proxy.host, network="none"):
        pass
    await leaks.removals()
    assert kinds(engine, os.getpid()) == set()


@pytest.mark.alone
async def test_a_killed_harness(owner, engine):
    program = owner()
    await program.line()
    assert kinds(engine, program.pid) == {"container", "network", "volume"}
    await program.kill()
    await until(lambda: not kinds(engine, program.pid), allowing_for_load(5))


@pytest.mark.parametrize("kind", ["network", "container"])
async def test_a_harness_killed_while_compose_is_at_work(owner, engine, kind):
    program = owner()
    await until(lambda: {"network", kind} <= kinds(engine, program.pid))
    await program.kill()
    await program.close()
    assert kinds(engine, program.pid) == set()


@pytest.mark.alone
async def test_gc_takes_a_project_whose_watchdog_died_too(owner, project, engine):
    program = owner()
    await program.line()
    await program.kill(helpers_too=True)
    async with project(PROJECT) as living:
        for container in leaks.containers_of(engine, program.pid):
            engine.api.remove_container(container, force=True, v=True)
        assert kinds(engine, program.pid) == {"network", "volume"}
        assert living.name not in [found.name for found in await ar.gc(DOCKER)]
        assert kinds(engine, program.pid) == set()
        assert await living.alive()


def test_a_project_is_removed_after_its_event_loop_has_ended(project):
    rt = asyncio.run(project(PROJECT).start())
    with pytest.raises(ar.SandboxGone, match="event loop ended"):
        asyncio.run(rt.run(["true"]))
    asyncio.run(rt.stop())
