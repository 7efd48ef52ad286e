"""`make soak`: many sandboxes at once, then many episodes that go wrong on purpose.

Prints Markdown tables. Exits with 1 on a wrong result, a leftover or a stall. Needs Linux.
"""

import argparse
import asyncio
import logging
import os
import random
import re
import resource
import statistics
import sys
import threading
import time
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import anyruntime as ar

from ..support import leaks
from .measuring import timed
from .soak_episodes import Episodes, set_up, work
from .soak_witnesses import open_witness
from .stalls import watching_stalls

LONGEST_STALL = 0.1
# One round takes under a second on bubblewrap, so any passing load would decide its result.
ROUNDS, SAMPLES = 5, 10
# "Flat" is read as at most this many times the figure at the small count.
FLAT = 1.5
# For each backend, the sandboxes that are alive at once, and the episodes.
SIZES = {"docker": (200, 1000), "bubblewrap": (1000, 10_000)}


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
    return 1000 * statistics.median([(await timed(action))[0] for action in actions])


async def crowd(config, args, witness):
    """Grow to each count in turn. Returns the figures at each."""
    alive, columns = [], {}

    async def add_one(_):
        alive.append(rt := ar.create(config))
        await rt.start()

    async with ar.create(config) as first:  # Pays for imports and caches, and keeps the watchdog.
        await work(first, random.Random(args.seed), 20)
        memory, descriptors = harness_mib(), len(leaks.descriptors())
        try:
            for count in (args.few, args.sandboxes):
                more = range(count - len(alive))
                growing, _ = await timed(partial(each, more, add_one, args.at_once))
                for kind, seen in (await asyncio.to_thread(witness.alive)).items():
                    assert len(seen) == count + 1, f"There are {len(seen)} {kind}, not {count + 1}"
                columns[count] = {
                    f"Start, {args.at_once} at a time (ms a sandbox)": 1000 * growing / len(more),
                    **await timings(config, alive),
                    "Harness memory (KiB a sandbox)": 1024 * (harness_mib() - memory) / count,
                    "Guest memory (MiB)": statistics.median([await guest_mib(rt) for rt in alive]),
                    "Descriptors a sandbox": (len(leaks.descriptors()) - descriptors) / count,
                }
            await each(alive, lambda rt: work(rt, random.Random(rt.name), 3), len(alive))
        finally:
            await asyncio.gather(*(rt.stop() for rt in alive))
    return columns


async def timings(config, alive):
    starts, stops = [], []
    for _ in range(ROUNDS):
        extra = [ar.create(config) for _ in range(SAMPLES)]
        async with AsyncExitStack() as stack:
            for rt in extra:
                stack.push_async_callback(rt.stop)
            starts.append(await median_ms(rt.start for rt in extra))
            stops.append(await median_ms(rt.stop for rt in extra))
        await leaks.removals()
    sample = (alive * 200)[:200]
    return {
        "One more start (ms)": statistics.median(starts),
        "One stop (ms)": statistics.median(stops),
        "`true` (ms)": await median_ms(lambda rt=rt: rt.run(["true"], check=True) for rt in sample),
    }


async def episodes(config, args, witness, originals):
    async def setup(rt):
        originals.add(rt.name)
        await set_up(rt)

    size = max(args.at_once // 2, 1)
    async with ar.Pool(config, size=size, max_live=3 * size, setup=setup) as pool:
        await pool.warm()
        ran = Episodes(witness, pool, args.seed)
        await ran.run(args.episodes, args.at_once)
    return ran


class Complaints(logging.Handler):
    """Such as asyncio's about an error that nobody read, or ours about an unconfirmed removal."""

    def __init__(self):
        super().__init__(logging.WARNING)
        self.lines = []

    def emit(self, record):
        self.lines.append(f"Logged by {record.name}: {self.format(record)}")


async def soak(args, witness):
    config, originals = witness.config, set()
    crowd_seconds, columns = await timed(lambda: crowd(config, args, witness))
    episode_seconds, ran = await timed(lambda: episodes(config, args, witness, originals))
    await leaks.removals()
    left = {  # Now, as the end of the event loop would clear some of them away.
        "tasks": asyncio.all_tasks() - {asyncio.current_task()},
        **await asyncio.to_thread(witness.left, originals),
        "processes": await asyncio.to_thread(leaks.descendants, os.getpid()),
    }
    return columns, crowd_seconds, ran, episode_seconds, left


def table(*rows):
    head, *body = ("| " + " | ".join(map(str, row)) + " |" for row in rows)
    print(head, "|---" * len(rows[0]) + "|", *body, "", sep="\n")


def print_scale(columns):
    (few, small), (many, large) = columns.items()
    rows = []
    for name in small:
        ratio = large[name] / small[name] if small[name] > 0 else float("nan")
        verdict = "yes" if ratio <= FLAT else "NO"
        rows.append((name, f"{small[name]:.1f}", f"{large[name]:.1f}", f"{ratio:.2f}", verdict))
    table(("Measure", f"{few} alive", f"{many} alive", "Ratio", f"At most {FLAT}"), *rows)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=SIZES)
    parser.add_argument("--sandboxes", type=int, help="alive at once")
    parser.add_argument("--few", type=int, help="the count to compare with; a tenth by default")
    parser.add_argument("--episodes", type=int)
    parser.add_argument("--at-once", type=int, default=8, help="starts, and episodes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--network", choices=["open", "none"], default="open")
    sandboxes, episodes = SIZES[parser.parse_args().backend]
    parser.set_defaults(sandboxes=sandboxes, episodes=episodes)
    args = parser.parse_args()
    args.few = max(args.sandboxes // 10, 1) if args.few is None else args.few
    if not 0 < args.few < args.sandboxes or args.episodes < 0 or args.at_once < 1:
        parser.error("counts must be positive, and --few less than --sandboxes")
    return args


def main():
    args = parse_arguments()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # The usual 1,024 are too few.
    logging.getLogger().addHandler(complaints := Complaints())
    threads, descriptors = {*threading.enumerate()}, {*leaks.descriptors()}
    with open_witness(args.backend, args.network) as witness:
        asyncio.run(ar.list_sandboxes(witness.config))  # It imports the backend, and httpx.
        with watching_stalls() as stalls:
            columns, crowd_seconds, ran, episode_seconds, left = asyncio.run(soak(args, witness))
    left["threads"] = {*threading.enumerate()} - threads
    left["descriptors"] = {*leaks.descriptors()} - descriptors

    print(f"{time.strftime('%F')}, seed {args.seed}. {witness.machine}\n")
    print_scale(columns)
    table(
        ("Measure", "Result"),
        (f"Time for {args.sandboxes} sandboxes", f"{crowd_seconds:.0f} s"),
        (f"Time for {args.episodes} episodes", f"{episode_seconds:.0f} s"),
        *((f"Episodes: {name}", count) for name, count in sorted(ran.outcomes.items())),
        ("Wrong results", len(ran.wrong)),
        ("Warnings logged", len(complaints.lines)),
        *((f"Left: {name}", len(found)) for name, found in left.items()),
        ("Longest callback, less its wait for a core", f"{stalls.own * 1000:.0f} ms"),
        ("The same, less garbage collection", f"{stalls.without_collector * 1000:.0f} ms"),
        ("Longest callback by CPU time", f"{stalls.cpu * 1000:.0f} ms"),
        ("Longest callback by the clock", f"{stalls.wall * 1000:.0f} ms"),
        ("Longest garbage collection", f"{stalls.collector * 1000:.0f} ms"),
        ("Peak harness memory", f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB"),
    )
    print(f"The longest callback was in {stalls.culprit}.")
    faults = [*ran.wrong, *complaints.lines]
    faults += [f"Left {name}: {found}" for name, found in left.items() if found]
    faults += [f"The loop stalled in {stalls.culprit}"] * (stalls.own >= LONGEST_STALL)
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
