"""How a blocking class is derived from the async class that it wraps."""

from __future__ import annotations

import asyncio
import functools
import os
import threading
from collections.abc import Callable, Coroutine
from operator import attrgetter
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, cast

from .._core.errors import SandboxError
from .._core.tasks import start_task
from .._core.threads import LastingExecutor
from ._callbacks import off_the_loop

T = TypeVar("T")
P = ParamSpec("P")
W = TypeVar("W")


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
            raise SandboxError(
                "A blocking call from a log handler would deadlock, as would one from a coroutine "
                "callback. Use a thread."
            )
        tasks: list[asyncio.Task[T]] = []
        finished = threading.Event()

        def begin() -> None:
            tasks.append(start_task(coroutine))
            tasks[0].add_done_callback(lambda _: finished.set())

        try:
            loop.call_soon_threadsafe(begin)
            finished.wait()
        except BaseException:
            loop.call_soon_threadsafe(lambda: tasks[0].cancel() if tasks else finished.set())
            finished.wait()
            raise
        # An error's traceback holds this frame. With the task too, that cycle would keep a runtime.
        return tasks.pop().result()


_loop = _BackgroundLoop()
os.register_at_fork(after_in_child=_loop._reset)
call = _loop.call


class Wrapper(Generic[T]):
    """Holds the async object, as `_inner`."""

    def __init__(self, inner: T) -> None:
        self._inner = inner

    def __repr__(self) -> str:
        return f"<blocking {self._inner!r}>"


class ContextWrapper(Wrapper[T]):
    """Wraps an async context manager. A subclass overrides `__enter__` if it has to start it."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self: Wrapper[Any], *exc_info: object) -> None:
        call(self._inner.__aexit__(*exc_info))


def forwarded(name: str) -> Any:
    """Return a read-only property for the async object's attribute of that name."""
    return property(attrgetter(f"_inner.{name}"), doc=f"The `{name}` of the async object.")


def blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """Return the blocking form of an async method, with its signature and its docstring."""
    return blocking_as(lambda result: result, method)


def blocking_as(
    wrap: Callable[[T], W], method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]
) -> Callable[Concatenate[Any, P], W]:
    """Like `blocking`, for a method whose result needs a wrapper of its own."""

    @functools.wraps(method)
    def wait_for(self: Wrapper[object], /, *args: P.args, **kwargs: P.kwargs) -> W:
        if "on_output" in kwargs:
            kwargs["on_output"] = off_the_loop(cast(Any, kwargs["on_output"]))
        # The method is looked up by name, so that a backend's override is the one that runs.
        return wrap(call(getattr(self._inner, method.__name__)(*args, **kwargs)))

    return wait_for
