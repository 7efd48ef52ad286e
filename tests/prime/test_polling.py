"""Jobs are asked after together, and none suffers for another."""

import asyncio
import itertools
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

import anyruntime as ar

from ..support.waiting import until


@asynccontextmanager
async def sandboxes(count, **options):
    async with AsyncExitStack() as stack:
        runtimes = (ar.create("prime", **options) for _ in range(count))
        yield await asyncio.gather(*map(stack.enter_async_context, runtimes))


async def test_polls_are_batched_across_sandboxes_and_there_is_no_hidden_deadline(cloud):
    cloud.configure(job_seconds=86_400, token_seconds=10**6)
    async with sandboxes(110, idle_timeout=None) as runtimes:
        jobs = await asyncio.gather(*(rt.start_job(["true"]) for rt in runtimes))
        await until(lambda: 100 in [batch["size"] for batch in cloud.requests("job_batch")])
        assert {await job.poll() for job in jobs} == {None}
        await until(lambda: not any(sandbox["streams"] for sandbox in cloud.sandboxes()))
        cloud.advance(86_400)
        assert all(result.ok for result in await asyncio.gather(*(job.wait() for job in jobs)))
    assert max(batch["size"] for batch in cloud.requests("job_batch")) == 100
    assert not [r for r in cloud.requests("start") if r["command"].startswith("grep")]


async def test_polls_back_off(cloud):
    cloud.configure(job_seconds=8)
    async with ar.create("prime") as rt:
        assert (await rt.run(["true"])).ok
    times = [batch["time"] for batch in cloud.requests("job_batch")]
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert gaps[-1] > 2 * min(gaps)
    assert len(times) < 30


async def test_one_bad_job_does_not_fail_its_batch(cloud):
    cloud.configure(job_seconds=100)
    async with sandboxes(5) as runtimes:
        lost, *others = await asyncio.gather(*(rt.start_job(["true"]) for rt in runtimes))
        cloud.lose_node(runtimes[0].id)
        with pytest.raises(ar.SandboxGone) as caught:
            await lost.wait()
        assert caught.value.reason == "lost"
        cloud.advance(100)
        assert [(await job.wait()).exit_code for job in others] == [0] * 4


async def test_a_platform_with_no_batch_route_still_works(cloud):
    cloud.configure(batch_routes=False, job_seconds=1)
    async with sandboxes(2) as runtimes:
        assert all(r.ok for r in await asyncio.gather(*(rt.run(["true"]) for rt in runtimes)))


async def test_a_stalled_poll_does_not_hold_up_a_stop(cloud):
    cloud.configure(job_seconds=100)
    async with sandboxes(2) as (stopped, other):
        jobs = [await rt.start_job(["true"]) for rt in (stopped, other)]
        cloud.inject("job_batch", "stall", match=stopped.id)
        await until(lambda: any(batch["fault"] for batch in cloud.requests("job_batch")))
        await asyncio.wait_for(stopped.stop(), stopped.config.response_timeout / 2)
        cloud.advance(100)
        assert (await jobs[1].wait()).ok
