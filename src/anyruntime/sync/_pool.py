"""The blocking form of `Pool`, and the thread that runs its `setup`."""

from __future__ import annotations

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager
from typing import Any, Final, Self

from .._core.arguments import Seconds
from .._core.errors import SandboxError, WrongType
from .._core.factory import DEFAULT_SPEC, Spec
from .._core.runtime import Runtime as AsyncRuntime
from .._core.tasks import uninterrupted
from ..pool import Pool as AsyncPool
from ._runtime import Runtime
from ._wrapper import ContextWrapper, blocking, call, forwarded

_NOT_PLAIN = "setup must be a plain function. anyruntime.Pool takes an `async def`."


class Pool(ContextWrapper[AsyncPool]):
    """The blocking form of `anyruntime.Pool`. `setup` runs on a thread of its own."""

    ready: Final[int] = forwarded("ready")
    live: Final[int] = forwarded("live")

    warm = blocking(AsyncPool.warm)
    close = blocking(AsyncPool.close)

    def __init__(
        self,
        spec: Spec = DEFAULT_SPEC,
        *,
        setup: Callable[[Runtime], object] | None = None,
        **options: Any,
    ) -> None:
        threaded = _in_own_thread(setup) if callable(setup) else setup
        super().__init__(AsyncPool(spec, setup=threaded, **options))
        self.config, self.capabilities = self._inner.config, self._inner.capabilities

    def start(self) -> Self:
        try:
            call(self._inner.start())
        except KeyboardInterrupt:
            self.close()
            raise
        return self

    def __enter__(self) -> Self:
        return self.start()

    @contextmanager
    def acquire(
        self, timeout: Seconds | None = None, *, labels: Mapping[str, str] | None = None
    ) -> Iterator[Runtime]:
        stack, acquiring = AsyncExitStack(), self._inner.acquire(timeout, labels=labels)
        try:  # An interrupt may come just as the sandbox is handed over.
            yield Runtime(call(stack.enter_async_context(acquiring)))
        except Exception as error:  # `keep_on_error` needs to see it.
            call(stack.__aexit__(type(error), error, error.__traceback__))
            raise
        finally:
            call(stack.aclose())


def _in_own_thread(setup: Callable[[Runtime], object]) -> Callable[[AsyncRuntime], Awaitable[None]]:
    """Make `setup` awaitable. It avoids the loop's executor, which its own calls may need."""
    if inspect.iscoroutinefunction(setup):
        raise WrongType(_NOT_PLAIN)

    async def awaitable(rt: AsyncRuntime) -> None:
        loop, ended = asyncio.get_running_loop(), asyncio.Event()
        errors: list[Exception] = []

        def work() -> None:
            try:
                if inspect.iscoroutine(result := setup(Runtime(rt))):
                    result.close()
                    raise WrongType(_NOT_PLAIN)
            except Exception as error:
                errors.append(error)
            except BaseException as error:  # It would end the loop that all blocking calls share.
                errors.append(SandboxError(f"setup raised {type(error).__name__}. Return instead."))
            finally:
                loop.call_soon_threadsafe(ended.set)

        thread = threading.Thread(target=work, name="anyruntime-setup", daemon=True)
        thread.start()
        try:
            await ended.wait()
        except asyncio.CancelledError:
            try:
                await rt.stop()  # A thread cannot be cancelled, but its calls can be made to fail.
            finally:
                await uninterrupted(ended.wait())
            raise
        finally:
            if ended.is_set():
                thread.join()
        if errors:
            raise errors[0]

    return awaitable
