"""One workload through each framework: with our adapter, and with its own Docker provider."""

import shutil
import subprocess
import sys
import tempfile

from ..support.frameworks import sealed_environment
from ..support.packages import ROOT
from .arena import python_of, version_of
from .measuring import IMAGE, Row, medians

CANNOT_RUN_HERE = 3


def sampler(name, provider, *args):
    async def sample():
        module = f"{__package__}.frameworks.{name}_tasks"
        with tempfile.TemporaryDirectory() as home:
            done = subprocess.run(
                [python_of(name), "-m", module, provider, IMAGE, *args],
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


def versions():
    """Compose's is that of `docker compose`, which the frameworks' own providers run."""
    argv = ["docker", "compose", "version", "--short"]
    compose = shutil.which("docker") and subprocess.run(argv, capture_output=True, text=True).stdout
    return (
        f"Inspect {version_of('inspect-ai', 'inspect')}, verifiers {version_of('verifiers')}, "
        f"Harbor {version_of('harbor')} and Compose {(compose or 'unknown').strip()}"
    )


async def compared(title, rounds, name, *args):
    samplers = sampler(name, "ours", *args), sampler(name, "own", *args)
    ours, own = await medians(rounds, *samplers, warm_up=False)
    return Row(f"10 tasks through {title}", "Its Docker provider", ours, own, 1 / 5)


async def inspect(engine, rounds):
    label = "anyruntime-benchmark=inspect"
    configs = {"a Dockerfile": "Dockerfile", "a Compose file": "compose.yaml"}
    try:
        return [
            await compared(f"Inspect, from {kind}", rounds, "inspect", name, label)
            for kind, name in configs.items()
        ]
    finally:
        for image in engine.api.images(filters={"label": label}):
            for tag in image["RepoTags"] or ():
                engine.api.remove_image(tag)


async def verifiers(engine, rounds):
    return [await compared("verifiers", rounds, "verifiers")]


async def harbor(engine, rounds):
    return [await compared("Harbor", rounds, "harbor")]
