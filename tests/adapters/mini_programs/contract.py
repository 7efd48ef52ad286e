"""Calls the environment as an agent does. The argument is the file of a backend with no guest."""

import gc
import json
import os
import runpy
import sys
import time
import unittest
from pathlib import Path

from minisweagent.agents.default import DefaultAgent
from minisweagent.config import get_config_from_spec
from minisweagent.exceptions import Submitted
from minisweagent.models.test_models import DeterministicModel, make_output

import anyruntime as ar
from anyruntime.adapters.mini_swe_agent import Config, Environment
from anyruntime.adapters.mini_swe_agent._config import runtime_for

MARKER = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
raises = unittest.TestCase().assertRaisesRegex


def environment(backend="subprocess", **settings):
    return Environment(backend=backend, interpreter=["bash", "-c"], **settings)


def run(env, command, **kwargs):
    return env.execute({"command": command}, **kwargs)


def check_settings():
    def made(**settings):
        return runtime_for(Config(**settings)).config

    plain = made(**get_config_from_spec("mini.yaml")["environment"])
    assert (plain.type, plain.workdir, plain.lifetime) == ("docker", "/", 7200), plain
    assert made(executable="/usr/bin/podman").type == "podman"
    assert made(container_timeout="infinity").lifetime is None
    flags = made(run_args=["--rm", "--net=bridge", "-m", "512m", "--cpus", "2", "-u", "7"], cpus=1)
    assert (flags.network, flags.memory_gb, flags.cpus, flags.user) == ("open", 0.5, 1, "7")
    Path("profile.toml").write_text('type = "docker"\nlifetime = "5m"\nworkdir = "/srv"')
    profiled = made(backend="profile.toml")
    assert (profiled.lifetime, profiled.workdir) == (300, "/srv")
    assert made(backend="profile.toml", container_timeout="1d").lifetime == 86400
    for settings, reason in [
        ({"cwd": "/testbed"}, "no image is named"),
        ({"memory_bg": 1}, "memory_gb"),
        ({"executable": "nerdctl"}, "neither docker nor podman"),
        ({"backend": "subprocess", "image": "any"}, "task_images"),
        ({"run_args": ["-eKEY=secret"]}, "'-e' is not supported"),
        ({"run_args": ["--volume=/a:/a"]}, "'--volume' is not supported"),
        ({"run_args": ["--network", "host"]}, "invalid choice"),
        ({"run_args": ["--cpus"]}, "expected one argument"),
        ({"run_args": ["--memory", "lots"]}, "not a size"),
        ({"run_args": ["-m", "1g", "--memory-swap", "2g"]}, "no swap"),
    ]:
        with raises(ar.ConfigError, reason):
            made(**settings)


def check_results(env):
    merged = run(env, "echo a; echo b >&2; echo c; exit 7")
    assert merged == {"output": "a\nb\nc\n", "returncode": 7, "exception_info": ""}, merged
    assert run(env, "echo $PWD $A $B $C", cwd="/usr")["output"] == "/usr forwarded set\n"
    for command, reason in [("echo \0", "NUL"), (None, "be text"), ("#" * 200_000, "too long")]:
        refused = run(env, command)
        assert refused["returncode"] == -1 and reason in refused["exception_info"], refused
    assert "cannot be entered" in run(env, "true", cwd="/no/such")["exception_info"]

    late = run(env, "sleep 60", timeout=0.1)
    assert late["returncode"] == -1 and "after 0.1 seconds" in late["exception_info"], late

    assert run(env, f"echo {MARKER}; false")["returncode"] == 1
    assert run(env, f"echo first; echo {MARKER}")["returncode"] == 0
    cut = run(env, f"echo {MARKER}; seq 10000")
    assert cut["returncode"] == -1 and "Nothing was submitted" in cut["exception_info"], cut
    assert cut["output"].endswith("\n10000\n") and "bytes" in cut["output"], cut
    try:
        run(env, rf"printf '\n {MARKER} \npatch\r\n'")
    except Submitted as submitted:
        assert submitted.messages[0]["extra"]["submission"] == "patch\r\n"
    else:
        raise AssertionError("nothing was submitted")

    variables = env.get_template_vars(task="t")
    assert (variables["system"], variables["task"]) == (os.uname().sysname, "t")
    assert variables["cwd"] == env.runtime.workdir
    env.cleanup()
    env.cleanup()
    with raises(ar.SandboxGone, "stopped"):
        run(env, "true")
    assert "forwarded" not in json.dumps(env.serialize())


def check_a_late_command_says_where_it_was():
    env = environment()
    hung = f"{sys.executable} -uc 'import time; print(1); time.sleep(60)'"
    attempts = (run(env, hung, timeout=seconds)["output"] for seconds in (0.5, 3, 20))
    assert "KeyboardInterrupt" in next(text for text in attempts if text.startswith("1\n"))
    env.cleanup()


def check_a_secret_option_is_not_saved(backend):
    class WithKey(backend.config_class):
        type: str = "keyed"
        key: str = ar.PrimeConfig.model_fields["api_key"]

    ar.register_backend("keyed", type("Keyed", (backend,), {"config_class": WithKey}))
    env = environment("keyed", key="secret", labels={"run": "7"})
    saved = json.dumps([env.serialize(), env.get_template_vars()])
    env.cleanup()
    assert "secret" not in saved and '"run": "7"' in saved, saved


def check_a_dropped_environment_is_removed(*commands):
    """The batch runner never calls `cleanup`, and the cycle collector may not run for long."""

    def episode():
        env = environment(timeout=0.5, timeout_grace=0)
        outputs = [make_output("", [{"command": command}]) for command in commands]
        model = DeterministicModel(outputs=outputs)
        agent = DefaultAgent(model, env, system_template="", instance_template="", cost_limit=0)
        agent.config.step_limit = len(commands)
        agent.run()
        return env.runtime.name

    gc.disable()
    name = episode()
    give_up_at = time.monotonic() + 60
    while name in [sandbox.name for sandbox in ar.sync.list_sandboxes("subprocess")]:
        assert time.monotonic() < give_up_at, f"it stayed after {commands}"
        time.sleep(0.02)
    gc.enable()


guestless = runpy.run_path(sys.argv[1])["GuestlessRuntime"]
ar.register_backend("plain", guestless)
os.environ |= {"A": "forwarded", "B": "forwarded", "C": "private"}
check_settings()
for backend in ("subprocess", "plain"):
    variables = {"env": {"B": "set"}, "forward_env": ["A", "B", "UNSET"]}
    check_results(environment(backend, max_output=1000, **variables))
check_a_late_command_says_where_it_was()
check_a_secret_option_is_not_saved(guestless)
check_a_dropped_environment_is_removed(f"echo {MARKER}")
check_a_dropped_environment_is_removed("sleep 60", "echo \0", "rmdir $PWD", "true")
