"""Taking samples in turn, and saying where."""

import asyncio
import os
import platform
import statistics
import time
from dataclasses import dataclass

IMAGE = "anyruntime-test:debian"


@dataclass
class Row:
    name: str
    baseline_name: str
    ours: float
    baseline: float
    target: float | None
    """The largest ratio of our time to the baseline's that meets the target."""
    scale: int = 1000
    """From seconds to milliseconds. It is 1 for a count."""

    @property
    def missed(self):
        return self.target is not None and self.ours / self.baseline > self.target


def describe_machine(engine):
    info = engine.info()
    store = info["Driver"]
    if "io.containerd.snapshotter" in str(info["DriverStatus"]):
        store = f"the containerd store ({store})"
    return (
        f"Docker Engine {info['ServerVersion']} on {store}, {info['NCPU']} CPUs"
        f" ({info['Architecture']}), {describe_load()}"
    )


def describe_load():
    return (
        f"Python {platform.python_version()}."
        f" The load average was {os.getloadavg()[0]:.1f} at the start."
    )


async def timed(action):
    began = time.perf_counter()
    outcome = action()
    if asyncio.iscoroutine(outcome):
        outcome = await outcome
    return time.perf_counter() - began, outcome


async def in_turn(rounds, *samplers, warm_up=True):
    """The samples of each. They take turns in rotating order, after a warm-up round."""
    samples = {sampler: [] for sampler in samplers}
    for number in range(rounds + warm_up):
        first = number % len(samplers)
        for sampler in samplers[first:] + samplers[:first]:
            samples[sampler].append(await sampler())
    return [values[-rounds:] for values in samples.values()]


async def medians(rounds, *samplers, **options):
    return [statistics.median(values) for values in await in_turn(rounds, *samplers, **options)]


def sampler(action, is_right):
    async def sample():
        seconds, outcome = await timed(action)
        assert is_right(outcome)
        return seconds

    return sample
