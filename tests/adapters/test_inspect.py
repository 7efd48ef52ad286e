"""Inspect's own checks, and real evals through its command line."""

import json
import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest

from anyruntime._core.owner import Owner

from ..support import leaks
from ..support.capped import capped_source
from ..support.specs import BUSYBOX, DEBIAN
from ..support.waiting import until

PROGRAMS = Path(__file__).with_name("inspect_programs")
EVAL = ("eval", "--model", "mockllm/model", "--display", "plain", "--log-format", "json")
PROFILE = f'type = "docker"\npull = "never"\nguest_image = "{DEBIAN}"\nimage = "{DEBIAN}"\n'
# Three checks take a default user who is not root.
AS_A_USER = 'user = "nobody"\nworkdir = "/work"\n'

ENTRYPOINT = r'ENTRYPOINT ["sh", "-c", "echo \"$*\" > /entered; exec \"$@\"", "-"]'
COMPOSE = f"""
x-common: &common {{image: "{DEBIAN}", command: sleep 600, network_mode: none}}
services:
  main:
    <<: *common
    environment: {{WHO: "main$HOST_SECRET"}}
  agent:
    <<: *common
    x-default: true
    working_dir: /srv
    environment: {{WHO: $SAMPLE_METADATA_FIRST_NAME}}
"""
IN_THE_SERVICES = {
    "default": "Ada\n/srv\nfor the agent",
    "by name": "Ada\n",
    "main": "main\n/\nfor main",
}


@pytest.fixture
def inspect(framework, tmp_path):
    shutil.copy(PROGRAMS / "tasks.py", tmp_path)
    write(tmp_path, "profile.toml", PROFILE)
    made = framework("inspect")
    made.env["ANYRUNTIME_INSPECT_PROFILE"] = "profile.toml"
    return made


def write(folder, name, text):
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def evaluate(inspect, names, *flags, sandbox="anyruntime", **env):
    """Returns Inspect's output, and the one sample of each task."""
    tasks = [f"tasks.py@{name}" for name in names]
    output = inspect.run("inspect", *EVAL, *tasks, "--sandbox", sandbox, *flags, **env)
    logs = [json.loads(path.read_text()) for path in inspect.folder.glob("logs/*_*.json")]
    assert [log["status"] for log in logs] == ["success"] * len(names), output
    return output, {log["eval"]["task"]: log["samples"][0] for log in logs}


def assert_all_checks_pass(inspect, **env):
    output = inspect.run("python", PROGRAMS / "self_checks.py", "checks.toml", **env)
    outcomes = json.loads(output.splitlines()[-1])
    assert len(outcomes) == 50
    assert not (failed := [text for text in outcomes.values() if text != "passed"]), "".join(failed)


@pytest.mark.docker
def test_all_of_inspects_checks_pass_on_docker(inspect, tmp_path):
    write(tmp_path, "checks.toml", PROFILE + AS_A_USER)
    assert_all_checks_pass(inspect)


@pytest.mark.slow
def test_all_of_inspects_checks_pass_on_the_prime_standin(inspect, tmp_path, prime):
    write(tmp_path, "checks.toml", f'type = "prime"\nimage = "{DEBIAN}"\n{AS_A_USER}')
    assert_all_checks_pass(inspect, **prime.env(tmp_path / "home"))
    assert len(prime.sandboxes(active=False)) == 1


@pytest.fixture
def dockerfile(tmp_path, derive, mark):
    base = derive(f"LABEL {mark}", "ENV BUILT=yes", ENTRYPOINT)  # Build steps take seconds each.
    write(tmp_path, "image/Dockerfile", f"FROM {base}\n")


@pytest.mark.docker
@pytest.mark.compose
def test_tasks_written_for_docker_run_unchanged(inspect, tmp_path, dockerfile):
    write(tmp_path, "project/compose.yaml", COMPOSE)
    names = ["tools", "services", "compose_object", "no_config"]
    _, samples = evaluate(inspect, names, "--max-tasks", "4", HOST_SECRET="hidden")

    messages = [message for message in samples["tools"]["messages"] if message["role"] == "tool"]
    place, started, null_byte, _, session = messages
    assert place["content"] == "/\na note\nyes\nlo\n"
    assert started["content"] == "tail -f /dev/null\nready\n"
    assert null_byte["error"]["type"] == "parsing"
    assert "42 in /etc" in session["content"]

    assert samples["services"]["metadata"]["seen"] == IN_THE_SERVICES
    assert samples["compose_object"]["metadata"]["seen"] == "default\n"
    assert samples["no_config"]["metadata"]["seen"] == {
        "network": "lo\n",
        "missing program": 127,
        "a script's own 126": 126,
        "tail": "99\n1000\n",
        "after a cancellation": "0\n",
        "dead": ["SandboxUnavailableError"] * 2,
    }


def test_a_project_may_read_its_top_level_package_and_nothing_wider(inspect, tmp_path):
    # Each row has the folders with an __init__.py, that of the Compose file, and the right answer.
    rows = [
        ("a a/b", "a/b/data/task", "a"),
        ("lib/gaps lib/gaps/data/task", "lib/gaps/data/task", "lib/gaps"),
        ("stray stray/src/c", "stray/src/c/task", "stray/src/c"),
        ("", "plain/task", None),
        ("projects", "projects/downloads/suite/task", None),
        ("env env/site-packages env/site-packages/d", "env/site-packages/d", "env/site-packages/d"),
        ("env/site-packages", "env/site-packages/loose", None),
        ("home", "home/task", None),
        ("home home/e", "home/e/task", "home/e"),
        ("everyones", "everyones/task", None),
        (".", "above/task", None),  # It holds the home folder.
    ]
    for packages, project, _ in rows:
        for package in packages.split():
            write(tmp_path, f"{package}/__init__.py", "raise SystemExit('It was imported.')")
        write(tmp_path, f"{project}/compose.yaml", COMPOSE.replace("\n", " \t\r\n"))
    (tmp_path / "everyones").chmod(0o1777)
    output = inspect.run(
        "python",
        PROGRAMS / "packages.py",
        *(f"{project}/compose.yaml" for _, project, _ in rows),
        PYTHONPATH=os.pathsep.join([str(tmp_path / "lib"), *os.getenv("PYTHONPATH", "").split()]),
    )
    expected = [[str(tmp_path / folder) for folder in row[1:] if folder] for row in rows]
    assert json.loads(output) == expected


def test_a_linked_file_starts_from_its_real_folder_within_the_package(inspect, tmp_path):
    for name in ("suite/__init__.py", "suite/in/README", "suite/out/README"):
        write(tmp_path, name, "")
    for link, folder in [("suite/in", "suite/shared"), ("suite/out", "elsewhere")]:
        write(tmp_path, f"{folder}/compose.yaml", COMPOSE)
        (tmp_path / link / "compose.yaml").symlink_to(tmp_path / folder / "compose.yaml")
    (tmp_path / "alias").symlink_to("suite/in")
    files = [f"{folder}/compose.yaml" for folder in ("suite/in", "alias/../shared", "suite/out")]
    output = inspect.run("python", PROGRAMS / "packages.py", *files)
    expected = [str(tmp_path / "suite" / folder) for folder in ("shared", "shared", "out")]
    assert [own for own, *_ in json.loads(output)] == expected


SUITE = """
from inspect_ai import task
from tasks import in_a_package

@task
def packaged():
    return in_a_package("{0}/suite/tasks/one/compose.yaml")

@task
def generated():
    return in_a_package("{0}/cache/compose.yaml")
"""


@pytest.mark.docker
@pytest.mark.compose
def test_a_task_reads_its_package_and_the_folders_that_the_user_names(inspect, tmp_path):
    write(tmp_path, "suite/__init__.py", "")
    write(tmp_path, "suite/evals/__init__.py", "")
    write(tmp_path, "suite/evals/run.py", SUITE.format(tmp_path))
    shutil.copy(PROGRAMS / "tasks.py", tmp_path / "suite/evals")
    write(tmp_path, "suite/data/a", "of the package\n")
    write(tmp_path, "named/a", "of the user\n")
    service = f"image: '{DEBIAN}', command: sleep 600, network_mode: none, env_file: who.env"
    write(tmp_path, "suite/servers/who.env", "WHO=shared")
    write(tmp_path, "suite/servers/base.yaml", f"services: {{base: {{{service}}}}}")
    for project, base, data in [
        ("suite/tasks/one", "../../servers/base.yaml", "../../data"),
        ("cache", tmp_path / "suite/servers/base.yaml", "../named"),
    ]:
        service = f"extends: {{file: {base}, service: base}}, volumes: ['{data}:/data:ro']"
        write(tmp_path, f"{project}/compose.yaml", f"services: {{default: {{{service}}}}}")

    def logs_of(*tasks, **env):
        inspect.run("inspect", *EVAL, *tasks, "--sandbox", "anyruntime", **env)
        paths = list(tmp_path.glob("logs/*_*.json"))
        logs = [json.loads(path.read_text()) for path in paths]
        shutil.rmtree(tmp_path / "logs")
        return {log["eval"]["task"]: log for log in logs}

    tasks = ("suite/evals/run.py@packaged", "suite/evals/run.py@generated")
    logs = logs_of(*tasks)
    seen = logs["packaged"]["samples"][0]["metadata"]["seen"]
    assert seen == "shared\nof the package\nRead-only\n"
    refusal = logs["generated"]["error"]["message"]
    assert "named, outside the project" in refusal
    assert "set ANYRUNTIME_INSPECT_TRUST=1" in refusal
    assert "name that in ANYRUNTIME_INSPECT_READABLE" in refusal
    logs = logs_of(tasks[1], ANYRUNTIME_INSPECT_READABLE=f" named {os.pathsep}")
    assert logs["generated"]["samples"][0]["metadata"]["seen"] == "shared\nof the user\nRead-only\n"


def test_errors_are_translated_by_their_data_and_not_by_their_words(inspect):
    inspect.run("python", PROGRAMS / "errors.py")


def test_a_profile_selects_another_backend_and_nothing_outlives_the_eval(inspect, tmp_path):
    write(tmp_path, "local.toml", 'type = "subprocess"\nenv = {MARK = "from the profile"}')
    output, samples = evaluate(
        inspect, ["where", "bad_configs"], "--no-sandbox-cleanup", sandbox="anyruntime:local.toml"
    )
    mark, workdir = samples["where"]["metadata"]["seen"].splitlines()
    assert mark == "from the profile"
    assert workdir.startswith(os.environ["TMPDIR"])
    assert not os.path.exists(workdir)
    assert "outlive" in output
    refusals = samples["bad_configs"]["metadata"]["seen"]
    assert "cannot be read" in refusals["absent.yaml"]
    assert "cannot be read" in refusals["absent.toml"]
    assert "not a Compose file" in refusals["tasks.py"]


@pytest.mark.slow
@pytest.mark.docker
@pytest.mark.compose
def test_trust_opens_privileges_and_variables(inspect, tmp_path):
    more = "    cap_add: [SYS_PTRACE]\n  once: {<<: *common, command: 'true'}\n"
    write(tmp_path, "project/compose.yaml", COMPOSE + more)
    trusted = {"ANYRUNTIME_INSPECT_TRUST": "1", "HOST_SECRET": " told"}
    _, samples = evaluate(inspect, ["services"], **trusted)
    assert samples["services"]["metadata"]["seen"]["main"] == "main told\n/\nfor main"


@pytest.mark.docker
def test_a_dockerfile_may_use_buildkits_syntax(inspect, tmp_path, dockerfile, main_engine):
    with (tmp_path / "image/Dockerfile").open("a") as file:
        file.write("RUN <<END\necho from a heredoc > /built\nEND\n")
    # The profile's own Dockerfile gives way to the task's, and takes its target along.
    write(tmp_path, "profile.toml", 'type = "docker"\ndockerfile = "own"\nbuild_target = "absent"')
    _, samples = evaluate(inspect, ["built"])
    assert samples["built"]["metadata"]["seen"] == "from a heredoc\n"


@pytest.mark.slow
@pytest.mark.compose
def test_a_tasks_compose_file_or_dockerfile_runs_on_the_prime_standin(inspect, tmp_path, prime):
    write(tmp_path, "profile.toml", f'type = "prime"\nguest_image = "{DEBIAN}"')
    write(tmp_path, "project/compose.yaml", COMPOSE)
    write(tmp_path, "image/Dockerfile", f"FROM {DEBIAN}\nRUN echo in the VM > /built\n")
    names, env = ["services", "built"], prime.env(tmp_path / "home")
    _, samples = evaluate(inspect, names, "--max-tasks", "2", **env)
    assert samples["services"]["metadata"]["seen"] == IN_THE_SERVICES
    assert samples["built"]["metadata"]["seen"] == "in the VM\n"
    assert len(prime.sandboxes(active=False)) == 2


@pytest.mark.docker
@pytest.mark.parametrize(
    "how", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)], ids=str
)
async def test_an_interrupted_eval_leaves_no_container(inspect, tmp_path, engine, how):
    (running := tmp_path / "running").mkdir()
    args = (*EVAL, "tasks.py@endless", "--sandbox", "anyruntime")
    process = inspect.start("inspect", *args, RUNNING=str(running))
    await until(lambda: len(os.listdir(running)) == 2, 120)
    assert {*leaks.containers_of(engine, process.pid)} == {*os.listdir(running)}
    os.killpg(process.pid, how)
    process.communicate()
    if how == signal.SIGKILL:
        await until(lambda: not leaks.engine_resources(engine, process.pid))
    assert leaks.engine_resources(engine, process.pid) == []


@pytest.mark.docker
@pytest.mark.alone  # Another test's gc would take the orphans.
def test_cleanup_takes_only_inspects_orphans_or_the_one_named(inspect, engine):
    alive = Owner.current()
    dead = replace(alive, started="0")
    made = {}

    def container(owner, labels):
        name = f"anyruntime-test-{os.urandom(4).hex()}"
        labels = {**labels, "anyruntime.name": name, "anyruntime.owner": owner.label()}
        made[name] = engine.api.create_container(BUSYBOX, "true", name=name, labels=labels)["Id"]
        return name

    def left():
        return {name for name in made if engine.api.containers(all=True, filters={"name": name})}

    try:
        orphan, in_use = (container(owner, {"inspect-ai.task": "t"}) for owner in (dead, alive))
        not_inspects = container(dead, {})
        output = inspect.run("inspect", "sandbox", "cleanup", "anyruntime")
        assert f"Removed {orphan}" in output
        assert f"Kept {in_use}" in output
        assert left() == {in_use, not_inspects}
        output = inspect.run("python", PROGRAMS / "clean_up.py", not_inspects, in_use)
        assert "No sandbox of Inspect's" in output
        assert left() == {not_inspects}
    finally:
        for name in left():
            engine.api.remove_container(made[name])


def test_finding_the_default_service_is_cheap_whatever_the_file_holds(inspect, tmp_path):
    merges = (f"x-{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40))
    write(tmp_path, "merges.yaml", "x-0: &a0 {a: b}\n" + "".join(merges))
    scalars = f"[2024-13-45, {'9' * 5000}]"
    services = "{off: {x-default: 0}, 1: {x-default: 1}}"
    write(tmp_path, "scalars.yaml", f"x-a: {scalars}\nservices: {services}")
    with (tmp_path / "huge.yaml").open("wb") as file:
        file.truncate(2**33)
    (tmp_path / "endless.yaml").symlink_to("/dev/zero")
    program = """
        for name in ("huge.yaml", "endless.yaml", "merges.yaml", "scalars.yaml"):
            try:
                print(runtime_for("task", f"{sys.argv[1]}/{name}", {}, None).config.compose.main)
            except ar.ConfigError as error:
                print(error)
    """
    setup = "from anyruntime.adapters.inspect._config import runtime_for"
    source = capped_source(program, setup=setup, memory_mb=512)
    *_, huge, endless, refusal, main = inspect.run("python", "-c", source, tmp_path).splitlines()
    assert ("at most 1 MiB" in huge, "at most 1 MiB" in endless) == (True, True)
    assert ("50,000 keys and values" in refusal, main) == (True, "1")
