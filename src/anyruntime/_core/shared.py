"""Work that many sandboxes wait for, done once."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

from .tasks import cancel_all, mark_retrieved

T = TypeVar("T")


@dataclass
class _Flight:
    task: asyncio.Task[Any]
    waiters: int = 0


_flights: dict[Hashable, _Flight] = {}


async def shared(key: Hashable, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Join the work under `key` on this event loop, or begin it. The last to leave cancels it."""
    key = (asyncio.get_running_loop(), key)
    flight = _flights.get(key)
    if flight is None:
        flight = _flights[key] = _Flight(asyncio.create_task(work()))
        flight.task.add_done_callback(mark_retrieved)
    flight.waiters += 1
    try:
        await asyncio.wait([flight.task])
        result: T = flight.task.result()
        return result
    finally:
        flight.waiters -= 1
        if not flight.waiters:
            del _flights[key]
            await cancel_all([flight.task])
