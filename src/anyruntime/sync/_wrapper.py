"""How a blocking class is derived from the async class that it wraps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Coroutine
from operator import attrgetter
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from ._background_loop import call

P = ParamSpec("P")
T = TypeVar("T")
W = TypeVar("W")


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
        # The method is looked up by name, so that a backend's override is the one that runs.
        return wrap(call(getattr(self._inner, method.__name__)(*args, **kwargs)))

    return wait_for
