"""The soak's first half: what a sandbox costs beside few others, and beside many."""

import asyncio
import random
import re
import statistics
from collections import defaultdict
from contextlib import AsyncExitStack
from pathlib import Path

import anyruntime as ar

from ..support import leaks
from .measuring import timed
from .soak_episodes import work

# The kernel goes on freeing namespaces and cgroups after their sandboxes have been removed.
SETTLING_SECONDS = 3
# At each visit to a count, the sandboxes that are timed one by one, and several at a time.
SINGLES, BATCH = 20, 40
COMMANDS = 200


def anonymous_mib(status):
    """Pages of files are left out, as their share changes when another Python starts."""
    return int(re.search(r"RssAnon:\s+(\d+)", status)[1]) / 1024


def harness_mib():
    return anonymous_mib(Path("/proc/self/status").read_text())


async def guest_mib(rt):
    """From /proc/1/status, as the guest closes its smaps to the sandbox."""
    return anonymous_mib((await rt.run(["cat", "/proc/1/status"], check=True)).stdout)


async def each(items, action, at_once):
    items = iter(items)

    async def worker():
        for item in items:
            await action(item)

    async with asyncio.TaskGroup() as group:
        for _ in range(at_once):
            group.create_task(worker())
            await asyncio.sleep(0)


async def median_ms(actions):
    """Each is timed alone: the removal that follows a stop would slow the next one, by chance."""
    times = []
    for action in actions:
        times.append((await timed(action))[0])
        await leaks.removals()
    return 1000 * statistics.median(times)


class Crowd:
    """Goes back and forth between two counts, so that a machine's drift falls on both."""

    def __init__(self, witness, args):
        self._witness, self._args, self._alive = witness, args, []
        self.samples = {count: defaultdict(list) for count in (args.few, args.sandboxes)}
        """For each count and measure, one figure from each visit."""
        self.removals = defaultdict(list)
        """For each count, the milliseconds for each sandbox's stop and removal."""
        self.growth = []
        """The milliseconds for each sandbox, each time that it grew to the larger count."""

    async def run(self):
        args, alive = self._args, self._alive
        # The first sandbox pays for imports and caches, and keeps the watchdog.
        async with ar.create(self._witness.config) as first:
            await work(first, random.Random(args.seed), 20)
            self._memory, self._descriptors = harness_mib(), len(leaks.descriptors())
            try:
                for visit in range(args.visits):
                    for count, samples in self.samples.items():
                        await self._resize(count)
                        await self._warm_up()
                        times = await self._times()
                        # A heap does not shrink, so only the first visit shows what a count needs.
                        sizes = await self._sizes() if visit == 0 else {}
                        for name, value in (times | sizes).items():
                            samples[name].append(value)
                await each(alive, lambda rt: work(rt, random.Random(rt.name), 3), len(alive))
            finally:
                await self._shrink(0)

    async def _resize(self, count):
        await self._shrink(count, self._args.at_once)
        cost = await self._grow(count)
        if count == self._args.sandboxes:
            self.growth.append(cost)
        for kind, seen in (await asyncio.to_thread(self._witness.alive)).items():
            assert len(seen) == count + 1, f"There are {len(seen)} {kind}, not {count + 1}"

    async def _warm_up(self):
        """Reach both counts from above, so that both have memory that was used lately.

        A virtual machine may have to ask its host for any other, which is far slower.
        """
        count = len(self._alive)
        await self._grow(count + BATCH)
        await self._shrink(count)
        await asyncio.sleep(SETTLING_SECONDS)

    async def _grow(self, count):
        """Returns the milliseconds that it took for each new sandbox."""

        async def add_one(_):
            self._alive.append(rt := ar.create(self._witness.config))
            await rt.start()

        more = range(count - len(self._alive))
        seconds, _ = await timed(lambda: each(more, add_one, self._args.at_once))
        return 1000 * seconds / max(len(more), 1)

    async def _shrink(self, count, at_once=None):
        leaving, self._alive[count:] = self._alive[count:], []
        if at_once:
            await each(leaving, lambda rt: rt.stop(), at_once)
        else:
            await asyncio.gather(*(rt.stop() for rt in leaving))
        await leaks.removals()

    async def _sizes(self):
        alive, count = self._alive, len(self._alive)
        return {
            "Harness memory (KiB a sandbox)": 1024 * (harness_mib() - self._memory) / count,
            "Guest memory (MiB)": statistics.median([await guest_mib(rt) for rt in alive]),
            "Descriptors a sandbox": (len(leaks.descriptors()) - self._descriptors) / count,
        }

    async def _times(self):
        extra = [ar.create(self._witness.config) for _ in range(SINGLES)]
        async with AsyncExitStack() as stack:
            for rt in extra:
                stack.push_async_callback(rt.stop)
            start = await median_ms(rt.start for rt in extra)
            stop = await median_ms(rt.stop for rt in extra)
        count = len(self._alive)
        batch = await self._grow(count + BATCH)
        seconds, _ = await timed(lambda: self._shrink(count))
        self.removals[count].append(removal := 1000 * seconds / BATCH)
        sample = (self._alive * COMMANDS)[:COMMANDS]
        true = await median_ms(lambda rt=rt: rt.run(["true"], check=True) for rt in sample)
        return {
            f"Start, {self._args.at_once} at a time (ms a sandbox)": batch,
            "One more start (ms)": start,
            "One stop (ms)": stop,
            "Start, stop and removal (ms a sandbox)": batch + removal,
            "`true` (ms)": true,
        }
