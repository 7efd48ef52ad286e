"""A fault of the engine or the container is a typed error, never an exit code or a leak."""

import asyncio
import os

import pytest

import anyruntime as ar

from ..support import leaks
from ..support.specs import DOCKER, source_of
from ..support.waiting import allowing_for_load, impatient, started, until

pytestmark = pytest.mark.docker

CREATE, START = "POST /containers/create", "POST /containers/.*/start"
JOIN = "POST /networks/.*/connect"


def through(proxy, **options):
    return ar.create(DOCKER, docker_host=proxy.host, **options)


@pytest.mark.parametrize("action", ["remove", "kill", "stop"])
async def test_ending_the_container_mid_command(rt, engine, action):
    running = await started(rt, "sleep 60")
    options = {"force": True} if action == "remove" else {}
    getattr(engine.containers.get(rt.id), action)(**options)
    with pytest.raises(ar.SandboxGone, match="from outside") as caught:
        await running
    assert caught.value.reason == "lost"
    assert not await rt.alive()


async def test_removal_between_two_calls(rt, engine):
    engine.api.remove_container(rt.id, force=True)
    with pytest.raises(ar.SandboxGone, match="from outside"):
        await rt.run(["true"])


async def test_a_restart_between_two_calls_is_reported(rt, engine):
    engine.api.restart(rt.id)
    with pytest.raises(ar.SandboxGone, match=r"restarted.*state is gone"):
        await rt.run(["true"])


async def test_a_paused_container_is_unreachable_and_removed(engine):
    async with ar.create(DOCKER) as rt, impatient(rt, 2):
        engine.api.pause(rt.id)
        with pytest.raises(ar.SandboxUnreachable, match="silent for 2 s"):
            await rt.run(["true"])


@pytest.mark.parametrize("cut", [True, False], ids=["cut", "silent"])
async def test_a_command_whose_reply_is_lost_is_not_repeated(proxy, tmp_path, cut):
    log = tmp_path / "log"
    async with through(proxy, mounts=f"{tmp_path}:/out:rw") as rt:
        proxy.mute_streams = True
        running = asyncio.create_task(rt.shell("echo x >> /out/log"))
        await until(lambda: log.exists() and log.read_text())
        if cut:
            proxy.cut_streams()
        async with impatient(rt, 1):  # Only now, as the command must have had time to run.
            with pytest.raises(ar.SandboxUnreachable, match="outcome of the call is unknown"):
                await running
    assert log.read_text() == "x\n"


@pytest.mark.parametrize(
    "pattern", ["GET /_ping", "GET /images/.*", CREATE, "POST .*/attach", START]
)
async def test_an_engine_that_goes_silent_fails_the_start(proxy, pattern):
    proxy.on(pattern, lambda request: request.hang(), times=1)
    seconds = round(allowing_for_load(2))
    rt = through(proxy, response_timeout=seconds, start_timeout=seconds)
    with pytest.raises(ar.BackendUnavailable, match=f"no answer in {seconds} s"):
        await rt.start()
    assert proxy.seen(pattern)
    leaks.forget(rt.name)  # A create that went unanswered is watched until the harness ends.


@pytest.mark.parametrize(
    "pattern",
    ["GET /_ping", "GET /images/.*", "GET /networks", "POST .*/attach", START, "DELETE .*"],
)
async def test_one_502_at_any_step_is_retried(proxy, pattern):
    proxy.fail(pattern, 502, times=1)
    async with through(proxy) as rt:
        assert (await rt.run(["true"])).ok
    assert len(proxy.seen(pattern)) >= 2


@pytest.mark.parametrize(
    "message",
    [
        'cannot remove container "c": could not kill container: tried to kill container',
        "Could not kill running container c, cannot remove - tried to kill container",
    ],
    ids=["28", "20.10"],
)
async def test_a_removal_outlasts_a_slow_kill(proxy, caplog, message):
    async def give_up(request):
        request.reply(500, {"message": f"{message}, but did not receive an exit event"})

    proxy.on("DELETE .*", give_up, times=2)
    async with through(proxy):
        pass
    assert len(proxy.seen("DELETE .*")) >= 3
    assert [record for record in caplog.records if record.levelname == "WARNING"] == []


@pytest.mark.parametrize(
    "page", ["200 OK\r\nContent-Length: 6\r\n\r\n<html>", "302 Found\r\nLocation: /login\r\n\r\n"]
)
async def test_a_proxys_own_answer_confirms_no_removal(proxy, page):
    async def log_in_first(request):
        request.send_unfinished(f"HTTP/1.1 {page}")

    async with through(proxy) as rt:
        proxy.on("DELETE .*", log_in_first, times=1)
        with pytest.raises(ar.RemovalFailed):
            await rt.stop()
        assert leaks.is_watched(rt.name)
    assert not leaks.is_watched(rt.name)


@pytest.mark.parametrize("engine_acted", [True, False])
async def test_one_502_on_a_create_never_makes_a_second_sandbox(proxy, engine, engine_acted):
    async def bad_gateway(request):
        if engine_acted:
            await request.forward(lose_reply=True)
        request.reply(502, {"message": "bad gateway"})

    proxy.on(CREATE, bad_gateway, times=1)
    async with through(proxy) as rt:
        assert leaks.containers_of(engine, os.getpid()) == [rt.id]
        assert (await rt.run(["true"])).ok


@pytest.mark.parametrize("on_inspection", [404, 500])
async def test_a_name_that_is_taken_by_a_create_still_at_work_stays_in_doubt(proxy, on_inspection):
    proxy.fail(CREATE, 409)
    proxy.fail("GET /containers/anyruntime-.*/json", on_inspection)
    rt = through(proxy)
    with pytest.raises(ar.StartFailed, match="staged failure"):
        await rt.start()
    assert leaks.is_watched(rt.name)
    leaks.forget(rt.name)


async def test_a_container_that_is_listed_after_its_removal_is_no_sandbox(proxy, engine):
    async with through(proxy) as rt:
        (listed,) = engine.api.containers(filters={"id": rt.id})

        async def list_as_dead(request):
            request.reply(200, [{**listed, "State": "dead"}])

        proxy.on("GET /containers/json", list_as_dead)
        assert [found.id for found in await ar.list_sandboxes(rt.config)] == [rt.id]
        proxy.on(f"GET /containers/{rt.id}/json", lambda request: request.hang(), times=1)
        assert [found.id for found in await ar.list_sandboxes(rt.config)] == [rt.id]
    await leaks.removals()
    assert await ar.list_sandboxes(rt.config) == []


async def test_a_container_that_is_listed_before_it_can_be_found_is_removed(proxy, engine):
    """Engine 20.10 answers so while it is still making one."""
    proxy.on(CREATE, lambda request: request.forward(lose_reply=True))
    proxy.fail("DELETE /containers/.*", 404, times=1)
    with pytest.raises(ar.BackendUnavailable):
        await through(proxy).start()
    assert len(proxy.seen("DELETE /containers/.*")) == 2
    assert leaks.containers_of(engine, os.getpid()) == []


@pytest.mark.parametrize("pattern", ["POST .*/disconnect", START, JOIN])
async def test_a_502_that_hides_a_success_does_no_harm(proxy, pattern):
    async def bad_gateway(request):
        await request.forward(lose_reply=True)
        request.reply(502, {"message": "bad gateway"})

    proxy.on(pattern, bad_gateway, times=1)
    async with through(proxy) as rt:
        assert "eth0" in await rt.read_text("/proc/net/route")
    assert proxy.seen(pattern)


@pytest.mark.parametrize("pattern", [CREATE, "POST .*/attach", START, JOIN])
async def test_a_failure_at_any_step_leaves_no_container(proxy, pattern):
    proxy.fail(pattern, 500)
    with pytest.raises(ar.StartFailed, match="staged failure"):
        await through(proxy).start()


async def test_a_create_that_succeeds_after_a_cancellation_is_removed(proxy, engine):
    cancelled = asyncio.Event()

    async def late(request):
        await cancelled.wait()
        await request.forward()

    proxy.on(CREATE, late)
    starting = asyncio.create_task(through(proxy).start())
    await until(lambda: proxy.seen(CREATE))
    starting.cancel()
    await asyncio.sleep(0.3)
    cancelled.set()
    await asyncio.wait([starting])
    assert (starting.cancelled(), len(proxy.seen("DELETE .*")) > 0) == (True, True)


@pytest.mark.parametrize("pattern", [START, "DELETE .*"])
async def test_one_slow_start_or_stop_holds_up_no_other(proxy, pattern):
    release = asyncio.Event()

    async def slow(request):
        await release.wait()
        await request.forward()

    async def episode():
        async with through(proxy) as rt:
            return (await rt.shell("echo hi")).stdout

    proxy.on(pattern, slow, times=1)
    held = asyncio.create_task(episode())
    await until(lambda: proxy.seen(pattern))
    assert (await episode(), held.done()) == ("hi\n", False)
    release.set()
    assert await held == "hi\n"


@pytest.mark.alone
async def test_a_harness_killed_between_create_and_start_leaves_nothing(proxy, harness, engine):
    proxy.on("POST .*/attach", lambda request: request.hang())
    program = harness(f"ar.sync.create({source_of(DOCKER)}, docker_host='{proxy.host}').start()")
    await until(lambda: proxy.seen("POST .*/attach"))
    assert leaks.containers_of(engine, program.pid)
    await program.kill()
    await until(lambda: not leaks.containers_of(engine, program.pid), allowing_for_load(5))
    await program.close()


@pytest.mark.alone
async def test_a_create_that_lands_after_the_harness_died_is_removed(proxy, harness, engine):
    died, landed = asyncio.Event(), asyncio.Event()

    async def late(request):
        await died.wait()
        await request.forward(lose_reply=True)
        landed.set()

    proxy.on(CREATE, late)
    program = harness(f"ar.sync.create({source_of(DOCKER)}, docker_host='{proxy.host}').start()")
    await until(lambda: proxy.seen(CREATE))
    await program.kill()
    await until(lambda: proxy.seen("GET /containers/json"))
    died.set()
    await landed.wait()
    await until(lambda: proxy.seen("DELETE .*") and not leaks.containers_of(engine, program.pid))
    await program.close()


async def test_exhausted_address_pools_are_explained(proxy):
    async def none(request):
        request.reply(200, [])

    proxy.on("GET /networks", none)
    proxy.fail("POST /networks/create", 404)
    with pytest.raises(ar.StartFailed, match="address pools"):
        await through(proxy).start()


async def test_a_network_of_our_name_that_does_not_isolate_is_refused(proxy):
    async def open_network(request):
        request.reply(200, [{"Name": "anyruntime", "Id": "x", "Created": "", "Options": {}}])

    proxy.on("GET /networks", open_network)
    with pytest.raises(ar.StartFailed, match="reach one another"):
        await through(proxy).start()


async def test_a_container_that_was_renamed_still_loses_its_route(engine):
    async with ar.create(DOCKER) as rt:
        engine.api.rename(rt.id, f"{rt.name}-renamed")
        assert engine.api.inspect_container(rt.id)["NetworkSettings"]["Networks"]
        await rt.set_network("none")
        assert not engine.api.inspect_container(rt.id)["NetworkSettings"]["Networks"]
