"""A blocking pool's `setup`, made awaitable."""

from __future__ import annotations

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from typing import TypeVar

from .errors import SandboxError, WrongType
from .runtime import Runtime
from .tasks import uninterrupted

T = TypeVar("T")

_NOT_PLAIN = "setup must be a plain function. anyruntime.Pool takes an `async def`."


def in_own_thread(
    setup: Callable[[T], object], facade: Callable[[Runtime], T]
) -> Callable[[Runtime], Awaitable[None]]:
    """Not one of the loop's threads: the calls that `setup` waits for may need them all."""
    if inspect.iscoroutinefunction(setup):
        raise WrongType(_NOT_PLAIN)

    async def awaitable(rt: Runtime) -> None:
        loop, ended = asyncio.get_running_loop(), asyncio.Event()
        errors: list[Exception] = []

        def work() -> None:
            try:
                if inspect.iscoroutine(result := setup(facade(rt))):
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
