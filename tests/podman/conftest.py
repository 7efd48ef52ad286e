import os
import subprocess
import tempfile
from contextlib import ExitStack

import pytest

import anyruntime as ar

from ..support.packages import ROOT
from ..support.specs import DEBIAN

if "ANYRUNTIME_TEST_PODMAN" not in os.environ:
    collect_ignore = ["test_lingering.py", "test_options.py", "test_setups.py"]


@pytest.fixture
def start_podman():
    """Starts one more Podman with these flags of service.sh, and returns a config for it."""

    def start(*flags):
        script, folder = ROOT / "tests/podman/service.sh", tempfile.mkdtemp(dir="/tmp")
        stack.callback(subprocess.run, [script, "stop", folder], check=True)
        subprocess.run(
            [script, "start", *flags, ROOT / ".tools/podman", folder, DEBIAN], check=True
        )
        return ar.PodmanConfig(
            image=DEBIAN, pull="never", podman_host=f"unix://{folder}/podman.sock"
        )

    with ExitStack() as stack:
        yield start
