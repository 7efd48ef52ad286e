import signal
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import pytest

from anyruntime._cli.options import configure, parse_overrides

from ..support.specs import DEBIAN

RUN = [sys.executable, "-m", "anyruntime", "run", "subprocess", "--"]


@pytest.mark.parametrize(
    "spec", [["subprocess"], pytest.param(["docker", "--image", DEBIAN], marks=pytest.mark.docker)]
)
def test_stdio_and_the_exit_code_pass_through(runtime, spec):
    data = bytes(range(256)) * 10_000
    script = 'cat; echo "$A $0" >&2; exit 7'
    args = ("--set", "env.A=[a=b", "--", "sh", "-c", script, "--json")
    done = runtime("run", *spec, *args, input=data, code=7)
    assert (done.stdout, done.stderr) == (data, b"[a=b --json\n")


@pytest.mark.lengthy
def test_a_sandbox_fault_is_125(runtime, no_engine):
    assert b"Start Docker" in runtime("run", "docker", "--", "true", code=125).stderr
    done = runtime("run", "subprocess", "--set", "lifetime=1", "--", "sleep", "60", code=125)
    assert b"reached its lifetime" in done.stderr


def test_output_is_live_and_an_interrupt_cleans_up():
    def allow_interrupts():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    pipes = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE}
    with subprocess.Popen(
        [*RUN, "cat"], **pipes, bufsize=0, preexec_fn=allow_interrupts
    ) as process:
        process.stdin.write(b"ping\n")
        assert process.stdout.readline() == b"ping\n"
        process.send_signal(signal.SIGINT)
        assert (process.wait(), process.stderr.read().strip()) == (130, b"")


def test_a_closed_pipe_ends_the_command():
    with subprocess.Popen([*RUN, "yes"], stdin=PIPE, stdout=PIPE, stderr=PIPE) as process:
        assert process.stdout.readline() == b"y\n"
        process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (141, b"")


def test_a_closed_stdout_is_no_hang():
    command = ["sh", "-c", '"$@" >&- <&-', "sh", *RUN, "sh", "-c", "echo hi; exit 3"]
    assert subprocess.run(command).returncode == 3


def test_set_changes_one_entry_and_keeps_the_rest():
    profile = str(Path(__file__).parents[2] / "runtimes" / "compose.toml")
    compose = configure(profile, parse_overrides(None, ["compose.main=web"])).compose
    assert (compose.main, compose.files[0].name) == ("web", "compose.yaml")
