"""Tasks that outlast a cancellation, that callers share, or that are awaited up to a deadline."""

from __future__ import annotations

import asyncio
import logging
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Hashable, Iterable
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from types import MethodType
from typing import Any, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")

_log = logging.getLogger("anyruntime")

_turns: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()
_LAST_MOMENTS, _STEP, _SHORTEST_STALL, _MOST_EXTENSIONS = 0.5, 0.05, 0.02, 4
_TICKS = 8


class TaskSet(set[asyncio.Task[Any]]):
    """The tasks that `start` has made and that still run. With `quiet`, no error is logged."""

    def __init__(self, tasks: Iterable[asyncio.Task[Any]] = (), *, quiet: bool = False) -> None:
        super().__init__(tasks)
        self._quiet = quiet

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run `work` to its end even if nobody keeps its task, which asyncio holds only weakly."""
        self.add(task := start_task(work) if self._quiet else asyncio.create_task(work))
        task.add_done_callback(self.discard)
        return task


in_background = TaskSet().start


async def until_done(future: asyncio.Future[Any]) -> None:
    """Like `asyncio.wait([future])`, with half the objects. Thousands may be waiting at once."""
    waiter = asyncio.get_running_loop().create_future()
    future.add_done_callback(wake := MethodType(_wake, waiter))
    try:
        await waiter
    finally:
        future.remove_done_callback(wake)


def _wake(waiter: asyncio.Future[None], _: object) -> None:
    if not waiter.done():
        waiter.set_result(None)


async def uninterrupted(work: Awaitable[T], if_failed: str | None = None) -> T:
    """Wait for `work` however often we are cancelled, then pass the cancellation on.

    The cancellation hides any error of the work. With `if_failed`, that is logged with this text.
    """
    future = asyncio.ensure_future(work)
    cancellation = None
    while not future.done():
        try:
            await (_until_done_again(future) if cancellation else until_done(future))
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation:
        mark_retrieved(future)
        if if_failed:
            log_failure(future, if_failed)
        raise cancellation
    return future.result()


async def to_the_end(
    clean_up: Callable[[], Awaitable[object]], if_failed: str = "A clean-up failed"
) -> None:
    """Like `uninterrupted`, for work that is safe to repeat.

    A loop that ends cancels the work itself. It waits for the caller, so the work is done again.
    """
    first, pid = asyncio.ensure_future(clean_up()), os.getpid()
    try:
        await uninterrupted(first, if_failed)
    except asyncio.CancelledError:
        if first.cancelled() and os.getpid() == pid:  # A fork leaves it to its parent.
            again = asyncio.ensure_future(clean_up())
            with suppress(Exception, asyncio.CancelledError):
                await uninterrupted(again)
            log_failure(again, if_failed)
        raise


async def _until_done_again(future: asyncio.Future[Any]) -> None:
    """A cancelled anyio scope cancels its tasks again on every turn of the loop, which spins it."""
    has_scopes = "anyio._backends._asyncio" in sys.modules
    with sys.modules["anyio"].CancelScope(shield=True) if has_scopes else nullcontext():
        await until_done(future)


def log_failure(future: asyncio.Future[Any], text: str) -> None:
    """Warn of the error of finished work, if it has one, where no caller will be told of it."""
    if not future.cancelled() and (error := future.exception()):
        _log.warning("%s: %s", text, error, exc_info=error)


async def until_readable(fd: int) -> None:
    """Wait until a descriptor has data or has ended. A pidfd does once its process has exited."""
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(fd, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(fd)


def in_turn(key: Hashable) -> asyncio.Lock:
    """This event loop's lock for `key`, which lasts while anyone holds it or waits for it."""
    return _turns.setdefault((asyncio.get_running_loop(), key), asyncio.Lock())


async def cancel_all(tasks: Iterable[asyncio.Future[Any]]) -> None:
    """Return once they have ended."""
    if running := [task for task in tasks if task.cancel()]:
        await uninterrupted(asyncio.gather(*running, return_exceptions=True))


@asynccontextmanager
async def as_tasks(*work: Coroutine[Any, Any, T]) -> AsyncIterator[list[asyncio.Task[T]]]:
    """Run each beside the block, and cancel it when the block ends. The block reads any error."""
    tasks = [*map(start_task, work)]
    try:
        yield tasks
    finally:
        await cancel_all(tasks)


@dataclass
class on_failure:  # It is no generator, which a closing loop would end while the block still runs.
    """Call `clean_up` if the block raises or is cancelled. If that gives a coroutine, await it."""

    clean_up: Callable[[], object]

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, exc_type: object, *_: object) -> None:
        if exc_type and asyncio.iscoroutine(cleaning := self.clean_up()):
            await cleaning


async def gather_or_cancel(work: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but nothing is still running when it raises."""
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_all(tasks)


async def gather_all(work: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure is raised only once all have had their try."""
    tasks = [asyncio.ensure_future(item) for item in work]
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks]


def start_task(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Create a task whose error asyncio does not log, as it is reported some other way."""
    task = asyncio.create_task(work)
    task.add_done_callback(mark_retrieved)
    return task


def mark_retrieved(future: asyncio.Future[Any]) -> None:
    """Keep asyncio from logging an error that is reported some other way."""
    if not future.cancelled():
        future.exception()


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
        flight = _flights[key] = _Flight(start_task(work()))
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


async def within(seconds: float, wait: Callable[[], Awaitable[object]]) -> bool:
    """Whether `wait` returned in time. It may be cancelled and called again.

    What happened while the event loop was blocked may not have been read yet. So the last moments
    pass in short steps, and after a step that ends late the loop gets as long again to catch up.
    """
    clock = asyncio.get_running_loop().time
    due, last_moments, extensions = clock() + seconds, min(seconds, _LAST_MOMENTS), 0
    step_end = due - last_moments
    while True:
        try:
            async with asyncio.timeout_at(step_end) as step:
                await wait()
                return True
        except TimeoutError:
            if not step.expired():
                raise
        now = clock()
        stall = now - step_end
        caught_up = now + min(stall, last_moments)
        if stall > _SHORTEST_STALL and caught_up > due and extensions < _MOST_EXTENSIONS:
            due, extensions = caught_up, extensions + 1
        if now >= due:
            return False
        step_end = min(now + _STEP, due)


@asynccontextmanager
async def silent_at_most(seconds: float) -> AsyncIterator[None]:
    """Raise TimeoutError after this long. A stall of our event loop counts as an eighth at most."""
    loop, ticks = asyncio.get_running_loop(), 0
    timer: asyncio.TimerHandle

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
            yield
        finally:
            timer.cancel()


async def is_done_within(seconds: float | None, task: asyncio.Future[Any]) -> bool:
    """Like `within`, for a task. It is not cancelled."""
    if seconds is None:
        await asyncio.wait([task])
    else:
        await within(seconds, lambda: asyncio.wait([task]))
    return task.done()
