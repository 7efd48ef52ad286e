"""A group of 8 attempts at one task, each in a fork of one sandbox, with grades and a transcript.

Run it as: python examples/group_rollout.py [BACKEND] [IMAGE] [--transcript FILE]
The backend needs snapshots and a network policy, and the image needs python3.
"""

import argparse
import asyncio
import difflib
import errno
import json
import os
import tempfile
from pathlib import Path

import anyruntime as ar

REPOSITORY = {
    "stats/__init__.py": b"""\
def median(numbers):
    middle = len(numbers) // 2
    return numbers[middle]
""",
    "test_stats.py": b"""\
import unittest
from stats import median

class Median(unittest.TestCase):
    def test_unsorted(self):
        self.assertEqual(median([3, 1, 2]), 2)

    def test_even(self):
        self.assertEqual(median([1, 2, 3, 4]), 2.5)
""",
}
TEST = "python3 -B -m unittest"
# The agent's code runs in the grader and could fake a passing test. So the grader only computes
# answers, and the right ones stay here.
CASES, ANSWERS = [[3, 1, 2], [1, 2, 3, 4], [9, 7], [5, 8, 5, 1, 0]], [2, 2.5, 8, 5]
ANSWER = f"from stats import median; print([float(median(case)) for case in {CASES}])"
NO_NEWLINE = b"\n\\ No newline at end of file\n"

# A model would choose each command from the output so far. These are fixed.
SORT = "sed -i '2i\\    numbers = sorted(numbers)' stats/__init__.py"
AVERAGE = "sed -i 's|return .*|return (numbers[middle] + numbers[~middle]) / 2|' stats/__init__.py"
AGENTS = {
    "fixes-both": [TEST, SORT, AVERAGE, TEST],
    "uses-the-library": ["cd stats", "echo 'from statistics import median' > __init__.py"],
    "exits-its-shell": ["cd stats; exit 1", "cd ..", SORT, AVERAGE],
    "hangs-once": [SORT, "sleep 600", AVERAGE],
    "fixes-one": [SORT, TEST],
    "fakes-a-pass": ["echo 'import os; os._exit(0)' > stats/__init__.py", TEST],
    "edits-the-tests": ["sed -i 's/self.assertEqual.*/pass/' test_stats.py", TEST],
    "gives-up": ["cat stats/__init__.py"],
}


async def write_files(rt, files):
    for path, data in files.items():
        await rt.write_bytes(path, data)


async def work(rt, commands, timeout):
    """Return what a model would have read after each command."""
    observations = []
    async with await rt.session(restart=True) as session:
        for command in commands:
            try:
                result = await session.run(
                    command, merge_stderr=True, max_output=4000, timeout=timeout
                )
                observations.append(f"{result.text()}[exit code {result.exit_code}]")
            except ar.CommandTimeout as error:  # It is the agent's doing, so the attempt goes on.
                observations.append(f"{error.result.text()}[timed out]")
    return observations


async def read_files(rt):
    """The agent controls its sandbox, so the copy has a limit and no link in it is followed."""
    with tempfile.TemporaryDirectory() as folder:
        await rt.download(".", folder, exclude=["__pycache__/", ".git/"], max_bytes=2**20)
        files = [path for path in Path(folder).rglob("*") if not path.is_symlink()]
        return {
            str(path.relative_to(folder)): path.read_bytes() for path in files if path.is_file()
        }


def diff(before, after):
    """It is taken here, as slim images have no git, and an agent could tamper with one."""
    lines = (
        line
        for path in sorted({*before, *after})
        for line in difflib.diff_bytes(
            difflib.unified_diff,
            *(files.get(path, b"").splitlines(keepends=True) for files in (before, after)),
            *(os.fsencode(f"{side}/{path}") for side in "ab"),
        )
    )
    ended = (line if line.endswith(b"\n") else line + NO_NEWLINE for line in lines)
    return b"".join(ended).decode(errors="replace")


async def grade(config, files, record):
    """Try the agent's package in a sandbox that it has never touched."""
    grader = ar.create(config, network="none")
    grader.on_event(lambda event: record(role="grader", **event.to_dict()))
    async with grader:
        await write_files(
            grader, {path: files[path] for path in files if path.startswith("stats/")}
        )
        try:
            result = await grader.run(["python3", "-B", "-c", ANSWER], timeout=60)
        except ar.CommandTimeout:
            return 0.0
    return float(result.stdout.splitlines()[-1:] == [str([*map(float, ANSWERS)])])


def is_agents_fault(error):
    """It can fill its sandbox, or break its shell or its folder. A full disk here is our own."""
    is_ours = getattr(error, "errno", None) in (errno.ENOSPC, errno.EMFILE)
    is_ours |= isinstance(error, ar.ConfigError) and not error.has_nul_byte
    return not (is_ours or getattr(error, "retryable", False))


async def attempt(base, rt, name, transcript, timeout, tries=3):
    def record(**fields):
        print(json.dumps({"attempt": name, **fields}), file=transcript)

    rt.on_event(lambda event: record(role="agent", **event.to_dict()))
    files = None
    try:
        async with rt:
            observations = await work(rt, AGENTS[name], timeout)
            files = await read_files(rt)
        reward = await grade(base.config, files, record)
    except (ar.SandboxError, OSError) as error:
        if getattr(error, "retryable", False) and tries > 1:  # It says nothing of the agent.
            [fresh] = await base.fork(1)
            return await attempt(base, fresh, name, transcript, timeout, tries - 1)
        if files is not None or not is_agents_fault(error):
            raise
        record(reward=0.0, error=str(error))
        return 0.0
    record(reward=reward, diff=diff(REPOSITORY, files), observations=observations)
    return reward


async def rollout(backend, image, transcript, timeout):
    async with ar.create(backend, image=image, network="none", workdir="/repo") as base:
        await write_files(base, REPOSITORY)
        if "FAILED (failures=2)" not in (await base.shell(TEST, merge_stderr=True)).text():
            raise RuntimeError("The task's tests should run and fail. Does the image have python3?")
        forks = await base.fork(len(AGENTS))
        async with asyncio.TaskGroup() as group:
            attempts = {
                name: group.create_task(attempt(base, rt, name, transcript, timeout))
                for name, rt in zip(AGENTS, forks, strict=True)
            }
    return {name: task.result() for name, task in attempts.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("backend", nargs="?", default="docker")
    parser.add_argument("image", nargs="?", default="python:3.12-slim")
    parser.add_argument("--transcript", default="transcript.jsonl")
    parser.add_argument("--timeout", type=float, default=5, help="seconds for each command")
    args = parser.parse_args()
    with open(args.transcript, "w", encoding="utf-8") as transcript:
        rewards = asyncio.run(rollout(args.backend, args.image, transcript, args.timeout))
    for name, reward in rewards.items():
        print(name, reward)
