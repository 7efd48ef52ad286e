"""Removals that go on after `stop()` has returned, and that a loop or a process waits for."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Generic, TypeVar

from .._core.loop_end import is_ending

R = TypeVar("R")

# An event loop with this many removals in the background waits for each further one.
_MOST_RUNNING = 8
_WAIT_AT_EXIT = 10.0


class BackgroundRemovals(Generic[R]):
    """The tasks of all of this process's event loops, each with the resource that it removes."""

    def __init__(self) -> None:
        self.running: dict[asyncio.Task[None], R] = {}
        # Their loops were closed under these. They are kept, as they cannot be unwound without one.
        self.stranded: dict[asyncio.Task[None], R] = {}
        self._inherited: list[asyncio.Task[None]] = []
        os.register_at_fork(after_in_child=self._leave_to_parent)

    async def begin(self, resource: R, remove: Callable[[], Awaitable[None]]) -> None:
        """Start `remove` as a task, or await it if the loop is busy or may not finish one."""

        async def remove_to_the_end() -> None:
            await anext(holder := _holding_loop_open())
            try:
                await remove()
            except asyncio.CancelledError:  # The loop is ending, and waits for this task.
                await remove()
                raise
            finally:
                if not holder.ag_running:  # type: ignore[attr-defined]
                    await holder.aclose()

        loop = asyncio.get_running_loop()
        ahead = sum(other.get_loop() is loop for other in list(self.running))
        if ahead >= _MOST_RUNNING or is_ending(loop) or self.stranded:
            await remove()
            return
        self.running[task := asyncio.create_task(remove_to_the_end())] = resource
        task.add_done_callback(lambda _: self.running.pop(task, None))
        await asyncio.sleep(0)  # A task that is cancelled before it has begun would do nothing.

    def take_from_closed_loops(self) -> list[R]:
        """Return the resources whose loops have been closed since the last call."""
        taken = []
        for task in list(self.running):
            if task.get_loop().is_closed() and (resource := self.running.pop(task, None)):
                if not task.done():
                    self.stranded[task] = resource
                taken.append(resource)
        return taken

    def wait(self, timeout: float = _WAIT_AT_EXIT) -> None:
        """Block until the removals have ended. This thread must run no event loop."""
        give_up_at = time.monotonic() + timeout
        for task in list(self.running):
            if (loop := task.get_loop()).is_closed():
                continue
            seconds = give_up_at - time.monotonic()
            waiting = asyncio.wait([task], timeout=seconds)
            if loop.is_running():
                with suppress(TimeoutError, CancelledError):
                    asyncio.run_coroutine_threadsafe(waiting, loop).result(seconds)
            else:
                loop.run_until_complete(waiting)

    def _leave_to_parent(self) -> None:
        """A forked child must neither finish its parent's removals nor unwind them."""
        self._inherited.extend(self.stranded)
        self.running.clear()
        self.stranded.clear()


async def _holding_loop_open() -> AsyncGenerator[None, None]:
    """A loop that ends ignores a task that its last ones start, but it closes every generator."""
    task = asyncio.current_task()
    assert task
    try:
        yield
    finally:
        if asyncio.current_task() is not task:
            await asyncio.wait([task])
