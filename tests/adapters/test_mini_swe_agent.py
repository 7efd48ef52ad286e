"""mini-swe-agent's own runners and stock configs, with its deterministic model and our adapter."""

import json
from pathlib import Path

import pytest

from ..support import guestless, leaks
from ..support.specs import DEBIAN
from ..support.waiting import until

PROGRAMS = Path(__file__).with_name("mini_programs")
CLASS = ("--environment-class", "anyruntime.adapters.mini_swe_agent.Environment")
SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
BASH = "anyruntime-test:bash"


@pytest.fixture
def mini(framework):
    return framework("mini-swe-agent")


def scripted(mini, stock, *commands, **environment):
    """Returns the flags for a stock config, with a model that runs these commands."""
    outputs = [
        {"role": "assistant", "content": "", "extra": {"actions": [{"command": command}]}}
        for command in commands
    ]
    model = {"model_class": "deterministic", "model_name": "deterministic", "outputs": outputs}
    (mini.folder / "own.yaml").write_text(json.dumps({"model": model, "environment": environment}))
    return *CLASS, "-c", stock, "-c", "own.yaml"


def observations(trajectory):
    extras = (message.get("extra", {}) for message in trajectory["messages"])
    return [(extra["returncode"], extra["raw_output"]) for extra in extras if "raw_output" in extra]


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"backend": "subprocess", "interpreter": ["bash", "-c"]}, id="subprocess"),
        pytest.param(
            {"backend": "bubblewrap", "image": DEBIAN, "pull": "never", "network": "none"},
            id="bubblewrap",
            marks=pytest.mark.bubblewrap,
        ),
    ],
)
async def test_mini_runs_a_task_and_leaves_nothing(mini, scratch_root, settings):
    commands = ("echo $PAGER > note; echo a; echo b >&2; echo c; exit 3", f"{SUBMIT}; cat note")
    flags = scripted(mini, "mini.yaml", *commands, **settings)

    process = mini.start("mini", *flags, "-t", "Do it.", "-y", "--exit-immediately", "-o", "t.json")
    output, _ = process.communicate()

    assert process.returncode == 0, output
    trajectory = json.loads((mini.folder / "t.json").read_text())
    assert observations(trajectory) == [(3, "a\nb\nc\n")]
    assert trajectory["info"]["submission"] == "cat\n"
    assert trajectory["info"]["config"]["environment"]["backend"] == settings["backend"]
    await until(lambda: not leaks.scratch_folders(scratch_root))
    if settings["backend"] == "bubblewrap":
        await until(lambda: not leaks.stored_sandboxes(process.pid))


@pytest.mark.docker
async def test_the_swebench_runner_gives_each_instance_its_image(mini, engine):
    images = {"debian": DEBIAN, "bash": BASH, "absent": "anyruntime-test:absent", "lost": DEBIAN}
    rows = [
        {"instance_id": name, "image_name": image, "problem_statement": "Fix it."}
        for name, image in images.items()
    ]
    (mini.folder / "data").mkdir()
    (mini.folder / "data/test.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = scripted(
        mini,
        "swebench.yaml",
        "if [ $(cat name) = lost ]; then sleep 987; fi",
        f"{SUBMIT}; echo $(cat name) $PWD $BASH_ENV; [ ! -e /etc/debian_version ] || echo Debian",
        guest_image=DEBIAN,
        pull="never",
    )
    flags += ("-c", "run.env_startup_command=echo {{instance_id}} > name")
    flags += ("--subset", "data", "--split", "test", "--workers", "2", "--output", "out")

    process = mini.start("mini-extra", "swebench", *flags)

    def waiting():
        assert process.poll() is None, process.stdout.read()
        ours = {"id": leaks.containers_of(engine, process.pid) or "none", "status": "running"}
        found = engine.api.containers(filters={**ours, "label": "mini-swe-agent.instance=lost"})
        return found and "sleep 987" in str(engine.api.top(found[0]["Id"])) and found[0]["Id"]

    engine.api.kill(await until(waiting))
    output, _ = process.communicate()

    assert process.returncode == 0, output
    predictions = json.loads((mini.folder / "out/preds.json").read_text())
    assert {name: row["model_patch"] for name, row in predictions.items()} == {
        "debian": "debian /testbed /root/.bashrc\nDebian\n",
        "bash": "bash /testbed /root/.bashrc\n",
        "absent": "",
        "lost": "",
    }
    lost = json.loads((mini.folder / "out/lost/lost.traj.json").read_text())
    assert (lost["info"]["exit_status"], observations(lost)) == ("SandboxGone", [])
    assert "StartFailed" in next(mini.folder.glob("out/exit_statuses_*")).read_text()
    await until(lambda: not leaks.engine_resources(engine, process.pid))


@pytest.mark.docker
def test_the_programbench_config_applies_and_its_runner_gets_the_submission(mini):
    mini.run("python", PROGRAMS / "programbench.py", DEBIAN)


def test_results_errors_settings_and_dropped_environments(mini):
    mini.run("python", PROGRAMS / "contract.py", guestless.__file__)
