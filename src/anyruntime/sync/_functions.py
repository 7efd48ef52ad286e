"""How a blocking function is derived from an async one whose first argument is a runtime."""

from __future__ import annotations

import asyncio
import functools
import os
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from typing import Any, Concatenate, Generic, cast

from .._core.errors import WrongType
from .._core.runtime import Runtime as AsyncRuntime
from .._core.tasks import cancel_all, start_task
from ._callbacks import off_the_loop
from ._runtime import Runtime
from ._wrapper import P, T, W, call


def unwrapped(rt: Runtime) -> AsyncRuntime:
    if not isinstance(rt, Runtime):
        raise WrongType(
            f"rt must be a blocking runtime from anyruntime.sync, not {type(rt).__name__}. "
            "With an async one, use anyruntime.mcp or anyruntime.scripts."
        )
    return rt._inner


def blocking_function(
    function: Callable[Concatenate[AsyncRuntime, P], Coroutine[Any, Any, T]], module: str
) -> Callable[Concatenate[Runtime, P], T]:
    """Return the blocking form of a function. Pickle will look for it in `module`."""

    @functools.wraps(function)
    def wait_for(rt: Runtime, *args: P.args, **kwargs: P.kwargs) -> T:
        if "on_output" in kwargs:
            kwargs["on_output"] = off_the_loop(cast(Any, kwargs["on_output"]))
        return call(function(unwrapped(rt), *args, **kwargs))

    wait_for.__module__ = module
    return cast("Callable[Concatenate[Runtime, P], T]", wait_for)


def blocking_block(
    wrap: Callable[[T], W],
    function: Callable[Concatenate[AsyncRuntime, P], AbstractAsyncContextManager[T]],
    module: str,
) -> Callable[Concatenate[Runtime, P], AbstractContextManager[W]]:
    """Like `blocking_function`, for one that makes a context manager. `wrap` gets its value."""

    @contextmanager
    def block(rt: Runtime, *args: P.args, **kwargs: P.kwargs) -> Iterator[W]:
        with entered(function(unwrapped(rt), *args, **kwargs)) as value:
            yield wrap(value)

    functools.update_wrapper(block, function)
    block.__module__ = module
    return cast("Callable[Concatenate[Runtime, P], AbstractContextManager[W]]", block)


@contextmanager
def entered(manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
    """Use an async context manager. It sees an error of the block, and an interrupt cancels it."""
    block, pid = _Block(manager), os.getpid()
    try:
        value = call(block.enter())
        try:
            yield value
        except Exception as error:
            if os.getpid() == pid:
                call(block.leave(error))
            raise
        if os.getpid() == pid:  # A forked child leaves it to its parent.
            call(block.leave(None))
    finally:
        if os.getpid() == pid:
            call(cancel_all(block.tasks))


class _Block(Generic[T]):
    """One task both enters and leaves the context manager, as anyio's task groups require."""

    def __init__(self, manager: AbstractAsyncContextManager[T]) -> None:
        self._manager = manager
        self.tasks: list[asyncio.Task[None]] = []

    async def enter(self) -> T:
        loop = asyncio.get_running_loop()
        value: asyncio.Future[T] = loop.create_future()
        self._outcome: asyncio.Future[Exception | None] = loop.create_future()
        self.tasks.append(task := start_task(self._hold(value)))
        either: list[asyncio.Future[Any]] = [value, task]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not value.done():
            task.result()
        return value.result()

    async def _hold(self, value: asyncio.Future[T]) -> None:
        async with self._manager as entered_value:
            value.set_result(entered_value)
            if (error := await self._outcome) is not None:
                raise error

    async def leave(self, error: Exception | None) -> None:
        if not self._outcome.done():  # A task group that fails cancels the wait for it.
            self._outcome.set_result(error)
        await self.tasks[0]
