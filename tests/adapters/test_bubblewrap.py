"""Each framework's own runner on bubblewrap. `make test-rootless` runs these with no cgroup."""

import json
import shutil

import pytest

import anyruntime as ar

from ..support import leaks
from ..support.specs import BUBBLEWRAP, DEBIAN
from . import test_harbor, test_inspect, test_verifiers
from .test_harbor import PREBUILT, write_task
from .test_inspect import write
from .test_verifiers import host_port, verifiers  # noqa: F401

pytestmark = pytest.mark.bubblewrap

HAS_LIMITS = ar.Capability.RESOURCE_LIMITS in ar.create(BUBBLEWRAP).capabilities
NO_LIMIT = "Tasks run without their {} limit. It needs the capability resource_limits"
READ_LIMIT = "cat /sys/fs/cgroup/{memory.max,memory/memory.limit_in_bytes}"
IDLE = f'image: "{DEBIAN}", command: tail -f /dev/null'
# This is the file that Inspect's own provider writes for a task with none.
GENERIC = f"""
services:
  default:
    image: "{DEBIAN}"
    command: "tail -f /dev/null"
    init: true
    network_mode: none
    stop_grace_period: 1s
"""


def test_inspect_runs_a_task_on_a_ready_image_and_refuses_the_others(framework, tmp_path):
    shutil.copy(test_inspect.PROGRAMS / "tasks.py", tmp_path)
    write(tmp_path, "ready/compose.yaml", GENERIC)
    write(tmp_path, "image/Dockerfile", f"FROM {DEBIAN}")
    inspect = framework("inspect")
    inspect.env["ANYRUNTIME_INSPECT_PROFILE"] = "bubblewrap"

    _, samples = test_inspect.evaluate(inspect, ["ready", "one_service"], "--max-tasks", "2")

    place, session = (m["content"] for m in samples["ready"]["messages"] if m["role"] == "tool")
    assert place == "/\na note\nready\nlo:\n"
    assert "42 in /etc" in session
    assert samples["one_service"]["metadata"]["seen"] == "nobody /srv 7\n"
    built = (*test_inspect.EVAL, "tasks.py@built", "--sandbox", "anyruntime")
    output = " ".join(inspect.run("inspect", *built, COLUMNS="900").split())
    assert "it builds no images. Run this task on Docker. Or build" in output


def test_all_of_inspects_checks_pass(framework, tmp_path):
    profile = test_inspect.PROFILE.replace('"docker"', '"bubblewrap"')
    write(tmp_path, "checks.toml", profile + test_inspect.AS_A_USER)
    test_inspect.assert_all_checks_pass(framework("inspect"))


def test_inspect_takes_a_compose_file_only_if_it_can_honour_all_of_it(framework, tmp_path):
    def one(keys):
        return f"services: {{default: {{{keys}}}}}"

    plain = {"image": DEBIAN, "network": "open", "env": {"A": "profile"}}
    rows = {
        f"\ufeff{GENERIC}".replace("\n", " \r\n"): {**plain, "network": "none"},
        one(f"{IDLE}, x-local: true"): {**plain, "pull": "never"},
        one(f'image: "{DEBIAN}", entrypoint: [sleep, infinity], user: 7'): {**plain, "user": "7"},
        one(f"{IDLE}, environment: [A=a, B=b=c]"): {**plain, "env": {"A": "profile", "B": "b=c"}},
        one(f"{IDLE}, cpus: 0.5, mem_limit: 512M"): (
            {**plain, "cpus": 0.5, "memory_gb": 0.5} if HAS_LIMITS else "resource_limits"
        ),
        one(f"{IDLE}, mem_limit: lots"): "sets 'mem_limit'",
        one(f"{IDLE}, environment: [HOME]"): "sets 'environment'",
        one(f"{IDLE}, working_dir: $HOME"): "sets 'working_dir'",
        one(f"{IDLE}, network_mode: host"): "sets 'network_mode'",
        one(f"{IDLE}, volumes: ['.:/a']"): "sets 'volumes'",
        one(f"{IDLE}, build: ."): "sets 'build'",
        one("image: a, command: [serve, {}]"): "sets 'command'",
        one("image: a, command: tail -f /dev/null; serve"): "sets 'command'",
        one("image: a"): "runs the image's own",
        one(""): "names no image",
        f"{GENERIC}  other: {{{IDLE}}}": "has 2 services. Run this task on Docker",
        f"{GENERIC}include: [other.yaml]": "has 'include'",
        "services: {default: text}": "is not a Compose file",
    }
    write(tmp_path, "profile.toml", 'type = "bubblewrap"\nenv = {A = "profile"}')
    program = (test_inspect.PROGRAMS / "single_service.py", json.dumps([*rows]))
    output = framework("inspect").run("python", *program, ANYRUNTIME_INSPECT_PROFILE="profile.toml")
    for (text, expected), found in zip(rows.items(), json.loads(output), strict=True):
        assert expected in found if isinstance(expected, str) else found == expected, text


def test_verifiers_features(verifiers, host_port):  # noqa: F811
    settings = {"image": DEBIAN, "allow": [f"http://localhost:{host_port}"]}
    assert test_verifiers.use_features(verifiers, "Bubblewrap", host_port, settings)


async def test_a_verifiers_rollout_has_its_limits_or_a_warning(verifiers):  # noqa: F811
    output, trace = await test_verifiers.roll_out(verifiers, "Bubblewrap")
    assert trace["info"]["is_limited"] == HAS_LIMITS
    for name in ("CPU", "memory"):
        assert output.count(NO_LIMIT.format(name)) == (not HAS_LIMITS), output


def run_harbor(harbor, *args):
    """Returns the output, and each trial's folder and result by its task."""
    process = harbor.start(*test_harbor.job("--ek", "backend=bubblewrap", *args))
    output, _ = process.communicate()
    assert leaks.stored_sandboxes(process.pid) == []
    results = {
        p.parent: json.loads(p.read_text()) for p in harbor.folder.glob("jobs/*/*/result.json")
    }
    return output, {result["task_name"]: (path, result) for path, result in results.items()}


def test_harbor_runs_a_task_on_a_ready_image_and_refuses_the_others(framework):
    harbor = framework("harbor")
    tasks = harbor.folder / "tasks"
    write_task(
        tasks / "ready",
        f"""{PREBUILT}cpus = 1\nmemory_mb = 512\nstorage_mb = 10240\nworkdir = "/task"
        network_mode = "allowlist"\nallowed_hosts = ["good.test", "2001:db8::/32"]
        [agent]\nuser = "nobody"
        """,
        solve="echo $(id -un) $(cat question) | tee /logs/artifacts/answer",
        check='[ "$(cat /logs/artifacts/answer) $PWD" = "nobody 42 /task" ]',
        question="42",
    )
    write_task(
        tasks / "plain", f"{PREBUILT}memory_mb = 256", "true", f"{READ_LIMIT} | grep -x {2**28}"
    )
    write_task(tasks / "built", "[environment]", "true", "true", Dockerfile=f"FROM {DEBIAN}")
    write_task(tasks / "shop", PREBUILT, "true", "true", **{"docker-compose.yaml": "services: {}"})

    output, trials = run_harbor(harbor, "--agent", "oracle")

    for task, reward in {"ready": 1, "plain": HAS_LIMITS}.items():
        _, result = trials[task]
        assert not result["exception_info"], result["exception_info"]["exception_traceback"]
        assert result["verifier_result"]["rewards"] == {"reward": reward}
    folder, _ = trials["ready"]
    assert (folder / "agent/oracle.txt").read_text() == "nobody 42\n"
    assert (folder / "artifacts/logs/artifacts/answer").read_text() == "nobody 42\n"
    for task, advice in {"built": "as docker_image in task.toml", "shop": "backend=docker"}.items():
        assert advice in trials[task][1]["exception_info"]["exception_message"]
    assert output.count(NO_LIMIT.format("memory")) == (not HAS_LIMITS), output


@pytest.mark.skipif(HAS_LIMITS, reason="this user has a cgroup")
def test_harbor_refuses_a_demanded_limit_that_cannot_be_enforced(framework):
    harbor = framework("harbor")
    write_task(harbor.folder / "tasks/any", f"{PREBUILT}memory_mb = 256", "true", "true")
    _, trials = run_harbor(harbor, "--agent", "oracle", "--memory", "limit")
    assert "resource_limits" in trials["any"][1]["exception_info"]["exception_message"]
