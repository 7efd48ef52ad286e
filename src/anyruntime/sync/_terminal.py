"""The blocking form of `Terminal`."""

from __future__ import annotations

from typing import Final

from .._core import terminal
from ._wrapper import ContextWrapper, blocking, forwarded


class Terminal(ContextWrapper[terminal.Terminal]):
    """The blocking form of `anyruntime.Terminal`. Leaving its `with` block closes it."""

    returncode: Final[int | None] = forwarded("returncode")

    send = blocking(terminal.Terminal.send)
    press = blocking(terminal.Terminal.press)
    screen = blocking(terminal.Terminal.screen)
    wait_for = blocking(terminal.Terminal.wait_for)
    wait = blocking(terminal.Terminal.wait)
    resize = blocking(terminal.Terminal.resize)
    close = blocking(terminal.Terminal.close)
