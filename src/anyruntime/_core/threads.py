"""Blocking work for an event loop, on threads that are the library's own."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import Context
from typing import Any, TypeVar
from weakref import WeakSet, WeakValueDictionary

from .tasks import uninterrupted

T = TypeVar("T")

# A pool's threads end with it. A timer keeps it this long, unless its loop is closed sooner.
_POOL_SECONDS = 60.0
# The key has a loop's id, as the loop itself would be kept for good, and the pool by its timer.
_pools: WeakValueDictionary[tuple[int, bool], ThreadPoolExecutor] = WeakValueDictionary()
_awaited: WeakSet[asyncio.Future[Any]] = WeakSet()


class LastingExecutor(ThreadPoolExecutor):
    """Python shuts its pools once the main thread returns. This one then works in the caller."""

    def submit(self, work: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        try:
            return super().submit(work, *args, **kwargs)
        except RuntimeError as error:
            # The main thread counts as alive until the workers of every pool have ended.
            if "interpreter shutdown" not in str(error):
                raise
        done: Future[T] = Future()
        done.set_result(work(*args, **kwargs))
        return done


def _pool(loop: asyncio.AbstractEventLoop, is_brief: bool) -> ThreadPoolExecutor:
    """Put it in no variable of a frame that may raise, as the traceback would keep its threads."""
    if not (pool := _pools.get(key := (id(loop), is_brief))):
        pool = _pools[key] = ThreadPoolExecutor(None, "anyruntime")
        loop.call_later(_POOL_SECONDS, id, pool, context=Context())
    return pool


async def in_thread(work: Callable[..., T], *args: object, is_brief: bool = False) -> T:
    """Call `work` in a thread and wait for it, even if cancelled meanwhile.

    The thread is not one of the loop's executor, whose threads may all be waiting for us. If none
    can be started, as at a limit on processes or once the main thread has returned, this blocks.
    Work that `is_brief`, such as a few system calls, does not queue behind other work.
    """
    loop = asyncio.get_running_loop()  # It raises in a fork's copy of a step that was already due.
    done: Future[T] = Future()
    claim = threading.Lock()

    def call_once() -> None:
        if claim.acquire(blocking=False):
            try:
                done.set_result(work(*args))
            except BaseException as error:
                done.set_exception(error)

    _awaited.add(outcome := asyncio.wrap_future(done))
    try:
        try:
            _pool(loop, is_brief).submit(call_once)
        except RuntimeError:  # The pool may have queued the call all the same.
            call_once()
        return await uninterrupted(outcome)
    except GeneratorExit:  # The garbage collector must not be kept waiting.
        raise
    except BaseException:
        # A signal's handler may raise anywhere, and the work must not outlast our clean-up.
        if not outcome.done() and not claim.acquire(blocking=False):
            wait([done])
        raise


def _leave_to_parent() -> None:
    """A forked child has none of the threads, so its `asyncio.run` would wait for them for ever."""
    _pools.clear()
    for outcome in list(_awaited):
        with suppress(RuntimeError):  # Its loop is closed.
            outcome.cancel()


os.register_at_fork(after_in_child=_leave_to_parent)
