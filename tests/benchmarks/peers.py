"""anyruntime beside its peers: the measures, and the target of each."""

import math
import statistics
from dataclasses import dataclass

from .arena import BUBBLEWRAP, DOCKER, FLOOR, OURS, PEERS
from .measuring import in_turn, medians
from .workloads import CHANGED_FILES, COPIES, SANDBOXES

EVERYONE = (*OURS, *PEERS, FLOOR)
MS, RATE, MIB = "ms", "a second", "MiB"


@dataclass
class Target:
    backend: str
    against: str
    value: float
    """It is NaN for a backend that cannot run here."""
    unit: str
    bound: float
    at_most: bool = False

    @property
    def met(self):
        return self.value <= self.bound if self.at_most else self.value >= self.bound


@dataclass
class Measure:
    name: str
    values: dict
    """By contestant, in `unit`. A backend of ours is missing only if it cannot run here."""
    unit: str = MS
    targets: tuple = ()

    @property
    def best_peer(self):
        return (max if self.unit == RATE else min)(PEERS, key=self.values.get)

    def ours(self, backend):
        return self.values.get(backend, math.nan)

    def faster(self, bound, peer=None, backends=OURS):
        """Adds a target for each backend, against one contestant or else the fastest peer."""
        against = peer or f"{self.best_peer}, the fastest peer"
        for backend in backends:
            ratio = self.values[peer or self.best_peer] / self.ours(backend)
            ratio = 1 / ratio if self.unit == RATE else ratio
            self.targets += (Target(backend, against, ratio, "times as fast", bound),)
        return self

    def within(self, bound, against, floor=None, backends=OURS):
        """Adds a target for each backend against the floor."""
        for backend in backends:
            ratio = self.ours(backend) / (floor or self.values[FLOOR])
            self.targets += (Target(backend, against, ratio, "times as long", bound, at_most=True),)
        return self


def in_ms(name, seconds):
    return Measure(name, {contestant: value * 1000 for contestant, value in seconds.items()})


async def compare(arena, rounds, samplers):
    values = await medians(rounds, *samplers.values())
    await arena.clear()
    return dict(zip(samplers, values, strict=True))


def everyone(arena, workload, names=EVERYONE, **arguments):
    present = [name for name in names if name in arena.names]
    return {name: arena.sampler(name, workload, **arguments) for name in present}


def leaving_nothing(arena, samplers):
    return {name: arena.then_empty(sampler) for name, sampler in samplers.items()}


async def command(arena, rounds):
    plain = await compare(arena, rounds, everyone(arena, "command"))
    # Only root could change user on the host, so the floor does not.
    samplers = everyone(arena, "command_as_user") | {FLOOR: arena.sampler(FLOOR, "command")}
    as_user = await compare(arena, rounds, samplers)
    return [
        in_ms("`true`", plain).within(1.3, "`subprocess.run` on the host").faster(3, "SWE-ReX"),
        in_ms("`true` as another user", as_user).faster(1),
    ]


async def session(arena, rounds):
    runs = {(name, "run"): arena.sampler(name, "command") for name in arena.ours}
    seconds = await compare(arena, rounds, everyone(arena, "session_command") | runs)
    runs = {name: seconds.pop((name, "run"), math.nan) * 1000 for name in OURS}
    measure = in_ms("A session command", seconds).faster(1)
    for name, run in runs.items():
        measure.within(1.5, "Its own `run` of `true`", run, [name])
    return [measure]


async def transfers(arena, rounds, *rows):
    measures = []
    for name, workload, size, bound in rows:
        seconds = await compare(arena, rounds, everyone(arena, workload, size=size))
        measures.append(in_ms(name, seconds).faster(bound))
    return measures


async def small_files(arena, rounds):
    rows = ("1 KiB write", "write", 1024, 1), ("1 KiB read", "read", 1024, 1)
    return await transfers(arena, rounds, *rows)


async def bulk(arena, rounds):
    rows = ("64 MiB write", "write", 64 << 20, 1.4), ("64 MiB read", "read", 64 << 20, 1.4)
    return await transfers(arena, rounds, *rows, ("50 MB of stdout", "stdout", 50_000_000, 1))


async def start(arena, rounds):
    def bare(network):
        return arena.sampler(FLOOR, "start", {"network": network}, first_command=False)

    samplers = everyone(arena, "start") | {
        FLOOR: bare("bridge"),
        "our network": bare("anyruntime"),
        (FLOOR, "none"): bare("none"),
        **{(n, "none"): arena.sampler(n, "start", {"network": "none"}) for n in arena.ours},
    }
    seconds = await compare(arena, rounds, leaving_nothing(arena, samplers))
    online = in_ms("Start to first command", {name: seconds[name] for name in arena.names})
    online.faster(6, DOCKER, [BUBBLEWRAP])
    online.within(1.2, "Create and start, on the default bridge", backends=[DOCKER])
    floor = seconds["our network"] * 1000
    online.within(1.2, f"Create and start, on our network: {floor:.0f} ms", floor, [DOCKER])
    offline = {name: seconds[name, "none"] for name in (*arena.ours, FLOOR)}
    offline = in_ms('Start with `network="none"`', offline)
    return [online, offline.within(1.2, "Create and start, with no network", backends=[DOCKER])]


async def episode(arena, rounds):
    others = everyone(arena, "episode", PEERS)
    others[FLOOR] = arena.sampler(FLOOR, "episode", {"network": "bridge"})
    ours = {
        (name, workload): arena.sampler(name, workload)
        for workload in ("episode_and_removal", "pooled_episode")
        for name in arena.ours
    }
    samplers = leaving_nothing(arena, ours | others)
    samples = dict(zip(samplers, await in_turn(rounds, *samplers.values()), strict=True))
    await arena.clear()

    def of_ours(workload, part):
        """Each of those workloads yields a pair of times."""
        return {n: statistics.median(s[part] for s in samples[n, workload]) for n in arena.ours}

    # No peer has a pool, so each stands with its ordinary episode.
    peers = {name: statistics.median(samples[name]) for name in PEERS}
    floor = {FLOOR: statistics.median(samples[FLOOR])}
    cold = in_ms("Episode", of_ours("episode_and_removal", 0) | peers | floor)
    return [
        cold.faster(4.5, backends=[DOCKER]).faster(13, backends=[BUBBLEWRAP]),
        in_ms("Episode, with our removal in the background", of_ours("episode_and_removal", 1)),
        in_ms("Episode from a warm pool", of_ours("pooled_episode", 0) | peers).faster(12),
        in_ms("The pool's refill, in the background", of_ours("pooled_episode", 1)),
    ]


async def fork(arena, rounds):
    seconds = await compare(arena, rounds, leaving_nothing(arena, everyone(arena, "fork", OURS)))
    measure = in_ms(f"Fork {COPIES}, with {CHANGED_FILES:,} changed files", seconds)
    return [measure.faster(5, DOCKER, [BUBBLEWRAP])]


async def throughput(arena, rounds):
    samplers = everyone(arena, "throughput")
    samplers[FLOOR] = arena.sampler(FLOOR, "throughput", {"threads": True})
    rates = await compare(arena, rounds, samplers)
    return [Measure(f"Commands over {SANDBOXES} sandboxes", rates, RATE).faster(5)]


async def memory(arena, rounds):
    sizes = await compare(arena, rounds, everyone(arena, "idle_memory", (*OURS, *PEERS)))
    measure = Measure("Anonymous memory when idle", sizes, MIB)
    for name in OURS:
        measure.targets += (Target(name, "A fixed limit", measure.ours(name), MIB, 8, True),)
    return [measure]
