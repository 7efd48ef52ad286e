"""What the guests on this machine use, with their descendants, as /proc shows it from outside."""

from __future__ import annotations

import asyncio
import os
from collections import defaultdict
from pathlib import Path

from .._core.tasks import shared
from .._core.usage import Usage
from .._guest.process_tree import read_proc
from .._guest.usage import add_up

__all__ = ["Usage", "usage_below"]

_GUESTS_NAME = b"(anyruntime"
# This is its place among the fields of a `stat` file that follow the name.
_PARENT = 1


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
        name, _, rest = read_proc(pid, "stat").rpartition(b")")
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
        usage = Usage(**add_up([stats[pid] for pid in tree]))
        found |= dict.fromkeys(read_proc(int(stats[guest][_PARENT]), "cmdline").split(b"\0"), usage)
    return found
