"""What containers use, as the engine counts it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .._core.tasks import gather_or_cancel
from .._core.usage import Usage
from .client import Engine, EngineError


async def usage_of_containers(engine: Engine, ids: Iterable[str]) -> Usage:
    """Add up those of one sandbox that run. Each thread is a process, and one is the guest."""
    requests = (_stats(engine, id) for id in ids)
    running = [
        stats
        for stats in await gather_or_cancel(requests)
        if _figure(stats, "memory_stats", "usage")
    ]
    if not running:
        return Usage()
    tasks = sum(_figure(stats, "pids_stats", "current") for stats in running)
    return Usage(
        cpu_seconds=sum(_figure(s, "cpu_stats", "cpu_usage", "total_usage") for s in running) / 1e9,
        memory_bytes=sum(map(_memory, running)),
        peak_memory_bytes=_peak(running[0]) if len(running) == 1 else None,
        processes=max(0, tasks - 1) if tasks else None,
    )


async def _stats(engine: Engine, container: str) -> object:
    try:
        return await engine.get(f"/containers/{container}/stats", stream=0, **{"one-shot": 1})
    except EngineError:  # Podman says this where it has no cgroup to read.
        return None


def _peak(stats: object) -> int | None:
    """Only cgroup v1 has it, and some versions of Podman give the limit in its place."""
    peak = _figure(stats, "memory_stats", "max_usage")
    return peak if peak not in (0, _figure(stats, "memory_stats", "limit")) else None


def _memory(stats: object) -> int:
    """Leave out the idle files in the kernel's cache. Cgroups v1 and v2 name them differently."""
    names = ("total_inactive_file", "inactive_file")
    idle = max(_figure(stats, "memory_stats", "stats", name) for name in names)
    return max(0, _figure(stats, "memory_stats", "usage") - idle)


def _figure(stats: Any, *path: str) -> int:
    for key in path:
        stats = (stats or {}).get(key)
    return int(stats or 0)
