"""The stream to a sandbox on a tcp:// engine outlasts its cuts."""

import asyncio
from contextlib import suppress

import pytest

import anyruntime as ar
from anyruntime._channel.resumable_link import ResumableLink

from ..support import lingering
from ..support.cuts import resumes_of, work_through_cuts
from ..support.relay import EngineRelay
from ..support.specs import BUSYBOX, DOCKER
from ..support.waiting import allowing_for_load, have_ended, started, until

pytestmark = pytest.mark.docker


@pytest.fixture
async def relay():
    async with EngineRelay() as relay:
        yield relay


@pytest.fixture
def spec(relay):
    return ar.create(DOCKER, docker_host=relay.url, network="none").config


async def test_all_work_is_exact_through_cuts(relay, spec, tmp_path):
    async with ar.create(spec) as rt:
        await work_through_cuts(rt, relay.cut, tmp_path, cuts=20)


async def test_only_a_remote_stream_is_kept_to_be_sent_again(spec):
    async with ar.create(spec) as remote, ar.create(DOCKER, network="none") as local:
        assert [isinstance(rt._link, ResumableLink) for rt in (remote, local)] == [True, False]


async def test_a_stream_that_goes_silent_heals(relay, spec):
    async with ar.create(spec, image=BUSYBOX, response_timeout=allowing_for_load(6)) as rt:
        # A firewall that forgets the stream also forgets the client's idle connections.
        await asyncio.gather(*(ar.list_sandboxes(spec) for _ in range(8)))
        with resumes_of(rt) as resumes:
            relay.silence()
            result = await rt.shell("echo >> runs; wc -l < runs")
        assert (result.stdout, resumes.count) == ("1\n", 1)


async def test_a_long_cut_is_unreachable(relay, spec):
    async with ar.create(spec) as rt:
        running = await started(rt, "sleep 600")
        relay.is_down, rt._link._timeout = True, 0.3
        relay.cut()
        with pytest.raises(ar.SandboxUnreachable):
            await running
        relay.is_down = False
        with suppress(ar.RemovalFailed):  # It may report the try that was under way.
            await rt.stop()


async def test_the_cause_of_an_end_is_known_after_a_resume(engine, relay, spec):
    async with ar.create(spec, response_timeout=3600) as rt:
        with resumes_of(rt) as resumes:
            await resumes.after(relay.cut)
        running = await started(rt, "sleep 600")
        await asyncio.to_thread(engine.api.kill, rt.id)
        with pytest.raises(ar.SandboxGone, match="from outside"):
            await running


async def test_another_process_carries_on(harness, spec):
    await lingering.check_another_process_carries_on(harness, spec)


async def test_a_visitor_that_falls_silent_is_given_up(relay, spec, monkeypatch):
    """Its command's input then ends. It never knocks, as its own timeout is far off."""
    monkeypatch.setattr("anyruntime._kit.reconnecting._ORPHAN_TIMEOUT", allowing_for_load(1))
    async with ar.create(DOCKER, network="none") as owner:
        async with await ar.connect(spec, owner.name, response_timeout=3600) as visitor:
            reader = await visitor.spawn(["sh", "-c", "echo $$; exec cat"])
            pid = (await anext(reader.stdout)).decode().strip()
            assert not await have_ended(owner, pid)
            relay.silence()
            await until(lambda: have_ended(owner, pid))
            relay.cut()
            with pytest.raises(ar.SandboxUnreachable, match="gave us up"):
                await reader.wait()
        assert await owner.alive()
