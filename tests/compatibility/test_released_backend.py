"""A backend that was written from the released guide passes the conformance checks unchanged."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.lengthy
def test_the_released_example_passes_and_leaves_nothing(tmp_path, scratch_root):
    shutil.copy(Path(__file__).with_name("released_backend.py"), tmp_path / "test_local.py")
    before = os.listdir(scratch_root)
    command = [sys.executable, "-m", "pytest", "-v", "-W", "error", "-p", "no:asyncio"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    passed = re.findall(r"\[local-(\w+)\] PASSED", done.stdout)
    assert len(passed) > 40 and "a_killed_harness_leaves_nothing" in passed
    assert os.listdir(scratch_root) == before
