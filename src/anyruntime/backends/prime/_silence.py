"""A deadline that does not blame the other side for a stall of our own event loop."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

_TICKS = 8


@asynccontextmanager
async def silent_at_most(seconds: float) -> AsyncIterator[Callable[[], None]]:
    """Raises TimeoutError. Call what it yields on each sign of life."""
    loop, ticks = asyncio.get_running_loop(), 0

    timer: asyncio.TimerHandle

    def heard() -> None:
        nonlocal ticks
        ticks = 0

    def tick() -> None:
        nonlocal ticks, timer
        ticks += 1
        if ticks < _TICKS:
            timer = loop.call_later(seconds / _TICKS, tick)
        else:
            deadline.reschedule(0)

    async with asyncio.timeout(None) as deadline:
        timer = loop.call_later(min(seconds / _TICKS, 1e9), tick)
        try:
            yield heard
        finally:
            timer.cancel()
