"""What each contestant is asked to do. This runs in its environment, so it has only the stdlib.

A workload sets up, then yields one sample each time that it is asked. Results are checked with the
clock stopped.
"""

import asyncio
import hashlib
import itertools
import os
import statistics
from contextlib import AsyncExitStack, asynccontextmanager
from time import perf_counter

from .measuring import timed

SANDBOXES = 16
COPIES, CHANGED_FILES = 8, 1000
THROUGHPUT_SECONDS = 1
# A quick operation is repeated for this long, and the sample is the median.
SAMPLE_SECONDS = 0.05
# The anonymous memory of every process but the one that asks.
MEMORY = """
for status in /proc/[0-9]*/status; do
    [ "$status" = /proc/$$/status ] && continue
    while read -r key kib _; do [ "$key" = RssAnon: ] && echo "$kib"; done < "$status"
done; true
"""


@asynccontextmanager
async def fresh_shells(box):
    """The nearest that a library with no sessions has: a new shell for each script."""
    yield lambda script: box.run(["sh", "-c", script])


def random_text(size):
    """Text, since SWE-ReX can read nothing else."""
    return os.urandom(size // 2).hex().encode()


def as_bytes(output):
    return output.encode() if isinstance(output, str) else output


def expect(outcome, stdout=b"", exit_code=0):
    code, output = outcome
    right = (code, as_bytes(output)) == (exit_code, stdout)
    assert right, f"exit code {code} and {len(output)} bytes: {output[:200]!r}"


async def median_seconds(action, check):
    samples = []
    while sum(samples) < SAMPLE_SECONDS and len(samples) < 100:
        seconds, outcome = await timed(action)
        check(outcome)
        samples.append(seconds)
    return statistics.median(samples)


async def command(sandbox):
    async with sandbox() as box:
        expect(await box.run(["sh", "-c", "echo out; exit 3"]), b"out\n", 3)
        while True:
            yield await median_seconds(lambda: box.run(["true"]), expect)


async def command_as_user(sandbox):
    async with sandbox() as box:
        expect(await box.run_as("nobody", ["id", "-un"]), b"nobody\n")
        while True:
            yield await median_seconds(lambda: box.run_as("nobody", ["true"]), expect)


async def session_command(sandbox):
    async with sandbox() as box, box.session() as run:
        expect(await run("echo out; (exit 3)"), b"out\n", 3)
        while True:
            yield await median_seconds(lambda: run("true"), expect)


async def write(sandbox, size):
    """Each write makes a new file."""
    data = random_text(size)
    digest = hashlib.sha256(data).hexdigest()
    async with sandbox() as box:

        def write_another():
            paths.append(f"{box.folder}/file-{len(paths)}")
            return box.write(paths[-1], data)

        while True:
            paths = []
            seconds = await median_seconds(write_another, lambda _: None)
            sums = "".join(f"{digest}  {path}\n" for path in paths).encode()
            expect(await box.run(["sh", "-c", 'sha256sum "$@" && rm "$@"', "sh", *paths]), sums)
            yield seconds


async def read(sandbox, size):
    data = random_text(size)
    async with sandbox() as box:
        await box.write(path := f"{box.folder}/file", data)
        while True:
            yield await median_seconds(lambda: box.read(path), lambda got: expect((0, got), data))


async def stdout(sandbox, size):
    data = random_text(size)
    async with sandbox() as box:
        await box.write(path := f"{box.folder}/file", data)
        while True:
            yield await median_seconds(
                lambda: box.run(["cat", path]), lambda outcome: expect(outcome, data)
            )


async def start(sandbox, first_command=True):
    while True:
        began = perf_counter()
        async with sandbox() as box:
            if first_command:
                expect(await box.run(["true"]))
            seconds = perf_counter() - began
        yield seconds


async def play(box):
    """20 writes, 50 commands and 5 reads. Checking so little costs nothing that would show."""
    files = {f"{box.folder}/file-{number}": random_text(1024) for number in range(20)}
    for path, data in files.items():
        await box.write(path, data)
    for path in itertools.islice(itertools.cycle(files), 50):
        expect(await box.run(["cat", path]), files[path])
    for path in itertools.islice(files, 5):
        assert as_bytes(await box.read(path)) == files[path]


async def episode(sandbox):
    while True:
        began = perf_counter()
        async with sandbox() as box:
            await play(box)
        yield perf_counter() - began


async def episode_and_removal(sandbox):
    """Ours alone. It yields the episode's time, and the time until nothing of it is left."""
    from .contestants import ours

    async for seconds in episode(sandbox):
        removing, _ = await timed(ours.removals)
        yield seconds, seconds + removing


async def pooled_episode(sandbox):
    """Ours alone. It yields the episode's time, and the time until the pool is full again."""
    from .contestants import ours

    while True:
        # Closing it each time keeps its background work out of the next contestant's turn.
        async with ours.pool(**sandbox.keywords) as pool:
            await pool.warm()
            began = perf_counter()
            async with pool.acquire() as rt:
                await play(ours.Sandbox(rt))
            played = perf_counter() - began
            await pool.warm()
            refilled = perf_counter() - began
        yield played, refilled


async def fork(sandbox):
    """Ours alone. Each sample has new files, as an engine could reuse a layer that it has seen."""
    while True:
        async with sandbox() as box:
            paths = [f"{box.folder}/file-{number}" for number in range(CHANGED_FILES)]
            sums = ""
            for path in paths:
                await box.write(path, data := random_text(1024))
                sums += f"{hashlib.sha256(data).hexdigest()}  {path}\n"
            began = perf_counter()
            async with box.fork(COPIES) as copies:
                outcomes = await asyncio.gather(*(copy.run(["true"]) for copy in copies))
                seconds = perf_counter() - began
                assert outcomes == [(0, b"")] * COPIES, outcomes
                for copy in copies:
                    expect(await copy.run(["sha256sum", *paths]), sums.encode())
        yield seconds


async def throughput(sandbox):
    """Commands a second, with one in flight in each sandbox."""

    async def count_commands(box, deadline):
        count = 0
        while perf_counter() < deadline:
            expect(await box.run(["true"]))
            count += 1
        return count

    async with AsyncExitStack() as stack:
        # One at a time, as SWE-ReX's starts can race for a port.
        boxes = [await stack.enter_async_context(sandbox()) for _ in range(SANDBOXES)]
        while True:
            began = perf_counter()
            deadline = began + THROUGHPUT_SECONDS
            counts = await asyncio.gather(*(count_commands(box, deadline) for box in boxes))
            yield sum(counts) / (perf_counter() - began)


async def idle_memory(sandbox):
    """MiB, in a sandbox that has done an episode's work."""
    async with sandbox() as box:
        await play(box)
        while True:
            code, output = await box.run(["sh", "-c", MEMORY])
            assert code == 0 and output
            yield sum(map(int, output.split())) / 1024
