"""Cleaning up when an event loop ends under sandboxes that are still running.

`asyncio.run` cancels the tasks that are left, and waits for them. One task stands by for all of a
loop's sandboxes, since a task for each would lengthen every garbage collection.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from contextvars import Context, copy_context
from weakref import WeakSet

from .tasks import gather_all


class AtLoopEnd:
    """Awaits `clean_up()` if the running event loop ends before `cancel` is called.

    It counts from the loop's next turn, and never in a forked child.
    """

    def __init__(self, clean_up: Callable[[], Awaitable[object]]) -> None:
        loop = asyncio.get_running_loop()
        standby = _standbys.get(loop)
        if not standby or standby.is_over:
            standby = _standbys[loop] = _Standby(loop)
        self._standby, self._pid, self._context = standby, os.getpid(), copy_context()
        self._clean_up = clean_up
        standby.entries[self] = True

    def cancel(self) -> None:
        """Withdraw the clean-up, unless it has begun. Safe to repeat."""
        self._standby.withdraw(self)

    async def _on_loop_end(self) -> None:
        await self._clean_up()


def after_last_task(clean_up: Callable[[], Awaitable[object]]) -> None:
    """Await `clean_up()` once an ending loop has waited for the tasks that it has cancelled.

    That is when the loop closes its async generators.
    """

    async def wait() -> AsyncGenerator[None]:
        try:
            yield
        finally:
            _waiting.discard(generator)
            if os.getpid() == pid:
                await clean_up()

    generator, pid = wait(), os.getpid()
    _waiting.add(generator)  # The loop holds it only weakly.
    with suppress(StopIteration):
        generator.asend(None).send(None)


def is_ending(loop: asyncio.AbstractEventLoop) -> bool:
    """Whether the loop is known to be shutting down, so that it would not wait for a new task."""
    if (standby := _standbys.get(loop)) and standby.is_cancelled:
        return True
    return loop in _cancelled or getattr(loop, "_asyncgens_shutdown_called", False)


class _Standby:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        _cancelled.discard(loop)  # A program may cancel all of its tasks, and then go on.
        self.entries: dict[AtLoopEnd, bool] = {}
        self.loop, self._dismissed = loop, loop.create_future()
        # It may outlast the first sandbox by far, so it must not keep that one's context.
        self._task = loop.create_task(self._stand_by(), context=Context())
        self._task.add_done_callback(self._forget, context=Context())

    @property
    def is_cancelled(self) -> bool:
        return bool(self._task.cancelling())

    @property
    def is_over(self) -> bool:
        return self._dismissed.done() or self.is_cancelled

    def withdraw(self, entry: AtLoopEnd) -> None:
        if self.entries.pop(entry, False) and not self.entries:
            with suppress(RuntimeError):  # The loop is closed.
                self.loop.call_soon_threadsafe(self._dismiss)

    def _dismiss(self) -> None:
        if not self.entries and not self._dismissed.done():
            self._dismissed.set_result(None)

    async def _stand_by(self) -> None:
        try:
            await self._dismissed
        except asyncio.CancelledError:
            if _standbys.get(self.loop) is self:  # Otherwise the program has gone on since.
                _cancelled.add(self.loop)
            await gather_all(
                asyncio.create_task(each._on_loop_end(), context=each._context)
                for each in list(self.entries)
                if each._pid == os.getpid()
            )
            raise

    def _forget(self, _: object) -> None:
        self.entries.clear()
        if _standbys.get(self.loop) is self:
            del _standbys[self.loop]


_waiting: set[AsyncGenerator[None]] = set()
_standbys: dict[asyncio.AbstractEventLoop, _Standby] = {}
_cancelled: WeakSet[asyncio.AbstractEventLoop] = WeakSet()
