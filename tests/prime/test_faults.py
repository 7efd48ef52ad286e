"""Under each fault no command runs twice, no sandbox leaks, and an error is typed."""

import asyncio
from contextlib import suppress
from functools import partial

import pytest

import anyruntime as ar

from ..prime_standin.client import CONTRARY
from ..support import leaks
from ..support.cuts import work_through_cuts
from ..support.specs import PRIME
from ..support.waiting import allowing_for_load, impatient, until

FAULTS = [401, 402, 429, 502, "cut", "stall", "stall_after"]


def short_deadlines():
    return {"response_timeout": allowing_for_load(0.7), "start_timeout": allowing_for_load(1.5)}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("route", ["create", "status_batch", "start"])
async def test_a_lasting_fault_at_start_leaks_nothing(cloud, route, fault):
    cloud.inject(route, fault, times=None)
    rt = ar.create("prime", **short_deadlines())
    with pytest.raises((ar.BackendUnavailable, ar.StartFailed)) as caught:
        await rt.start()
    # A create that was neither refused nor found may still land.
    is_in_doubt = route == "create" and fault in (429, 502, "stall")
    assert leaks.is_watched(rt.name) == is_in_doubt
    leaks.forget(rt.name)
    if route != "start":
        assert isinstance(caught.value, ar.AuthError) == (fault in (401, 402))
    assert len(cloud.requests("create")) <= 3  # The SDK's own tries.
    assert len(cloud.sandboxes(active=False)) <= 1
    assert cloud.sandboxes() == []


async def test_cancelled_requests_do_not_use_up_the_clients_connections(cloud):
    async with ar.create("prime") as rt:
        client = rt._driver.sandbox.account.client
        for steps in range(20):  # At one of these, httpcore loses track of each connection.
            calls = [asyncio.create_task(client.get(rt.id)) for _ in range(120)]
            for _ in range(steps):
                await asyncio.sleep(0)
            for call in calls:
                call.cancel()
            await asyncio.wait(calls)
        assert await rt.alive()
    assert cloud.sandboxes() == []


@pytest.mark.parametrize("fault", [502, "cut"])
@pytest.mark.parametrize(
    "route", ["create", "status_batch", "send_input", "launch", "job_batch", "delete"]
)
async def test_one_blip_goes_unnoticed(cloud, route, fault):
    cloud.configure(job_seconds=1)
    cloud.inject(route, fault)
    async with ar.create("prime") as rt:
        assert (await rt.run(["true"])).ok
    assert [sandbox["commands"] for sandbox in cloud.sandboxes(active=False)] == [1]
    assert any(request["fault"] for request in cloud.requests(route))


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("route", ["start", "send_input"])
async def test_a_lasting_fault_in_a_command_is_never_an_exit_code(cloud, route, fault):
    async with ar.create("prime", **short_deadlines()) as rt:
        await until(lambda: not cloud.sandboxes()[0]["streams"])
        cloud.inject(route, fault, times=None)
        with suppress(ar.SandboxUnreachable):
            assert (await rt.run(["true"])).ok
            assert cloud.sandboxes()[0]["commands"] == 1 and fault in ("cut", "stall_after")
    assert cloud.sandboxes(active=False)[0]["commands"] <= 1


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("route", ["launch", "job_batch"])
async def test_a_command_outlasts_an_outage_of_jobs(cloud, route, fault):
    cloud.configure(job_seconds=1)
    async with ar.create("prime", **short_deadlines()) as rt:
        cloud.inject(route, fault, times=None)
        assert (await rt.run(["true"])).ok
    assert cloud.requests(route)


async def test_a_quiet_command_outlasts_an_outage_of_the_gateway(cloud):
    cloud.configure(job_seconds=20)
    async with ar.create("prime", idle_timeout=0.6, **short_deadlines()) as rt:
        job = await rt.start_job(["true"])
        await until(lambda: cloud.requests("job_batch"))
        cloud.inject("start", 502, times=8)
        await until(lambda: sum(bool(r["fault"]) for r in cloud.requests("start")) == 8)
        cloud.advance(20)
        assert (await job.wait()).ok


@pytest.mark.parametrize("idle_timeout", [None, 0.3])
async def test_an_outage_of_everything_is_an_error_in_bounded_time(cloud, idle_timeout):
    cloud.configure(job_seconds=1000)
    async with ar.create("prime", idle_timeout=idle_timeout, **short_deadlines()) as rt:
        job = await rt.start_job(["true"])
        for route in ("job_batch", "start", "get"):
            cloud.inject(route, 502, times=None)
        with pytest.raises(ar.SandboxUnreachable, match="outcome of the call is unknown"):
            await job.wait(timeout=50)


async def test_one_500_fails_no_start_and_no_question(cloud):
    cloud.inject("status_batch", 500)
    async with ar.create("prime") as rt:
        cloud.inject("get", 500)
        assert await rt.alive()


@pytest.mark.parametrize(
    ("error_type", "reason"), [("NODE_FAILURE", "lost"), ("OOM_KILLED", "out_of_memory")]
)
async def test_a_node_lost_mid_job(cloud, error_type, reason):
    cloud.configure(job_seconds=100)
    async with ar.create("prime") as rt:
        running = asyncio.create_task(rt.run(["true"]))
        await until(lambda: cloud.requests("job_batch"))
        cloud.lose_node(rt.id, error_type)
        with pytest.raises(ar.SandboxGone) as caught:
            await running
        assert caught.value.reason == reason
        assert not await rt.alive()
    assert cloud.requests("delete")


async def test_output_that_a_stream_skips_is_sent_again(rt, prime):
    prime.inject("start", "missing_output", match="bin/guest")
    async with impatient(rt, allowing_for_load(4)):
        rt._link._timeout = allowing_for_load(4)
        prime.cut_streams(rt.id)
        assert (await rt.shell("echo x >> log; cat log")).stdout == "x\n"
    assert any(request["fault"] for request in prime.requests("start"))


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("settings", "cuts"), [({}, 200), (CONTRARY, 30)], ids=["usual", "contrary"]
)
async def test_seeded_cuts_lose_nothing(prime, tmp_path, settings, cuts):
    prime.configure(**settings)
    async with ar.create(PRIME) as rt:
        cut = partial(asyncio.to_thread, prime.cut_streams, rt.id)
        await work_through_cuts(rt, cut, tmp_path, cuts=cuts, largest=300_000)


async def test_a_node_lost_under_a_live_process_and_a_port(rt, prime):
    process = await rt.spawn(["cat"])
    await rt.reach_host(80)
    prime.lose_node(rt.id)
    for attempt in (process.wait, lambda: process.write("x"), lambda: rt.expose(80)):
        with pytest.raises(ar.SandboxGone, match="was lost"):
            await attempt()
