"""Times an eval of 10 samples: `inspect_tasks {ours|own} IMAGE {Dockerfile|compose.yaml} LABEL`.

An image that it builds gets the label, by which the caller removes it.
"""

import sys
import tempfile
import time
from pathlib import Path

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

TASKS, COMMANDS, AT_ONCE = 10, 50, 4
# The service is like the one that Inspect generates, whose short grace period speeds its stop.
CONFIGS = {
    "Dockerfile": "FROM {image}\nLABEL {label}\n",
    "compose.yaml": """
services:
  default:
    image: {image}
    x-local: true
    command: tail -f /dev/null
    init: true
    network_mode: none
    stop_grace_period: 1s
""",
}


@solver
def commands():
    async def solve(state, generate):
        results = [await sandbox().exec(["echo", str(number)]) for number in range(COMMANDS)]
        state.metadata["said"] = [result.stdout for result in results if result.success]
        return state

    return solve


def timed(tasks, config, logs):
    task = Task([Sample("go") for _ in range(tasks)], solver=commands(), sandbox=config)
    began = time.perf_counter()
    (log,) = eval(task, model="mockllm/model", display="none", log_dir=logs, max_samples=AT_ONCE)
    seconds = time.perf_counter() - began
    if log.error and "validate_prereqs" in log.error.traceback:
        print(log.error.message.splitlines()[0].removeprefix("ERROR: "))
        sys.exit(3)
    assert log.status == "success", log.error.traceback
    expected = [f"{number}\n" for number in range(COMMANDS)]
    assert [sample.metadata["said"] for sample in log.samples] == [expected] * tasks
    return seconds


def main(which, image, name, label):
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as logs:
        (file := Path(folder, name)).write_text(CONFIGS[name].format(image=image, label=label))
        config = ({"ours": "anyruntime", "own": "docker"}[which], str(file))
        timed(1, config, logs)  # Inspect imports much on first use, and the image is built.
        seconds = timed(TASKS, config, logs)
    print(seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
