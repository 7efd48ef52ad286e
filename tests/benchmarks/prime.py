"""Prime's polling and latency. The SDK is real, and the service is the stand-in."""

import asyncio
import os
import tempfile
from contextlib import AsyncExitStack, contextmanager
from unittest import mock

from prime_sandboxes import AsyncSandboxClient

import anyruntime as ar

from ..prime_standin.client import StandIn
from ..support.waiting import until
from .measuring import IMAGE, Row, medians, sampler

SANDBOXES, JOB_SECONDS = 1000, 30


@contextmanager
def standin(simulated):
    with (
        tempfile.TemporaryDirectory() as home,
        StandIn(simulated) as server,
        mock.patch.dict(os.environ, server.env(home), PRIME_CONTEXT="", PRIME_TEAM_ID=""),
    ):
        yield server


async def prime_polls(engine, rounds):
    with standin(simulated=True) as server:
        server.configure(job_seconds=JOB_SECONDS)
        async with AsyncExitStack() as stack:
            runtimes = [ar.create("prime") for _ in range(SANDBOXES)]
            stack.push_async_callback(lambda: asyncio.gather(*(rt.stop() for rt in runtimes)))
            await asyncio.gather(*(rt.start() for rt in runtimes))
            before = len(server.requests())
            results = await asyncio.gather(*(rt.run(["true"]) for rt in runtimes))
            assert all(result.ok and result.duration >= JOB_SECONDS for result in results)
            routes = [request["route"] for request in server.requests()[before:]]
    # Each command may open a stream to begin, and one to fetch its result. Any more would be polls.
    polls = routes.count("job_batch") + max(0, routes.count("start") - 2 * SANDBOXES)
    baseline = "One poll a job a second"
    return [Row("Status requests on Prime", baseline, polls, SANDBOXES * JOB_SECONDS, 1 / 20, 1)]


async def _after_a_pause(rt, sdk, rounds):
    """The sandbox has closed its stream, so the command must open another."""
    timed = sampler(lambda: rt.shell("true"), lambda result: result.ok)

    async def ours():
        await until(lambda: rt._link._is_parked)
        await asyncio.sleep(0.2)  # The old stream's process is being ended.
        return await timed()

    theirs = sampler(lambda: sdk.run_background_job(rt.id, "true"), lambda job: job.exit_code == 0)
    times = await medians(rounds, ours, theirs)
    return Row("`true` on Prime with no stream open", "`run_background_job`", *times, None)


async def prime_command(engine, rounds):
    with standin(simulated=False):
        async with ar.create("prime", image=IMAGE) as rt, AsyncSandboxClient() as sdk:
            rows = []
            for script, target in (("sleep 0.2", 1 / 3), ("true", 1)):
                times = await medians(
                    rounds,
                    sampler(lambda s=script: rt.shell(s), lambda result: result.ok),
                    sampler(
                        lambda s=script: sdk.run_background_job(rt.id, s),
                        lambda status: status.exit_code == 0,
                    ),
                )
                rows.append(Row(f"`{script}` on Prime", "`run_background_job`", *times, target))
            rows.append(await _after_a_pause(rt, sdk, rounds))
    return rows
