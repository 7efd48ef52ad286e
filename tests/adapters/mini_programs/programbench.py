"""Uses the environment as the ProgramBench runner does. The argument is a test image."""

import sys
import tarfile
from pathlib import Path

from minisweagent.config import get_config_from_spec
from minisweagent.environments import get_environment
from minisweagent.run.benchmarks.programbench import copy_submission

stock = get_config_from_spec("programbench.yaml")["environment"]
ours = {"environment_class": "anyruntime.adapters.mini_swe_agent.Environment", "pull": "never"}
# The test image has no user named agent, and few machines have 20 CPUs.
env = get_environment({**stock, **ours, "image": sys.argv[1], "user": "nobody", "cpus": 1})
try:
    config = env.runtime.config
    assert (config.network, config.memory_gb, config.lifetime) == ("none", 60, 7 * 3600), config
    assert config.cap_drop == ("SYS_PTRACE",), config
    assert env.execute({"command": "echo $(id -un) $PWD > work"})["returncode"] == 0
    assert env.get_template_vars()["node"] == env.runtime.read_text("/etc/hostname").strip()
    copy_submission(env, Path("submission.tar.gz"))
finally:
    env.cleanup()
with tarfile.open("submission.tar.gz") as archive:
    assert archive.extractfile("./work").read() == b"nobody /workspace\n"
