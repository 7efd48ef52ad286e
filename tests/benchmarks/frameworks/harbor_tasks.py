"""A Harbor job of 10 tasks with 50 commands each: `harbor_tasks {ours|own} IMAGE [TASKS]`."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harbor.environments.docker.docker  # noqa: F401  Neither provider's import is timed.
from harbor.agents.nop import NopAgent
from harbor.job import Job
from harbor.models.job.config import JobConfig

import anyruntime.adapters.harbor
import anyruntime.backends.docker  # noqa: F401

COMMANDS = 50
CONCURRENCY = 4  # Harbor's default.
CANNOT_RUN_HERE = 3
TOOLS = Path(__file__).parents[3] / ".tools/compose/bin"


class Commander(NopAgent):
    async def run(self, instruction, environment, context):
        for number in range(COMMANDS):
            result = await environment.exec(f"echo {number} | tee -a /tmp/numbers")
            assert (result.return_code, result.stdout) == (0, f"{number}\n"), result


def write_task(folder, image):
    for part in ("environment", "tests"):
        (folder / part).mkdir(parents=True)
    (folder / "instruction.md").write_text("Count.")
    (folder / "task.toml").write_text(f"[environment]\ndocker_image = {json.dumps(image)}")
    (folder / "tests/test.sh").write_text(
        f"#!/bin/bash\necho $(($(wc -l < /tmp/numbers) == {COMMANDS})) > /logs/verifier/reward.txt"
    )


def has_compose_plugin():
    command = ["docker", "compose", "version"]
    return shutil.which("docker") and not subprocess.run(command, capture_output=True).returncode


def provide_compose_plugin(folder):
    """Harbor runs `docker compose`, and `make` installs Compose as a program by itself."""
    if has_compose_plugin():
        return
    (folder / "cli-plugins").mkdir()
    (folder / "cli-plugins/docker-compose").symlink_to(TOOLS / "docker-compose")
    os.environ["DOCKER_CONFIG"] = str(folder)
    if not has_compose_plugin():
        print("Harbor's Docker provider needs the `docker compose` command.")
        sys.exit(CANNOT_RUN_HERE)


async def main(provider, image, count=10):
    environment = {
        "ours": {
            "import_path": "anyruntime.adapters.harbor:Environment",
            "kwargs": {"guest_image": image, "pull": "never"},
        },
        "own": {"type": "docker"},
    }[provider]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if provider == "own":
            provide_compose_plugin(folder)
        tasks = [folder / f"task-{number}" for number in range(int(count))]
        for task in tasks:
            write_task(task, image)
        config = JobConfig(
            jobs_dir=folder / "jobs",
            quiet=True,
            n_concurrent_trials=CONCURRENCY,
            # With `delete`, Harbor's provider asks Compose to remove images too.
            environment={**environment, "delete": False},
            agents=[{"import_path": f"{__name__}:Commander"}],
            tasks=[{"path": task} for task in tasks],
        )
        began = time.perf_counter()
        await (await Job.create(config)).run()
        seconds = time.perf_counter() - began
        results = [json.loads(path.read_text()) for path in folder.glob("jobs/*/*/result.json")]
    assert len(results) == len(tasks), results
    for result in results:
        assert not result["exception_info"], result["exception_info"]["exception_traceback"]
        assert result["verifier_result"]["rewards"] == {"reward": 1}, result
    print(seconds)


if __name__ == "__main__":
    os.environ["HARBOR_TELEMETRY"] = "0"
    asyncio.run(main(*sys.argv[1:]))
