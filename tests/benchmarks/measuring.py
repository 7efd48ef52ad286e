"""Taking samples in turn, and printing them."""

import asyncio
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

    def __str__(self):
        verdict = (
            "" if self.target is None else f"{self.target:g}, {'MISSED' * self.missed or 'met'}"
        )
        times = f"{self.ours * self.scale:9.2f} {self.baseline * self.scale:9.2f}"
        ratio = self.ours / self.baseline
        return f"{self.name:26} {self.baseline_name:34} {times} {ratio:7.3f}  {verdict}"


async def timed(action):
    began = time.perf_counter()
    outcome = action()
    if asyncio.iscoroutine(outcome):
        outcome = await outcome
    return time.perf_counter() - began, outcome


async def medians(rounds, *samplers):
    """Each sampler returns seconds. They take turns in rotating order, after a warm-up round."""
    samples = {sampler: [] for sampler in samplers}
    for number in range(rounds + 1):
        first = number % len(samplers)
        for sampler in samplers[first:] + samplers[:first]:
            samples[sampler].append(await sampler())
    return [statistics.median(seconds[1:]) for seconds in samples.values()]


def sampler(action, is_right, repeat=1):
    async def sample():
        runs = [await timed(action) for _ in range(repeat)]
        assert all(is_right(outcome) for _, outcome in runs)
        return statistics.median(seconds for seconds, _ in runs)

    return sample
