"""What to do about a failed request: try it again, poll, or take it for an answer."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import tenacity

T = TypeVar("T")

_UNLIMITED = 2**31


class _Retrying(tenacity.AsyncRetrying):
    """Its steps refer back to it, so it would keep the owner of `when` until a full collection."""

    async def __call__(self, fn: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        try:
            return await super().__call__(fn, *args, **kwargs)
        finally:
            self.iter_state.reset()


def retrying(
    when: Callable[[BaseException], bool] | type[Exception] | tuple[type[Exception], ...],
    *,
    attempts: int = _UNLIMITED,
    seconds: float = _UNLIMITED,
    pause: float = 0.0,
    growth: float = 2.0,
    longest: float = 60.0,
    jitter: float = 0.0,
    **more: Any,
) -> tenacity.AsyncRetrying:
    """Retry after errors of given types, or those that a test accepts. `more` goes to tenacity.

    The pause is multiplied by `growth` after each try, up to `longest`. Await the result with an
    `async def` function and its arguments, or decorate one with its `wraps`.
    """
    # tenacity takes `longest` once a power of `growth` overflows, even if there is no pause.
    backoff = tenacity.wait_exponential(pause, longest if pause else 0, growth)
    return _Retrying(
        retry=tenacity.retry_if_exception_type(when)
        if isinstance(when, type | tuple)
        else tenacity.retry_if_exception(when),
        stop=tenacity.stop_after_attempt(attempts) | tenacity.stop_after_delay(seconds),
        wait=backoff + tenacity.wait_random(0, jitter),
        reraise=True,
        **more,
    )


async def poll(condition: Callable[[], Awaitable[T]], **limits: Any) -> T | None:
    """Return the condition's first true value, or None once the `limits` of `retrying` are met."""

    async def attempt() -> T:  # tenacity would not await what a lambda returns.
        return await condition()

    polling = retrying(Exception, retry_error_callback=lambda _: None, **limits)
    polling.retry = tenacity.retry_if_not_result(bool)
    return await polling(attempt)


async def unless_status(status: int, request: Awaitable[T]) -> T | None:
    """Await a request, and return None if its error has this HTTP `status`, such as 404."""
    try:
        return await request
    except Exception as error:
        if getattr(error, "status", None) != status:
            raise
        return None
