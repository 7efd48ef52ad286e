"""`make soak`: many sandboxes at once, then many episodes that go wrong on purpose.

Prints Markdown tables. Exits with 1 on a wrong result, a leftover, a stall or a cost that grows
with the number of sandboxes. Needs Linux.
"""

import argparse
import asyncio
import logging
import os
import resource
import statistics
import sys
import threading
import time

import anyruntime as ar

from ..support import leaks
from .measuring import timed
from .soak_crowd import Crowd
from .soak_episodes import Episodes, set_up
from .soak_witnesses import open_witness
from .stalls import watching_stalls

LONGEST_STALL = 0.1
# "Flat" is read as at most this many times the figure at the small count.
FLAT = 1.5
# For each backend, the sandboxes that are alive at once, and the episodes.
SIZES = {"docker": (200, 1000), "bubblewrap": (1000, 10_000)}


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
    config, originals, crowd = witness.config, set(), Crowd(witness, args)
    crowd_seconds, _ = await timed(crowd.run)
    episode_seconds, ran = await timed(lambda: episodes(config, args, witness, originals))
    await leaks.removals()
    left = {  # Now, as the end of the event loop would clear some of them away.
        "tasks": asyncio.all_tasks() - {asyncio.current_task()},
        **await asyncio.to_thread(witness.left, originals),
        "processes": await asyncio.to_thread(leaks.descendants, os.getpid()),
    }
    return crowd, crowd_seconds, ran, episode_seconds, left


def table(*rows):
    head, *body = ("| " + " | ".join(map(str, row)) + " |" for row in rows)
    print(head, "|---" * len(rows[0]) + "|", *body, "", sep="\n")


def report_scale(crowd):
    """Prints the medians at both counts. Returns the measures that are not flat."""
    (few, at_few), (many, at_many) = crowd.samples.items()
    rows, steep = [], []
    for name in at_few:
        small, large = statistics.median(at_few[name]), statistics.median(at_many[name])
        steep += [name] * (large > FLAT * small)
        ratio = f"{large / small:.2f}" if small > 0 else ""
        verdict = "NO" if name in steep else "yes"
        rows.append((name, spread(at_few[name]), spread(at_many[name]), ratio, verdict))
    table(("Measure", f"{few} alive", f"{many} alive", "Ratio", f"At most {FLAT}"), *rows)
    return steep


def spread(values):
    """Each visit is shown in its order, as a cost that grows with history is in both medians."""
    median, *visits = (f"{value:.1f}" for value in (statistics.median(values), *values))
    return f"{median} ({', '.join(visits)})" if visits[1:] else median


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=SIZES)
    parser.add_argument("--sandboxes", type=int, help="alive at once")
    parser.add_argument("--few", type=int, help="the count to compare with; a tenth by default")
    parser.add_argument("--visits", type=int, default=5, help="to each of the two counts")
    parser.add_argument("--episodes", type=int)
    parser.add_argument("--at-once", type=int, default=8, help="starts, and episodes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--network", choices=["open", "none"], default="open")
    sandboxes, episodes = SIZES[parser.parse_args().backend]
    parser.set_defaults(sandboxes=sandboxes, episodes=episodes)
    args = parser.parse_args()
    args.few = max(args.sandboxes // 10, 1) if args.few is None else args.few
    if not 0 < args.few < args.sandboxes or args.episodes < 0 or min(args.at_once, args.visits) < 1:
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
            crowd, crowd_seconds, ran, episode_seconds, left = asyncio.run(soak(args, witness))
    left["threads"] = {*threading.enumerate()} - threads
    left["descriptors"] = {*leaks.descriptors()} - descriptors

    print(f"{time.strftime('%F')}, seed {args.seed}. {witness.machine}\n")
    steep = report_scale(crowd)
    table(
        ("Measure", "Result"),
        (f"Time for {args.sandboxes} sandboxes", f"{crowd_seconds:.0f} s"),
        (f"Growing to {args.sandboxes} (ms a sandbox)", spread(crowd.growth)),
        *((f"Removal at {n} (ms a sandbox)", spread(v)) for n, v in crowd.removals.items()),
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
    faults += [f"Not flat: {name}" for name in steep]
    faults += [f"The loop stalled in {stalls.culprit}"] * (stalls.own >= LONGEST_STALL)
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
