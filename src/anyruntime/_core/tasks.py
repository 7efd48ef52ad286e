"""Work that must complete even when its caller is cancelled."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class LastingExecutor(ThreadPoolExecutor):
    """Python shuts its pools once the main thread returns. This one then works in the caller."""

    def submit(self, work: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        try:
            return super().submit(work, *args, **kwargs)
        except RuntimeError:
            done: Future[T] = Future()
            done.set_result(work(*args, **kwargs))
            return done


async def uninterrupted(work: Awaitable[T]) -> T:
    """Wait for `work` however often we are cancelled, then pass the cancellation on."""
    future = asyncio.ensure_future(work)
    cancellation = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation:
        mark_retrieved(future)
        raise cancellation
    return future.result()


def mark_retrieved(future: asyncio.Future[Any]) -> None:
    """Keep asyncio from logging an error that is reported some other way."""
    if not future.cancelled():
        future.exception()
