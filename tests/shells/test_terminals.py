"""`spawn(pty=True)`, and `runtime shell` in a terminal."""

import signal
import subprocess
import sys
import termios

import pytest

import anyruntime as ar

from ..support.specs import on_every_backend
from ..support.terminal import Terminal


async def shown(process):
    return b"".join([chunk async for chunk in process.stdout])


@on_every_backend()
async def test_a_terminal_has_a_size_an_owner_and_an_end(spec):
    user = None if spec.type == "subprocess" else "nobody"
    async with ar.create(spec) as rt:
        script = 'stty size; read a; stty size; [ -O "$(tty)" ] && id -un; echo $TERM $A; wc -c'
        # An echo of the keys could come in the middle of the output.
        argv, env = ["sh", "-c", f"stty -echo; {script}"], {"A": "b", "TERM": "vt100"}
        async with await rt.spawn(argv, pty=True, user=user, env=env, cwd="/") as process:
            assert await anext(process.stdout) in (b"24 80\r\n", b"24 80")
            await process.resize(50, 132)
            await process.write("\nno newline")
            await process.close_stdin()
            name = (await rt.run(["id", "-un"], user=user)).stdout_bytes.strip()
            assert (await shown(process)).split() == [b"50", b"132", name, b"vt100", b"b", b"10"]
            assert ([chunk async for chunk in process.stderr], await process.wait()) == ([], 0)
            await process.resize(1, 1)
        async with await rt.spawn(["seq", "100000"], pty=True) as process:
            assert (await shown(process)).split() == [b"%d" % n for n in range(1, 100001)]
        async with await rt.spawn(["no-such-program"], pty=True) as process:
            assert await shown(process) == b"no-such-program: not found\r\n"
            assert await process.wait() == 127


async def test_only_a_terminal_has_a_size():
    async with ar.create() as rt, await rt.spawn(["cat"]) as process:
        with pytest.raises(ar.Unsupported, match="pty=True"):
            await process.resize(24, 80)
        for size in [(0, 80), (24, 65536), ("24", 80), (True, 80)]:
            with pytest.raises(ar.ConfigError, match="rows and columns"):
                await process.resize(*size)


@pytest.fixture
def terminal():
    with Terminal("shell", "subprocess") as terminal:
        yield terminal


def test_the_shell_follows_the_size_takes_ctrl_c_and_passes_on_its_exit_code(terminal):
    # At a prompt, readline reads the size and writes it back, which could undo the change.
    terminal.type(b"stty size; until stty size | grep 31; do :; done\n", until=b"30 100")
    terminal.resize(31, 101)
    terminal.type(b"", until=b"31 101")
    # The program that shows the word is the one to be interrupted, as a shell may miss a signal.
    terminal.type(b"echo ran-$((6 * 7)) > word; tail -f word\n", until=b"ran-42")
    terminal.type(b"\x03", until=b"^C")
    terminal.type(b"exit $?\n", until=b"exit")
    assert terminal.cli.wait(60) == 130
    assert termios.tcgetattr(terminal.its) == terminal.modes


def test_the_terminal_is_restored_after_sigterm(terminal):
    terminal.type(b"echo ran-$((6 * 7))\n", until=b"ran-42")
    assert termios.tcgetattr(terminal.its) != terminal.modes
    terminal.cli.terminate()
    assert terminal.cli.wait(60) == 128 + signal.SIGTERM
    assert termios.tcgetattr(terminal.its) == terminal.modes


def test_without_a_terminal_it_points_to_run():
    command = [sys.executable, "-m", "anyruntime", "shell", "subprocess"]
    done = subprocess.run(command, input="", capture_output=True, text=True)
    assert (done.returncode, "runtime run" in done.stderr) == (2, True)
