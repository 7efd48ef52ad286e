"""Running another project's programs from its own environment, which `make frameworks` fills."""

import os
import signal
import subprocess
from pathlib import Path

from .packages import ROOT

ENVIRONMENTS = ROOT / ".tools" / "envs"
_KEPT_VARIABLES = ("PATH", "PYTHONPATH", "TMPDIR", "LANG", "DOCKER_", "ANYRUNTIME_STORE_DIR")


def sealed_environment(home):
    """No account's key gets in, by a variable or by a file, and all telemetry is off."""
    return {
        "DOCKER_CONFIG": str(Path.home() / ".docker"),
        **{name: value for name, value in os.environ.items() if name.startswith(_KEPT_VARIABLES)},
        "HOME": str(home),
        "DO_NOT_TRACK": "1",
        "HARBOR_TELEMETRY": "0",
        "HF_HUB_OFFLINE": "1",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "MSWEA_CONFIGURED": "true",
        "MSWEA_SILENT_STARTUP": "1",
        "SWE_REX_LOG_STREAM_LEVEL": "ERROR",
    }


class Framework:
    def __init__(self, name, folder):
        self._bin, self.folder = ENVIRONMENTS / name / "bin", folder
        (home := folder / "home").mkdir(exist_ok=True)
        self.env = sealed_environment(home)
        self._started = []

    def start(self, program, *args, **env):
        """`program` is in the environment's bin. Its stdout and stderr are one text pipe."""
        process = subprocess.Popen(
            [self._bin / program, *args],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            cwd=self.folder,
            env={**self.env, **env},
            start_new_session=True,
            # A shell starts its background jobs, and so perhaps these tests, with SIGINT ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self._started.append(process)
        return process

    def run(self, program, *args, code=0, **env):
        """Returns its output."""
        process = self.start(program, *args, **env)
        output, _ = process.communicate()
        assert process.returncode == code, output[-6000:]
        return output

    def close(self):
        for process in self._started:
            with process:
                process.kill()
