"""Times a validation of 10 tasks of 50 commands: `verifiers_tasks {ours|own} IMAGE`."""

import json
import sys
import tempfile
import time
from pathlib import Path

import verifiers.v1 as vf
import verifiers.v1.utils.loaders  # noqa: F401  It would import sympy and mcp in the timed part.
from verifiers.v1.cli.validate import main as validate

import anyruntime.adapters.verifiers  # noqa: F401  Imports are not timed.

__all__ = ["Echoes"]

TASKS, COMMANDS = 10, 50


class Echo(vf.Task[vf.TaskData]):
    async def validate(self, runtime):
        for number in range(COMMANDS):
            result = await runtime.run(["echo", str(number)], {})
            if (result.exit_code, result.stdout) != (0, f"{number}\n"):
                return False
        return True


class Echoes(vf.Taskset[Echo]):
    def load(self):
        for number in range(TASKS):
            yield Echo(vf.TaskData(prompt=f"Task {number}"), self.config.task)


def main(provider, image):
    runtime = {
        "own": ["--runtime.type", "docker"],
        "ours": [
            *("--runtime.type", "custom"),
            *("--runtime.import-path", "anyruntime.adapters.verifiers.Docker"),
            *("--runtime.options", json.dumps({"pull": "never", "guest_image": image})),
        ],
    }[provider]
    sys.modules["echoes"] = sys.modules[__name__]  # A taskset's id is the name of its module.
    with tempfile.TemporaryDirectory() as folder:
        common = ["--runtime.image", image, "--only-gold", "--no-rich", "-c", str(TASKS)]
        began = time.perf_counter()
        validate(["echoes", *runtime, *common, "-o", folder])
        seconds = time.perf_counter() - began
        [results] = Path(folder).glob("*/results.jsonl")
        rows = [json.loads(line) for line in results.read_text().splitlines()]
    assert [row["valid"] for row in rows] == [True] * TASKS, rows
    print(seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
