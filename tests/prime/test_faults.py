"""Under each fault no command runs twice, no sandbox leaks, and an error is typed."""

import asyncio

import pytest

import anyruntime as ar

from ..support import leaks
from ..support.specs import PRIME
from ..support.waiting import allowing_for_load, exists, until

FAULTS = [401, 402, 429, 502, "cut", "stall", "stall_after"]
LOOK = "verb=look"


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
@pytest.mark.parametrize("route", ["create", "status_batch", "launch", "job_batch", "delete"])
async def test_one_blip_goes_unnoticed(cloud, route, fault):
    cloud.inject(route, fault)
    async with ar.create("prime") as rt:
        assert (await rt.run(["true"])).ok
    assert [sandbox["launches"] for sandbox in cloud.sandboxes(active=False)] == [1]
    assert any(request["fault"] for request in cloud.requests(route))


@pytest.mark.parametrize(
    ("route", "match", "fault"),
    [
        *(("launch", None, fault) for fault in FAULTS),
        *(("start", LOOK, fault) for fault in (401, 502, "cut", "stall")),
        *(
            pytest.param("start", LOOK, fault, marks=pytest.mark.slow)
            for fault in (402, 429, "stall_after")
        ),
    ],
)
async def test_a_lasting_fault_in_a_command_is_never_an_exit_code(cloud, route, match, fault):
    async with ar.create("prime", **short_deadlines()) as rt:
        cloud.inject(route, fault, times=None, match=match)
        with pytest.raises(ar.SandboxUnreachable, match="outcome is unknown"):
            await rt.run(["true"], env={"TOKEN": "s3cret"})
        assert await rt.alive()
        assert cloud.sandboxes()[0]["launches"] <= 1


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_job_outlasts_an_outage_of_the_platform(cloud, fault):
    cloud.configure(job_seconds=0.3)
    async with ar.create("prime", **short_deadlines()) as rt:
        cloud.inject("job_batch", fault, times=None)
        assert (await rt.run(["true"])).ok


@pytest.mark.parametrize("idle_timeout", [None, 0.3])
async def test_an_outage_of_everything_is_an_error_in_bounded_time(cloud, idle_timeout):
    cloud.configure(job_seconds=1000)
    async with ar.create("prime", idle_timeout=idle_timeout, **short_deadlines()) as rt:
        job = await rt.start_job(["true"])
        for route in ("job_batch", "start", "get"):
            cloud.inject(route, 502, times=None)
        with pytest.raises(ar.SandboxUnreachable):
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


async def test_missing_output_is_fetched_again_and_never_taken_for_none(rt, prime):
    prime.inject("start", "missing_output", match=LOOK)
    assert (await rt.shell("echo x >> log; cat log")).stdout == "x\n"
    prime.inject("start", "missing_output", times=3, match=LOOK)
    with pytest.raises(ar.SandboxUnreachable):
        await rt.shell("echo x >> log; cat log")
    assert await rt.read_text("log") == "x\nx\n"
    prime.inject("start", "missing_output", match="verb=read_file")
    with pytest.raises(ar.SandboxUnreachable):
        await rt.read_text("log")


async def test_a_launch_that_arrives_after_its_caller_gave_up_runs_nothing(prime):
    async with ar.create(PRIME, response_timeout=allowing_for_load(2)) as rt:
        prime.inject("launch", "late")
        with pytest.raises(ar.SandboxUnreachable):
            await rt.shell(": > ran")
        prime.release()
        await until(lambda: prime.sandboxes()[0]["launches"] == 1)
        await rt.shell("sleep 0.5")
        assert not await exists(rt, "ran")


async def test_a_launch_that_is_replayed_after_the_tidying_up_runs_nothing(rt, prime):
    await rt.shell("echo x >> log")
    launch = prime.requests("launch")[0]["command"]
    client = rt._driver.sandbox.client
    guard = launch.split()[1]

    async def is_tidied():
        return (await client.execute_command(rt.id, f"test -e {guard}")).exit_code

    await until(is_tidied)
    assert (await client.execute_command(rt.id, launch)).exit_code == 0
    await rt.shell("sleep 0.3")
    assert await rt.read_text("log") == "x\n"


@pytest.mark.parametrize("has_replay", [True, False])
async def test_a_cut_stream_loses_nothing_or_says_so(prime, has_replay):
    prime.configure(output_replay=has_replay)
    script = "echo one; read go; echo two"
    async with ar.create(PRIME) as rt:
        process = await rt.spawn(["sh", "-c", script])
        assert await anext(process.stdout) == b"one\n"
        prime.cut_streams(rt.id)
        if has_replay:
            await process.write("\n")
            assert (await anext(process.stdout), await process.wait()) == (b"two\n", 0)
        else:
            with pytest.raises(ar.SandboxUnreachable):
                await process.wait()
            assert "read go" not in (await rt.run(["ps", "ax"])).stdout


async def test_a_node_lost_under_a_live_process_and_a_port(rt, prime):
    process = await rt.spawn(["cat"])
    await rt.reach_host(80)
    prime.lose_node(rt.id)
    for attempt in (process.wait, lambda: process.write("x"), lambda: rt.expose(80)):
        with pytest.raises(ar.SandboxGone, match="was lost"):
            await attempt()


@pytest.mark.parametrize("is_noticed", [True, False])
async def test_a_command_that_kills_its_supervisor_gives_no_exit_code(prime, is_noticed):
    prime.configure(batch_notices_lost_jobs=is_noticed)
    async with ar.create(PRIME, idle_timeout=3) as rt:
        with pytest.raises(ar.SandboxUnreachable, match="left no result"):
            await rt.shell("kill -9 -1")
        with pytest.raises(ar.SandboxUnreachable, match="supervisor"):
            await (await rt.spawn(["sh", "-c", "sleep 0.1; kill -9 -1"])).wait()
        assert (await rt.shell("echo fine")).stdout == "fine\n"
