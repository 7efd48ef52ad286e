"""Handing the user's terminal to a process in a sandbox."""

from __future__ import annotations

import os
import signal
import termios
import tty
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from .. import sync
from .._core.errors import SandboxError

_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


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
