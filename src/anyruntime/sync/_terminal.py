"""The blocking form of `Terminal`."""

from __future__ import annotations

from .._core import terminal
from ._wrapper import ContextWrapper


class Terminal(ContextWrapper[terminal.Terminal]):
    """The blocking form of `anyruntime.Terminal`. Leaving its `with` block closes it."""
