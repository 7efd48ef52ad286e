"""What the guests on this machine use, with their descendants, as /proc shows it from outside."""

from __future__ import annotations

import asyncio
import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from .._core.tasks import shared
from .._core.usage import Usage

__all__ = ["Usage", "usage_below"]

_GUESTS_NAME = b"(anyruntime"
# These are places among the fields of a `stat` file that follow the name.
_STATE, _PARENT, _TIMES, _RESIDENT_PAGES = 0, 1, slice(11, 15), 21


async def usage_below(argument: str) -> Usage:
    """Return the usage of the guest whose parent was started with this argument.

    Callers at the same moment share one pass over /proc.
    """
    found = await shared(_scan, lambda: asyncio.to_thread(_scan))
    return found.get(os.fsencode(argument), Usage())


def _scan() -> dict[bytes, Usage]:
    stats: dict[int, list[bytes]] = {}
    children: defaultdict[int, list[int]] = defaultdict(list)
    guests = []
    for pid in (int(path.name) for path in Path("/proc").glob("[0-9]*")):
        name, _, rest = _read(pid, "stat").rpartition(b")")
        if fields := rest.split():
            stats[pid] = fields
            children[int(fields[_PARENT])].append(pid)
            if name.endswith(_GUESTS_NAME):
                guests.append(pid)
    found: dict[bytes, Usage] = {}
    for guest in guests:
        tree = [guest]
        for pid in tree:
            tree += (child for child in children[pid] if child != guest)
        usage = _total([stats[pid] for pid in tree])
        found |= dict.fromkeys(_read(int(stats[guest][_PARENT]), "cmdline").split(b"\0"), usage)
    return found


def _total(rows: list[list[bytes]]) -> Usage:
    """The first is the guest. A process that has ended counts in its parent's time."""
    ticks = sum(int(ticks) for fields in rows for ticks in fields[_TIMES])
    pages = sum(int(fields[_RESIDENT_PAGES]) for fields in rows)
    return Usage(
        cpu_seconds=ticks / os.sysconf("SC_CLK_TCK"),
        memory_bytes=pages * os.sysconf("SC_PAGE_SIZE"),
        processes=sum(fields[_STATE] not in b"ZX" for fields in rows[1:]),
    )


def _read(pid: int, name: str) -> bytes:
    with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
        return Path(f"/proc/{pid}/{name}").read_bytes()
    return b""
