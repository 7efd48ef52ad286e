"""What a process's first start costs more than its later ones, now and at the released commit."""

import asyncio
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import anyruntime as ar

from ..support.packages import ROOT
from .measuring import IMAGE, Row, medians

RELEASED = "ebc8d89"
# Each time runs from `create` to the result of a command.
PROGRAM = f"""
import asyncio, statistics, sys, time
import anyruntime as ar
assert ar.__file__.startswith(sys.argv[1]), ar.__file__

async def start():
    began = time.perf_counter()
    async with ar.create("docker", image={IMAGE!r}, pull="never") as rt:
        await rt.run(["true"], check=True)
        seconds = time.perf_counter() - began
    while rt.name in [sandbox.name for sandbox in await ar.list_sandboxes(rt.config)]:
        await asyncio.sleep(0.02)  # Its removal must not slow the next start.
    return seconds

async def main():
    first, *later = [await start() for _ in range(4)]
    print(first - statistics.median(later))

asyncio.run(main())
"""


def released_source(folder):
    """Returns None where the checkout has no history, or the machine has no git."""
    try:
        archive = subprocess.check_output(
            ["git", "archive", RELEASED, "src"], cwd=ROOT, stderr=subprocess.DEVNULL
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return Path(folder, "src")


async def first_start(engine, rounds):
    def in_new_python(source):
        # The round that is dropped leaves bytecode for both, as an installation has.
        env = {"PYTHONPATH": str(source), "PYTHONDONTWRITEBYTECODE": ""}
        env = {**os.environ, **env, "PYTHONPYCACHEPREFIX": f"{folder}/bytecode"}

        async def sample():
            argv = [sys.executable, "-c", PROGRAM, source]
            return float(await asyncio.to_thread(subprocess.check_output, argv, env=env))

        return sample

    with tempfile.TemporaryDirectory() as folder:
        sources = filter(None, (Path(ar.__file__).parents[1], released_source(folder)))
        ours, theirs, *_ = *await medians(rounds, *map(in_new_python, sources)), math.nan
    return [Row("The extra cost of a process's first start", "The last release", ours, theirs, 0.5)]
