"""One workload through each framework: with our adapter, and with its own Docker provider."""

import subprocess
import sys
import tempfile

from ..support.frameworks import ENVIRONMENTS, sealed_environment
from ..support.packages import ROOT
from .measuring import IMAGE, Row, medians

FRAMEWORKS = {"inspect": "Inspect", "verifiers": "verifiers", "harbor": "Harbor"}
CANNOT_RUN_HERE = 3


def sampler(name, provider):
    async def sample():
        module = f"{__package__}.frameworks.{name}_tasks"
        with tempfile.TemporaryDirectory() as home:
            done = subprocess.run(
                [ENVIRONMENTS / name / "bin" / "python", "-m", module, provider, IMAGE],
                cwd=ROOT,
                env=sealed_environment(home),
                capture_output=True,
                text=True,
            )
        if done.returncode not in (0, CANNOT_RUN_HERE):
            sys.exit(f"{name} failed with {provider} provider:\n{done.stdout}{done.stderr}")
        last_line = done.stdout.splitlines()[-1]
        if done.returncode:
            print(f"{name}: {last_line}", file=sys.stderr)
            return float("nan")
        return float(last_line)

    return sample


async def frameworks(engine, rounds):
    rows = []
    for name, title in FRAMEWORKS.items():
        samplers = sampler(name, "ours"), sampler(name, "own")
        ours, own = await medians(rounds, *samplers, warm_up=False)
        rows.append(Row(f"10 tasks through {title}", "Its Docker provider", ours, own, 1 / 5))
    return rows
