"""Tables and progress on a terminal, plain text in a pipe. Nothing given here is markup."""

from __future__ import annotations

import json
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from .._core.errors import printable

JSON_VERSION = 1

_STYLES = {
    "verified": "green",
    "yes": "green",
    "alive": "green",
    "failed": "bold red",
    "dead": "red",
    "unavailable": "yellow",
    "unsupported": "dim",
    "no": "dim",
}


def say(text: str, style: str = "", to_stderr: bool = False) -> None:
    Console(stderr=to_stderr, soft_wrap=True).print(Text(printable(text, 20_000), style=style))


def print_json(**fields: object) -> None:
    sys.stdout.write(json.dumps({"version": JSON_VERSION, **fields}, indent=2) + "\n")


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    if sys.stdout.isatty():
        Console().print(make_table(header, rows))
        return
    lines = [*map(_escaped, (header, *rows))]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        sys.stdout.write("  ".join(map(str.ljust, line, widths)).rstrip() + "\n")


def make_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for title in _escaped(header):
        table.add_column(Text(title), overflow="fold")
    for line in map(_escaped, rows):
        table.add_row(*(Text(cell, style=_STYLES.get(cell, "")) for cell in line))
    return table


def _escaped(row: Sequence[str]) -> list[str]:
    return [printable(cell).replace("\n", "\\n") for cell in row]


@contextmanager
def progress(first: str) -> Iterator[Callable[[str], None]]:
    """A status line on a terminal's stderr, which also follows pulls and builds."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    logger = logging.getLogger("anyruntime.progress")
    with Console(stderr=True).status(Text(printable(first))) as status:

        def show(text: str) -> None:
            status.update(Text(printable(text), no_wrap=True, overflow="ellipsis"))

        class Follower(logging.Handler):
            def emit(self, record: logging.LogRecord) -> None:
                show(record.getMessage())

        logger.setLevel(logging.INFO)
        logger.addHandler(handler := Follower())
        try:
            yield show
        finally:
            logger.removeHandler(handler)


def brief_age(seconds: int) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size}{unit}"
    return f"{seconds}s"


def megabytes(size: int) -> str:
    return f"{size / 1e6:.1f} MB"
