"""Keeping callbacks from blocking or ending the event loop that all blocking calls share."""

from __future__ import annotations

import asyncio
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from typing import Any


def off_the_loop(callback: Callable[..., object]) -> Callable[..., object]:
    """Have a plain function run in a thread, where it may take its time and make blocking calls."""
    if not callable(callback):
        return callback

    async def call(*arguments: Any) -> None:
        outcome: object
        try:
            if inspect.iscoroutinefunction(callback):
                outcome = callback(*arguments)
            else:
                outcome = await asyncio.wrap_future(_in_new_thread(callback, arguments))
            if inspect.isawaitable(outcome):
                await outcome
        except (KeyboardInterrupt, SystemExit) as error:
            raise RuntimeError(type(error).__name__).with_traceback(error.__traceback__) from None

    return call


def _in_new_thread(function: Callable[..., object], arguments: tuple[Any, ...]) -> Future[object]:
    """The thread is of no pool, as one that never returns must not keep Python from exiting."""
    done: Future[object] = Future()
    done.set_running_or_notify_cancel()

    def work() -> None:
        try:
            done.set_result(function(*arguments))
        except BaseException as error:
            # A future cannot carry some errors, such as StopIteration, or would end the loop.
            is_plain = isinstance(error, Exception) and not isinstance(error, StopIteration)
            done.set_exception(error if is_plain else RuntimeError(type(error).__name__))

    run = copy_context().run
    threading.Thread(target=run, args=(work,), name="anyruntime-callback", daemon=True).start()
    return done
