"""`runtime run` and `runtime shell`."""

from __future__ import annotations

import os
import select
import signal
import termios
import threading
import tty
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Annotated, Any, NoReturn

import typer

from .. import sync
from .._core.capabilities import Capability
from .._core.errors import ConfigError, SandboxError
from . import options
from .output import progress, say

# As for `docker run`: the sandbox failed, not the command.
SANDBOX_FAILED = 125
_BEST_SHELL = ["sh", "-c", "command -v bash >/dev/null 2>&1 && exec bash; exec sh"]
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


def run(
    spec: options.SpecArgument,
    command: Annotated[list[str], typer.Argument(metavar="-- CMD...", help="The command.")],
    image: options.ImageOption = None,
    settings: options.SetOption = None,
) -> None:
    """Run one command in a new sandbox, with live stdio, and exit with its exit code."""
    rt = sync.create(options.configure(spec, options.parse_overrides(image, settings)))
    _exit_with(spec, rt, command)


def shell(
    spec: options.SpecArgument,
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- CMD...]", help="In place of bash or sh.")
    ] = None,
    image: options.ImageOption = None,
    settings: options.SetOption = None,
) -> None:
    """Open an interactive shell in a new sandbox, which ends with it."""
    config = options.configure(spec, options.parse_overrides(image, settings))
    if not (os.isatty(0) and os.isatty(1)):
        raise ConfigError("`runtime shell` needs a terminal. In a pipe, use `runtime run`.")
    rt = sync.create(config, require={Capability.PTY})
    _exit_with(spec, rt, command or _BEST_SHELL, pty=True)


def _exit_with(spec: str, rt: sync.Runtime, command: list[str], pty: bool = False) -> NoReturn:
    try:
        with ExitStack() as stack:
            with progress(f"Starting {spec}"):
                stack.enter_context(rt)
            env = {"TERM": os.environ.get("TERM") or "xterm", **rt.config.env} if pty else None
            process = stack.enter_context(rt.spawn(command, env=env, pty=pty))
            if pty:
                stack.enter_context(handed_over(process))
            exit_code = _relay(process)
    except (SandboxError, OSError) as error:
        say(f"error: {error}", "red", to_stderr=True)
        exit_code = SANDBOX_FAILED
    raise typer.Exit(exit_code)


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
def handed_over(process: sync.Process) -> Iterator[None]:
    """Keys pass raw, and the size is followed. The terminal's modes come back however this ends."""

    def follow_size(*_: object) -> None:
        with suppress(SandboxError, OSError):  # A terminal may have no size, or have gone.
            columns, rows = os.get_terminal_size(1)
            process.resize(rows, columns)

    def leave(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    def restore(modes: list[Any]) -> None:
        with suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, modes)

    handlers: dict[int, Any] = {
        signal.SIGWINCH: follow_size,
        **dict.fromkeys(_ENDING_SIGNALS, leave),
    }
    with ExitStack() as stack:
        for number, handler in handlers.items():
            stack.callback(signal.signal, number, signal.signal(number, handler))
        follow_size()
        stack.callback(restore, termios.tcgetattr(0))
        tty.setraw(0, termios.TCSANOW)  # What was typed during the start is kept.
        yield
