"""Blocking calls run on one event loop, whose thread is started on first use."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from .._core.errors import SandboxError
from .._core.tasks import LastingExecutor, mark_retrieved

T = TypeVar("T")


class _BackgroundLoop:
    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[asyncio.AbstractEventLoop, threading.Thread] | None = None

    def _ensure(self) -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
        with self._lock:
            if self._running is None:
                loop = asyncio.new_event_loop()
                loop.set_default_executor(LastingExecutor())
                thread = threading.Thread(target=loop.run_forever, name="anyruntime", daemon=True)
                thread.start()
                self._running = loop, thread
            return self._running

    def call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine to its end. An interrupt cancels it, and waits for its clean-up."""
        loop, thread = self._ensure()
        if thread is threading.current_thread():
            coroutine.close()
            raise SandboxError("A blocking call from a log handler would deadlock. Use a thread.")
        tasks: list[asyncio.Task[T]] = []
        finished = threading.Event()

        def begin() -> None:
            tasks.append(loop.create_task(coroutine))
            tasks[0].add_done_callback(mark_retrieved)
            tasks[0].add_done_callback(lambda _: finished.set())

        try:
            loop.call_soon_threadsafe(begin)
            finished.wait()
        except BaseException:
            loop.call_soon_threadsafe(lambda: tasks[0].cancel() if tasks else finished.set())
            finished.wait()
            raise
        return tasks[0].result()


_loop = _BackgroundLoop()
os.register_at_fork(after_in_child=_loop._reset)
call = _loop.call
