"""Throwaway Docker engines, each with a registry. The scripts in tests/engines start them."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from . import leaks
from .packages import ROOT
from .specs import DEBIAN

_SCRIPTS = ROOT / "tests" / "engines"


def _run(*argv, input=None):
    done = subprocess.run(argv, input=input or "", capture_output=True, text=True)
    assert done.returncode == 0, f"{' '.join(map(str, argv))} failed:\n{done.stderr}"
    return done.stdout


@dataclass(frozen=True)
class ThrowawayEngine:
    """It has the runtimes `runsc` and `runsc-no-overlay`, and its network has no route out."""

    folder: Path

    registry = "registry.test:5000"
    """It has TLS and wants a login. Only the engine can resolve the name."""
    username = "tester"
    password = "secret"
    tls_host = "tcp://127.0.0.1:2376"
    """The engine's address within its network, unless it is rootless."""

    @property
    def host(self):
        return f"unix://{self.folder}/docker.sock"

    @property
    def tls_folder(self):
        """What DOCKER_CERT_PATH should name for `tls_host`."""
        return self.folder / "tls"

    @property
    def enter(self):
        """The argv prefix that joins the engine's network, and aims `docker` and us at it."""
        return [str(self.folder / "enter")]

    def docker(self, *args, input=None):
        """Runs the real `docker` command, which must succeed, and returns its stdout."""
        return _run(*self.enter, "docker", *args, input=input)

    def stop_registry(self):
        """Cuts the registry's connections, and refuses new ones."""
        _run(_SCRIPTS / "registry.sh", self.folder, "stop")

    def start_registry(self):
        """Starts the registry again, with the images that it had."""
        _run(_SCRIPTS / "registry.sh", self.folder, "start")

    def leftovers(self):
        """The names of the containers, networks and volumes that belong to a sandbox."""
        listings = (
            ("ps", "--all", "--format", "{{.Names}}"),
            ("network", "ls", "--format", "{{.Name}}"),
            ("volume", "ls", "--format", "{{.Name}}"),
        )
        labelled = ("--filter", "label=anyruntime.owner")
        return [name for args in listings for name in self.docker(*args, *labelled).split()]


def current_engine():
    """The throwaway engine that these tests run on, or None if it is the user's own."""
    folder = os.environ.get("ANYRUNTIME_TEST_ENGINE")
    return ThrowawayEngine(Path(folder)) if folder else None


@contextmanager
def running_engine(store="overlay2", rootless=False, daemon=None, images=(DEBIAN,)):
    """Starts an engine, or skips the test where none can be started.

    `store` may be "containerd". `daemon` is added to daemon.json. `images` are copied from the
    engine that the tests run on. At the end, no sandbox may have left anything on it.
    """
    if os.geteuid() != 0 or not Path("/sys/fs/cgroup/memory").is_dir():
        pytest.skip("a throwaway engine needs root and cgroup v1")
    if not (ROOT / ".tools/engine/versions").exists():
        pytest.skip("a throwaway engine needs `make engine`")
    # Short, because the path of a unix socket must be, and where the rootless user can reach it.
    engine = ThrowawayEngine(Path(tempfile.mkdtemp(prefix="engine-", dir="/tmp")))
    options = ["--store", store, "--daemon", json.dumps(daemon or {}), "--owner", str(os.getpid())]
    options += ["--rootless"] if rootless else []
    try:
        _run(_SCRIPTS / "up.sh", *options, engine.folder, *images)
        yield engine
        leaks.wait_for_removals()
        left = engine.leftovers()
        assert not left, f"The engine still has {', '.join(left)}."
    finally:
        _run(_SCRIPTS / "down.sh", engine.folder)
        shutil.rmtree(engine.folder)
