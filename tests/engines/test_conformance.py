"""The conformance checks on each kind of Docker engine. `make test-engines` runs them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import anyruntime as ar

from ..support.packages import ROOT
from ..support.specs import DEBIAN

pytestmark = [pytest.mark.docker, pytest.mark.timeout(900)]

ALL = ar.DockerRuntime.capabilities


def probe(spec, *prefix, python=sys.executable):
    """Returns the verified capabilities, and why any check of theirs was skipped."""
    command = [*prefix, python, "-m", "anyruntime", "probe", spec, "--json", "--image", DEBIAN]
    done = subprocess.run([*command, "--set", "pull=never"], capture_output=True, text=True)
    assert done.stdout, done.stderr
    (report,) = json.loads(done.stdout)["runtimes"]
    assert report["available"], report["reason"]

    def with_status(status):
        return {c["name"]: c["detail"] for c in report["checks"] if c["status"] == status}

    assert (with_status("failed"), done.stderr, done.returncode) == ({}, "", 0)
    verified = {flag for flag, status in report["capabilities"].items() if status == "verified"}
    wanted = {c.name for c in ar.testing.CHECKS if c.needs <= verified and not c.refuses}
    return verified, {name: why for name, why in with_status("skipped").items() if name in wanted}


def test_the_machines_own_engine():
    """In CI that is Debian 12's Engine 20.10, the oldest that we support."""
    assert probe("docker") == (ALL, {})


def test_the_containerd_store(start_engine):
    engine = start_engine(store="containerd")
    assert "io.containerd.snapshotter" in engine.docker("info", "--format", "{{.DriverStatus}}")
    assert probe("docker", *engine.enter) == (ALL, {})


def test_a_rootless_engine_with_a_harness_that_is_not_root(start_engine):
    engine = start_engine(rootless=True)
    assert "rootless" in engine.docker("info", "--format", "{{.SecurityOptions}}")
    (home := engine.folder / "home").mkdir()
    source, venv = Path(ar.__file__).resolve().parents[1], Path(sys.prefix).resolve()
    needed = {source, venv, (ROOT / ".tools/engine").resolve()}
    needed |= {Path(sys.base_prefix), Path(sys.base_prefix).resolve()}
    as_user = [*engine.enter, Path(__file__).with_name("as-user.sh"), home, *sorted(needed), "--"]
    as_user += ["env", f"PYTHONPATH={source}", f"PATH={os.defpath}"]
    assert subprocess.check_output([*as_user, "id", "-u"]) == b"4242\n"
    # On cgroup v1, a rootless engine can set no limits.
    expected = ALL - {ar.Capability.RESOURCE_LIMITS}
    assert probe("docker", *as_user, python=venv / "bin/python") == (expected, {})


def test_gvisor(start_engine):
    verified, skipped = probe(ROOT / "runtimes/docker-gvisor.toml", *start_engine().enter)
    # A snapshot would miss what gVisor keeps in its own overlay, so it is refused.
    assert verified == ALL - {ar.Capability.SNAPSHOTS}
    assert skipped.keys() == {
        "terminals_open_as_dev_tty",
        "sandboxes_cannot_reach_one_another",  # The test engine gives gVisor no network.
        "policies_take_the_route_away_and_give_it_back",
    }
