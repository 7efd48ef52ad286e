"""What containers use, as the engine counts it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .._core.tasks import gather_or_cancel
from .._core.usage import Usage
from .client import Engine


async def usage_of_containers(engine: Engine, ids: Iterable[str]) -> Usage:
    """Add up those that run. The engine counts each thread as a process, and our own too."""
    requests = (engine.get(f"/containers/{id}/stats", stream=0, **{"one-shot": 1}) for id in ids)
    running = [
        stats
        for stats in await gather_or_cancel(requests)
        if _figure(stats, "memory_stats", "usage")
    ]
    if not running:
        return Usage()
    return Usage(
        cpu_seconds=sum(_figure(s, "cpu_stats", "cpu_usage", "total_usage") for s in running) / 1e9,
        memory_bytes=sum(map(_memory, running)),
        processes=sum(_figure(s, "pids_stats", "current") for s in running) or None,
    )


def _memory(stats: object) -> int:
    """Leave out the idle files in the kernel's cache. Cgroups v1 and v2 name them differently."""
    names = ("total_inactive_file", "inactive_file")
    idle = max(_figure(stats, "memory_stats", "stats", name) for name in names)
    return max(0, _figure(stats, "memory_stats", "usage") - idle)


def _figure(stats: Any, *path: str) -> int:
    for key in path:
        stats = (stats or {}).get(key)
    return int(stats or 0)
