"""A newcomer's first commands, on a copy of the project and with no Docker engine."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ..support.engines import current_engine
from ..support.packages import WHEELS

ROOT = Path(__file__).parents[2]

pytestmark = [pytest.mark.timeout(600), pytest.mark.wheels]


@pytest.fixture
def clone(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    for name in ("CI", "MAKEFLAGS", "PYTHONPATH"):
        monkeypatch.delenv(name, raising=False)
    return shutil.copytree(ROOT, tmp_path / "clone", ignore=shutil.ignore_patterns(".*", "__py*"))


def run(*command, cwd, **env):
    done = subprocess.run(command, cwd=cwd, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.bubblewrap
def test_make_says_what_it_skipped_and_fails_in_ci(clone):
    if (ROOT / ".venv/installed").exists():  # `make` has just shown that it can make one.
        (clone / ".venv").symlink_to(ROOT / ".venv")
        os.utime(clone / "pyproject.toml", (0, 0))
    shutil.copytree(WHEELS, clone / ".tools/wheels")
    (clone / ".tools/wheels/fetched").touch()
    (clone / ".tools/images").symlink_to(ROOT / ".tools/images")  # They take minutes to make.
    output = run("make", "probe", f"PYTHON={sys.executable}", cwd=clone)
    assert re.search(r"(?m)^task_images .* verified *$", output)  # The last column is bubblewrap's.
    assert "docker is unavailable" in output
    assert " passed" in output
    output = run(
        "make",
        "test",
        "--assume-old=frameworks",
        "ARGS=-n0 tests/unit/test_owner.py tests/docker",
        cwd=clone,
    )
    assert " passed" in output
    assert "docker: The Docker engine at" in output
    for target in ("probe", "test"):
        with pytest.raises(AssertionError, match="Docker is required"):
            run("make", target, "--assume-old=frameworks", cwd=clone, CI="true")


@pytest.mark.skipif(bool(current_engine()), reason="the throwaway engine's network has no index")
def test_it_installs_from_git_and_probes_outside_the_checkout(clone, tmp_path):
    """A wheel is made of it on the way."""
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        run(*git, *step, cwd=clone)
    pip = (sys.executable, "-m", "uv", "pip", "install", "--python", "venv/bin/python")
    run(*pip, f"anyruntime @ git+file://{clone}", cwd=tmp_path, UV_CACHE_DIR=str(tmp_path / "uv"))
    shutil.rmtree(clone)
    report = json.loads(run("venv/bin/runtime", "probe", "--json", cwd=tmp_path))["runtimes"][0]
    assert sum(check["status"] == "passed" for check in report["checks"]) > 40
