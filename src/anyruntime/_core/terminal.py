"""A terminal with a screen."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .arguments import StrPath


class Terminal:
    """Make one with `Runtime.terminal`."""


async def open_terminal(
    rt: Any, argv: Sequence[StrPath] | None, rows: int, columns: int
) -> Terminal:
    raise NotImplementedError
