"""The paths that the guest takes on older Pythons and other kernels, and a backend's defaults."""

import os
import sys

import pytest

import anyruntime as ar

from ..support import backends
from ..support.backends import PlainConfig, PlainRuntime, SpawnOnlyRuntime

# gVisor has no RLIMIT_LOCKS, and macOS has no /proc either.
NO_LOCKS_LIMIT = """
import resource
def setrlimit(which, limits, real=resource.setrlimit):
    if which == 10:
        raise ValueError
    real(which, limits)
resource.setrlimit = setrlimit
"""
NO_PROC = """
import os, sys
os.path.exists = lambda path, real=os.path.exists: not path.startswith("/proc") and real(path)
sys.platform = "darwin"
"""
OLDEST_PYTHON = os.environ.get("ANYRUNTIME_TEST_PYTHON37")


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        pytest.param(
            PlainRuntime, {"prelude": NO_LOCKS_LIMIT}, id="no_locks_limit", marks=pytest.mark.slow
        ),
        pytest.param(PlainRuntime, {"prelude": NO_PROC}, id="no_proc", marks=pytest.mark.slow),
        pytest.param(SpawnOnlyRuntime, {}, id="run_from_spawn"),
        pytest.param(
            PlainRuntime,
            {"python": OLDEST_PYTHON or sys.executable},
            id="python37",
            marks=pytest.mark.skipif(not OLDEST_PYTHON, reason="ANYRUNTIME_TEST_PYTHON37 is unset"),
        ),
    ],
)
@pytest.mark.lengthy
async def test_the_checks_pass(monkeypatch, backend, options):
    backends.register(monkeypatch, backend)
    report = await ar.testing.probe(PlainConfig(**options))
    assert [check for check in report.checks if check.status == "failed"] == []
    assert sum(check.status == "passed" for check in report.checks) > 40


@pytest.mark.parametrize(
    ("prelude", "cause"),
    [("raise SystemExit", "exited without a word"), ("print('Welcome!', flush=True)", "Welcome!")],
)
async def test_a_guest_that_does_not_come_up_fails_the_start(monkeypatch, prelude, cause):
    backends.register(monkeypatch, PlainRuntime)
    with pytest.raises(ar.StartFailed, match=cause):
        await ar.create("plain", prelude=prelude).start()
