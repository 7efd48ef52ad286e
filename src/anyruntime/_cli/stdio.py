"""Running a command in a sandbox on this process's own stdio or terminal."""

from __future__ import annotations

import os
import select
import signal
import termios
import threading
import tty
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Annotated, Any

import typer

from .. import sync
from .._core.errors import ConfigError, SandboxError
from .output import say

# As for `docker run`: the sandbox failed, not the command.
SANDBOX_FAILED = 125
BEST_SHELL = ["sh", "-c", "command -v bash >/dev/null 2>&1 && exec bash; exec sh"]
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP)

CommandArgument = Annotated[list[str], typer.Argument(metavar="-- CMD...", help="The command.")]
ShellArgument = Annotated[
    list[str] | None, typer.Argument(metavar="[-- CMD...]", help="In place of bash or sh.")
]


def require_terminal(command: str, instead: str) -> None:
    if not (os.isatty(0) and os.isatty(1)):
        raise ConfigError(
            f"`runtime {command}` needs a terminal. In a pipe, use `runtime {instead}`."
        )


def terminal_env(rt: sync.Runtime) -> dict[str, str]:
    return {"TERM": os.environ.get("TERM") or "xterm", **rt.config.env}


@contextmanager
def failures_as_exit_code() -> Iterator[None]:
    """Keep a failure of the sandbox apart from the exit codes that commands usually have."""
    try:
        yield
    except (SandboxError, OSError) as error:
        say(f"error: {error}", "red", to_stderr=True)
        raise typer.Exit(SANDBOX_FAILED) from None


def relay(process: sync.Process, pty: bool) -> int:
    """Pass stdio on until the process exits, and return its exit code."""
    with ExitStack() as stack:
        if pty:
            stack.enter_context(exit_on_signals())
            stack.enter_context(_handed_over(process))
        return _relay(process)


def _relay(process: sync.Process) -> int:
    failures: list[OSError] = []

    def copy_out(chunks: Iterator[bytes], fd: int) -> None:
        with suppress(SandboxError):  # wait() reports it.
            try:
                for chunk in chunks:
                    _write(fd, chunk)
            except OSError as error:
                failures.append(error)
                process.kill()

    writers = [
        threading.Thread(target=copy_out, args=pair, daemon=True)
        for pair in ((process.stdout, 1), (process.stderr, 2))
    ]
    for thread in (*writers, threading.Thread(target=_copy_in, args=(process,), daemon=True)):
        thread.start()
    for thread in writers:
        thread.join()
    exit_code = process.wait()
    if failures and not isinstance(failures[0], BrokenPipeError):
        raise failures[0]
    return 128 + signal.SIGPIPE if failures else exit_code


def _write(fd: int, data: bytes) -> None:
    while data:
        select.select([], [fd], [])  # Another program may have made it non-blocking.
        data = data[os.write(fd, data) :]


def _copy_in(process: sync.Process) -> None:
    with suppress(SandboxError):
        with suppress(OSError):
            while select.select([0], [], []) and (data := os.read(0, 128 * 1024)):
                process.write(data)
        process.close_stdin()


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into SystemExit, so that the clean-up of outer blocks runs."""

    def leave(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    with ExitStack() as stack:
        for number in _ENDING_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                stack.callback(signal.signal, number, signal.signal(number, leave))
        yield


@contextmanager
def _handed_over(process: sync.Process) -> Iterator[None]:
    """Keys pass raw, and the size is followed. The terminal's modes come back however this ends."""

    def follow_size(*_: object) -> None:
        with suppress(SandboxError, OSError):  # A terminal may have no size, or have gone.
            columns, rows = os.get_terminal_size(1)
            process.resize(rows, columns)

    def restore(modes: list[Any]) -> None:
        with suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, modes)

    with ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGWINCH, signal.signal(signal.SIGWINCH, follow_size))
        follow_size()
        stack.callback(restore, termios.tcgetattr(0))
        tty.setraw(0, termios.TCSANOW)  # What was typed during the start is kept.
        yield
