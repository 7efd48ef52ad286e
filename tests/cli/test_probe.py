import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

import anyruntime as ar

from ..support.specs import DEBIAN

BACKEND = """
import anyruntime as ar
class Config(ar.SubprocessConfig):
    type: str = {name!r}
class Backend(ar.SubprocessRuntime):
    config_class = Config
    {body}
"""


def by_type(done):
    document = json.loads(done.stdout)
    assert document["version"] == 1
    return {runtime["type"]: runtime for runtime in document["runtimes"]}


@pytest.mark.docker
def test_every_backend_is_probed_and_the_image_goes_where_it_can(runtime):
    reports = by_type(runtime("probe", "--json", "--image", DEBIAN))
    assert "billed" in reports.pop("prime")["reason"]
    assert "billed" in reports.pop("kubernetes")["reason"]
    assert "podman.socket" in reports.pop("podman")["reason"]
    assert list(reports) == ["subprocess", "docker", "bubblewrap"]
    for name, report in reports.items():
        declared = ar.backend_class(name).capabilities
        expected = {
            flag: "verified" if flag in declared else "unsupported" for flag in ar.Capability
        }
        assert (report["available"], report["reason"]) == (True, None)
        assert report["capabilities"] == expected
        assert report["start_seconds"] > report["command_seconds"] > 0
        check = next(c for c in report["checks"] if c["name"] == "timeout_kills_children")
        assert (check["status"], check["detail"], type(check["seconds"])) == ("passed", None, float)


@pytest.mark.docker
def test_an_image_with_no_programs_at_all_is_probed(runtime, derive):
    image = derive(base=None)
    options = ("--image", image, "--set", f"guest_image={DEBIAN}", "--require", "task_images")
    assert b"the image has no sh" in runtime("probe", "docker", *options).stdout


@pytest.mark.lengthy
def test_what_is_absent_or_billed_is_explained_and_is_no_failure(runtime, no_engine, plugin):
    plugin("costly", BACKEND.format(name="costly", body="billed = True"))
    plugin("broken", "import missing_sdk")
    text = runtime("probe").stdout.decode()
    assert "docker is unavailable" in text
    assert "Start Docker" in text
    assert "Run `runtime probe costly`" in text
    assert "No module named 'missing_sdk'" in text
    assert ["task_images", "unsupported", "unavailable"] in [
        s.split()[:3] for s in text.split("\n")
    ]
    assert "\x1b" not in text


def test_a_named_runtime_that_is_unavailable_fails(runtime, no_engine):
    report = by_type(runtime("probe", "docker", "--json", code=1))["docker"]
    assert (report["available"], report["capabilities"]["task_images"]) == (False, "unavailable")


@pytest.mark.lengthy
def test_a_false_flag_fails(runtime, plugin):
    body = "capabilities = frozenset({ar.Capability.TASK_IMAGES})"
    plugin("liar", BACKEND.format(name="liar", body=body))
    report = by_type(runtime("probe", "liar", "--json", code=1))["liar"]
    assert report["capabilities"]["task_images"] == "failed"


@pytest.mark.lengthy
def test_a_terminal_shows_progress_and_a_missing_requirement_fails():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "anyruntime", "probe", "subprocess", "--require", "compose"]
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=env) as process:
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
            while data := terminal.read(4096):
                shown += data
    assert process.returncode == 1
    assert f" of {len(ar.testing.CHECKS)} checks".encode() in shown
    assert b"compose is required, but is unsupported" in shown


@pytest.mark.lengthy
def test_matrix_starts_nothing(runtime, no_engine):
    assert by_type(runtime("matrix", "--json"))["docker"]["capabilities"]["task_images"] is True
    rows = [line.split() for line in runtime("matrix").stdout.decode().splitlines()]
    assert rows[0] == ["subprocess", "docker", "prime", "podman", "kubernetes", "bubblewrap"]
    assert rows[1] == ["task_images", "no", "yes", "yes", "yes", "yes", "yes"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("probe dokcer", "Did you mean 'docker'"),
        ("probe missing.toml", "cannot be read"),
        ("probe --require compse", "Did you mean 'compose'"),
        ("probe --set cpu=1", "Did you mean 'cpus'"),
        ("probe docker --set cpus=-1", "greater than 0"),
        ("probe docker --set cpus", "KEY=VALUE"),
        ("probe docker --set mounts=[", "not valid TOML"),
        ("probe subprocess --image x", "task_images"),
        ("probe --no-such-flag", "No such option"),
        ("run subprocess", "Missing argument"),
        ("gc dokcer", "Did you mean"),
    ],
)
@pytest.mark.lengthy
def test_a_mistake_is_a_message_and_exit_code_2(runtime, no_engine, args, message):
    done = runtime(*args.split(), code=2)
    assert (message in done.stderr.decode(), done.stdout) == (True, b"")
