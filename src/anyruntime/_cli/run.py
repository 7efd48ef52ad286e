"""`runtime run`."""

from __future__ import annotations

import os
import select
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Annotated

import typer

from .. import sync
from .._core.errors import SandboxError
from . import options
from .output import progress, say

# As for `docker run`: the sandbox failed, not the command.
SANDBOX_FAILED = 125


def run(
    spec: Annotated[str, typer.Argument(metavar="SPEC", help=options.SPEC_HELP)],
    command: Annotated[list[str], typer.Argument(metavar="-- CMD...", help="The command.")],
    image: options.ImageOption = None,
    settings: options.SetOption = None,
) -> None:
    """Run one command in a new sandbox, with live stdio, and exit with its exit code."""
    rt = sync.create(options.configure(spec, options.parse_overrides(image, settings)))
    try:
        with ExitStack() as stack:
            with progress(f"Starting {spec}"):
                stack.enter_context(rt)
            exit_code = _relay(stack.enter_context(rt.spawn(command)))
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
