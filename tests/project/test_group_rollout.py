"""`examples/group_rollout.py` runs, and scores what it should."""

import io
import json
import runpy
import subprocess
import sys

import pytest

import anyruntime as ar

from ..support.packages import ROOT
from ..support.specs import DEBIAN, DOCKER, on_containers
from ..support.waiting import allowing_for_load

EXAMPLE = ROOT / "examples/group_rollout.py"
REWARDS = {
    **dict.fromkeys(["fixes-both", "uses-the-library", "exits-its-shell", "hangs-once"], 1.0),
    **dict.fromkeys(["fixes-one", "fakes-a-pass", "edits-the-tests", "gives-up"], 0.0),
}


@on_containers(needs=["snapshots", "network_policy"])
@pytest.mark.slow("bubblewrap")
def test_only_real_fixes_are_rewarded_and_the_transcript_tells_why(spec, tmp_path):
    command = [sys.executable, "-W", "error", EXAMPLE, spec.type, DEBIAN]
    command += ["--timeout", str(allowing_for_load(5))]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert printed.splitlines() == [f"{name} {reward}" for name, reward in REWARDS.items()]

    lines = [*map(json.loads, (tmp_path / "transcript.jsonl").read_text().splitlines())]
    outcomes = {line["attempt"]: line for line in lines if "reward" in line}
    assert {name: outcome["reward"] for name, outcome in outcomes.items()} == REWARDS
    assert "+    numbers = sorted(numbers)\n" in outcomes["fixes-one"]["diff"]
    assert outcomes["gives-up"]["diff"] == ""
    assert outcomes["hangs-once"]["observations"][1].endswith("[timed out]")
    cheat = outcomes["edits-the-tests"]
    assert cheat["diff"].startswith("--- a/test_stats.py")
    assert cheat["observations"][-1].endswith("OK\n[exit code 0]")

    events = [line for line in lines if "role" in line]
    sandboxes = {(event["attempt"], event["role"], event["sandbox"]) for event in events}
    assert len(sandboxes) == len({name for *_, name in sandboxes}) == 16
    assert any("self.assertEqual" in json.dumps(e["arguments"]) for e in events if "arguments" in e)


@pytest.mark.docker
async def test_a_lost_sandbox_is_tried_again_and_an_agents_own_fault_is_scored(engine):
    example, transcript = runpy.run_path(str(EXAMPLE)), io.StringIO()
    faults = {
        "fills-the-disk": ["head -c 2000000 /dev/zero > large"],
        "replaces-its-folder": ["cd /; rm -r /app; touch /app"],
        "removes-its-shell": ["rm /bin/bash /bin/sh; exit", ":"],
    }
    example["AGENTS"].update(faults)
    async with ar.create(DOCKER, network="none") as base:
        await example["write_files"](base, example["REPOSITORY"])
        lost, *sound = await base.fork(4)
        engine.api.kill(lost.id)
        assert await example["attempt"](base, lost, "fixes-both", transcript, 60) == 1.0
        for rt, name in zip(sound, faults, strict=True):
            assert await example["attempt"](base, rt, name, transcript, 60) == 0.0
    lines = [*map(json.loads, transcript.getvalue().splitlines())]
    assert [line["reward"] for line in lines if "reward" in line] == [1.0, 0.0, 0.0, 0.0]
    worked_in = {line["sandbox"] for line in lines if line.get("kind") == "session"}
    assert len(worked_in - {rt.name for rt in (lost, *sound)}) == 1


def test_a_diff_marks_a_missing_newline():
    diff = runpy.run_path(str(EXAMPLE))["diff"]({}, {"a": b"\xe9", "b": b"x\n"})
    assert "+\ufffd\n\\ No newline at end of file\n--- a/b\n" in diff
