"""Keeping a user's plain callbacks off the one event loop that all blocking calls share."""

from __future__ import annotations

import asyncio
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from typing import Any


def off_the_loop(callback: Callable[..., object]) -> Callable[..., object]:
    """Have each call run in a thread, where it may take its time and make blocking calls.

    The thread is of no pool, as one that never returns must not keep Python from exiting.
    """
    if not callable(callback) or inspect.iscoroutinefunction(callback):
        return callback

    async def call(*arguments: Any) -> None:
        done: Future[object] = Future()
        done.set_running_or_notify_cancel()

        def work() -> None:
            try:
                done.set_result(callback(*arguments))
            except Exception as error:
                done.set_exception(error)
            except BaseException as error:  # It would end the loop.
                done.set_exception(RuntimeError(type(error).__name__))

        threading.Thread(
            target=copy_context().run, args=(work,), name="anyruntime-callback", daemon=True
        ).start()
        if inspect.isawaitable(outcome := await asyncio.wrap_future(done)):
            await outcome

    return call
