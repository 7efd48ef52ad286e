"""The callbacks of `Runtime.on_event`, and making the events for them."""

from __future__ import annotations

import functools
import inspect
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

from .callbacks import PATIENCE, SHORT_PATIENCE, Callback
from .event_types import CommandEvent, Event, LifecycleEvent, result_in
from .results import Result
from .tasks import in_background
from .twins import is_ours, twin_of

if TYPE_CHECKING:
    from .config import RuntimeConfig

Method = TypeVar("Method", bound=Callable[..., Awaitable[Any]])

# A waiting event takes about this many bytes, besides its content.
_OVERHEAD = 1024


class Source(Protocol):
    """The part of a runtime that an event shows."""

    id: str
    name: str
    _event_labels: Mapping[str, str]

    @property
    def config(self) -> RuntimeConfig: ...


class Listeners(dict[Callback, bool]):
    """It maps each callback to whether calls wait for it, as those of the blocking API do."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # A copy of a runtime is another sandbox.

    @property
    def _is_caller(self) -> bool:
        return any(callback.is_caller for callback in [*self])

    def add(self, function: Callable[[Event], object], is_awaited: bool) -> Callable[[], None]:
        self[callback := Callback(function, "on_event")] = is_awaited

        def remove() -> None:
            self.pop(callback, None)
            callback.is_removed = True

        return remove

    def emit(
        self, event_class: type[Event], kind: str, source: Source, duration: float, **outcome: Any
    ) -> None:
        # Callbacks that run a command for each event would otherwise never end.
        if event_class is not LifecycleEvent and self._is_caller:
            return
        event = event_class(
            kind=kind,
            sandbox=source.name,
            sandbox_id=source.id,
            backend=source.config.type,
            labels={**source.config.labels, **source._event_labels},
            time=time.time() - duration,
            duration=duration,
            **outcome,
        )
        size = _OVERHEAD + sum(map(_size, (event.result, *event.arguments.values())))
        for callback in [*self]:
            callback.call(lambda: (event,), size)

    async def catch_up(self) -> None:
        for callback, is_awaited in [*self.items()]:
            if is_awaited and not self._is_caller:
                await callback.catch_up(SHORT_PATIENCE)

    async def finish(self) -> None:
        for callback in [*self]:
            await callback.finish(PATIENCE)


def _size(value: object) -> int:
    if isinstance(value, Result):
        return len(value.stdout_bytes) + len(value.stderr_bytes)
    if isinstance(value, list):
        return len(value) * _OVERHEAD // 4
    return len(value) if isinstance(value, str | bytes) else 0


# This holds who listens, the sandbox, and the arguments that a call has by default.
Audience = tuple[Listeners, Source, Mapping[str, object]]


class Reporting(Protocol):
    """An object whose methods make events."""

    def _report_to(self) -> Audience | None:
        """Return None if nobody listens."""


def reported(
    event_class: type[Event], kind: str = "", *, ends_later: bool = False
) -> Callable[[Method], Method]:
    """Make an event of each call. If it `ends_later`, that waits for the handle that it returns."""

    def decorate(method: Method) -> Method:
        names, event_kind = [*inspect.signature(method).parameters][1:], kind or method.__name__

        @functools.wraps(method)
        async def call(self: Reporting, /, *args: Any, **kwargs: Any) -> Any:
            if (audience := self._report_to()) is None:
                return await method(self, *args, **kwargs)
            listeners, source, defaults = audience
            args, kwargs = tuple(map(_kept, args)), {key: _kept(kwargs[key]) for key in kwargs}
            given = {**dict(zip(names, args, strict=False)), **kwargs}
            given.pop("on_output", None)
            arguments = {**defaults, **{k: v for k, v in given.items() if v is not None}}
            began = time.monotonic()

            def emit(result: object, error: BaseException | None) -> None:
                if event_class is CommandEvent:
                    result = Result(result) if isinstance(result, int) else result
                    result = result or result_in(error)
                outcome = {"arguments": arguments, "result": result, "error": error}
                listeners.emit(event_class, event_kind, source, time.monotonic() - began, **outcome)

            try:
                result = await method(self, *args, **kwargs)
            except BaseException as error:
                if not isinstance(error, GeneratorExit):
                    emit(None, error)
                if isinstance(error, Exception):
                    await listeners.catch_up()
                raise
            if ends_later:
                # Holding the user's handle would keep a dropped runtime from being collected.
                handle = twin_of(result) if is_ours(result) else result
                in_background(_follow(handle.wait, emit))
            else:
                emit(result, None)
                await listeners.catch_up()
            return result

        return cast(Method, call)

    return decorate


def _kept(value: object) -> object:
    """Copy what the caller may change later, or what can be read only once."""
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, list | Iterator):
        return list(value)
    return dict(value) if isinstance(value, Mapping) else value


async def _follow(
    wait: Callable[[], Awaitable[object]], emit: Callable[[object, BaseException | None], None]
) -> None:
    try:
        result = await wait()
    except Exception as error:
        emit(None, error)
    else:
        emit(result, None)
