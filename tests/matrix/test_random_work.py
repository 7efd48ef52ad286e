"""Random work, cancellations and ends give right results or typed errors, and leave nothing behind.

What comes first differs from run to run, so each check holds for every order.
"""

import asyncio
import gc
import os
import random
import tempfile
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import anyruntime as ar
from anyruntime._guest.framing import INITIAL_CREDIT

from ..support import leaks
from ..support.operations import OPERATIONS, Host
from ..support.servers import echo, serving
from ..support.specs import DEBIAN, DOCKER, on_channel_backends
from ..support.waiting import until

# For a longer search, set this to a multiple.
EFFORT = int(os.environ.get("ANYRUNTIME_TEST_EFFORT", "1"))


class Moment(NamedTuple):
    """Counted in events, so that it falls amid the work on a machine of any speed."""

    round_trips: int
    turns: int

    async def comes(self, rt):
        for _ in range(self.round_trips):
            await rt.alive()
        for _ in range(self.turns):
            await asyncio.sleep(0)


async def stop(rt, count):
    await rt.stop()


async def kill_the_guest(rt, count):
    if type(rt) is ar.DockerRuntime:  # As PID 1 it can be killed only from outside.
        await rt._engine.post(f"/containers/{rt.id}/kill", timeout=120)
    elif type(rt) is ar.BubblewrapRuntime:
        await rt._sandbox.folder.kill()
    else:
        await rt.shell("kill -9 $PPID; sleep 600")


async def cut_what_comes(rt, count):
    link, decoder, feed = rt._link, rt._channel._decoder, rt._channel._decoder.feed

    def feed_a_part(data):
        decoder.feed = lambda _: []
        link.close()
        return feed(data[:count])

    decoder.feed = feed_a_part


async def cut_what_goes(rt, count):
    link, write = rt._link, rt._link.write
    link.write = lambda data: (write(data[:count]), link.close())


moments = st.builds(Moment, st.integers(0, 6), st.integers(0, 6))
sizes = st.sampled_from([0, 1, 1000, 70_001, INITIAL_CREDIT, INITIAL_CREDIT + 1, 1_500_000])
# An operation, the size of its data, and when it is cancelled, each time counting from the last.
pieces = st.tuples(st.sampled_from(OPERATIONS), sizes, st.lists(moments, max_size=2))
batches = st.lists(pieces, min_size=3, max_size=8)
CUTS = [cut_what_comes, cut_what_goes, kill_the_guest]
counts = st.integers(1, 100)


def examples(count):
    """A failure may not repeat, so nothing is gained by shrinking it."""
    return settings(max_examples=count * EFFORT, phases=[Phase.generate])


async def attempt(rt, host, operation, size, cancellations):
    """Returns the error of a sandbox that has gone. Any other is raised."""
    folder = Path(tempfile.mkdtemp(dir=host.folder))
    data = random.Random(folder.name).randbytes(size)
    try:
        await rt.write_bytes(f"{folder.name}/.keep", b"")
        work = operation(rt.bind(cwd=folder.name), data, host._replace(folder=folder))
        task = asyncio.create_task(work)
        was_cancelled = False
        for moment in cancellations:
            await moment.comes(rt)
            was_cancelled |= task.cancel()
        await asyncio.wait([task])
        if not (was_cancelled and task.cancelled()):
            task.result()
            assert not was_cancelled, f"{operation.__name__} swallowed its cancellation"
    except (ar.SandboxGone, ar.SandboxUnreachable) as error:
        return error
    return None


async def held_by_the_guest(rt):
    """Its children, orphans among them, and as much as can be seen of its descriptors."""
    script = 'ps -A -o ppid= -o pid= | grep -c "^ *$PPID "; ls /proc/$PPID/fd | wc -l'
    # It closes its copies of a command's pipes before it passes on any input.
    return (await rt.shell(f"cat; {script}", input="\n")).stdout.split()


async def disturb(rt, host, batch, end, moment, count):
    async def end_it(channel):
        await moment.comes(rt)
        with suppress(ar.SandboxGone, ar.SandboxUnreachable):
            await end(rt, count)
        while not channel.has_ended:
            await rt.alive()
        await channel.finished()

    await asyncio.gather(end_it(rt._channel), *(attempt(rt, host, *piece) for piece in batch))


async def play(spec, host, calm, disturbed, end, moment, count):
    async with ar.create(spec, response_timeout=120) as rt:
        at_first, tasks = await held_by_the_guest(rt), asyncio.all_tasks()
        assert not any(await asyncio.gather(*(attempt(rt, host, *piece) for piece in calm)))

        async def is_as_at_first():
            return await held_by_the_guest(rt) == at_first

        await until(is_as_at_first)
        await until(lambda: not rt._channel._calls and asyncio.all_tasks() <= tasks)
        await disturb(rt, host, disturbed, end, moment, count)
        assert isinstance(await attempt(rt, host, *disturbed[0]), ar.SandboxGone)


@on_channel_backends()
@pytest.mark.lengthy
def test_random_work(spec, scratch_root, request):
    engine = request.getfixturevalue("engine") if spec.type == "docker" else None

    async def main(*scenario):
        complaints = []
        asyncio.get_running_loop().set_exception_handler(lambda _, about: complaints.append(about))
        with tempfile.TemporaryDirectory() as folder:
            async with serving(echo) as port:
                await play(spec, Host(Path(folder), port), *scenario)
        await until(lambda: len(asyncio.all_tasks()) == 1)
        gc.collect()  # An error that nobody took is reported only now.
        assert complaints == []

    @examples(15 if spec.type == "subprocess" else 3)
    @given(batches, batches, st.sampled_from([*CUTS, stop]), moments, counts)
    def check(calm, disturbed, end, moment, count):
        before = leaks.snapshot(scratch_root, engine)
        asyncio.run(main(calm, disturbed, end, moment, count))
        assert leaks.snapshot(scratch_root, engine) - before == set()

    check()


SERVICE = f"""
services:
  main:
    image: {DEBIAN}
    command: sleep infinity
    init: true
    network_mode: none
    mem_limit: 512m
    pids_limit: 300
"""


@pytest.mark.docker
@pytest.mark.compose
def test_a_service_gets_over_each_cut(tmp_path):
    async def programs():
        return sorted((await rt.run(["ps", "-A", "-o", "comm="])).stdout.split())

    async def is_as_at_first():
        return await programs() == at_first and not rt._channel._calls

    @examples(4)
    @given(batches, st.sampled_from(CUTS), moments, counts)
    def check(batch, cut, moment, count):
        runner.run(disturb(rt, host, batch, cut, moment, count))
        runner.run(until(is_as_at_first))

    (file := tmp_path / "compose.yaml").write_text(SERVICE)
    project = ar.create(DOCKER, image=None, compose=file, response_timeout=120)
    stack = AsyncExitStack()
    with asyncio.Runner() as runner:
        try:
            rt = runner.run(stack.enter_async_context(project)).service("main")
            host = Host(tmp_path, runner.run(stack.enter_async_context(serving(echo))))
            at_first = runner.run(programs())
            check()
        finally:
            runner.run(stack.aclose())
