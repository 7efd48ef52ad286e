"""Noticing that the user has dropped an object, although our own tasks still use its state.

The user gets one object and our tasks get its twin, which shares its `__dict__`. Nothing that the
twin reaches may refer to the user's object, or that is never collected.
"""

from __future__ import annotations

import asyncio
import os
import warnings
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from .loop_end import AtLoopEnd
from .tasks import in_background

T = TypeVar("T")

# From the id of each handle that a user has, to the pid of the process that made it.
_made_in: dict[int, int] = {}


def twin_of(original: T, copied_slots: type = object) -> T:
    """Another object with the same `__dict__`. The caller fills the slots of `copied_slots`.

    It is the original itself if that has other slots, or a `__del__`, which would run twice.
    """
    for cls in type(original).__mro__:
        if "__del__" in vars(cls) or (vars(cls).get("__slots__") and cls is not copied_slots):
            return original
    twin = object.__new__(type(original))
    twin.__dict__ = original.__dict__
    return twin


class WeakLink(weakref.ref[T]):
    """A weak reference that can be pickled and copied together with its target."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self(),)


class Holds:
    """What the handles of one runtime keep alive.

    It is a part of the runtime's state, which tasks hold only while the sandbox runs. A global
    table would keep a stopped runtime for ever if that referred to a handle, as a traceback can.
    """

    def __init__(self) -> None:
        self._held: dict[int, tuple[object, ...]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # No handle refers to a copy.

    def add(self, handle: T, *owners: object) -> T:
        """Keep `owners` from being collected before `handle` is."""
        if (key := id(handle)) not in self._held:
            self._held[key] = weakref.ref(handle, lambda _: self._held.pop(key)), *owners
        return handle

    def handle_for(self, inner: T, owner: object) -> T:
        """The user's side of a process, job, session or endpoint, whose tasks may hold `inner`."""
        # A third party's class may rely on its identity, as in `live.remove(self)`.
        handle = twin_of(inner) if is_ours(inner) else inner
        if id(handle) not in _made_in:
            _made_in[id(handle)] = os.getpid()
            weakref.finalize(handle, _made_in.pop, id(handle)).atexit = False
        if handle is not inner:
            return self.add(handle, owner, inner)
        for name in ("stdout", "stderr"):
            with suppress(KeyError, TypeError):  # It has no such stream, or none that we can watch.
                self.add(vars(handle)[name], owner)
        return self.add(handle, owner)


def is_ours(value: object) -> bool:
    return type(value).__module__.partition(".")[0] == "anyruntime"


def is_inherited(handle: object) -> bool:
    """Whether this is a forked child, which must leave its parent's handle open."""
    return _made_in.get(id(handle)) not in (None, os.getpid())


class HeldStream:
    """An attribute for a stream which, when read through a handle, keeps that handle alive."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, instance: object, stream: AsyncIterator[bytes]) -> None:
        vars(instance)[self._name] = stream

    def __get__(self, instance: object, owner: type | None = None) -> object:
        if instance is None:
            return self
        if self._name not in vars(instance):
            raise AttributeError(self._name)
        stream: AsyncIterator[bytes] = vars(instance)[self._name]
        return _Stream(stream, instance) if id(instance) in _made_in else stream


class _Stream(AsyncIterator[bytes]):
    def __init__(self, stream: AsyncIterator[bytes], handle: object) -> None:
        self.__stream, self.__handle = stream, handle

    async def __anext__(self) -> bytes:
        return await anext(self.__stream)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__stream, name)


class DropWatch(AtLoopEnd):
    """Once `original` is collected, warns and awaits `clean_up` on the running event loop."""

    def __init__(
        self, original: object, warning: str, clean_up: Callable[[], Awaitable[None]]
    ) -> None:
        # A `main` that returns drops its locals as its loop ends, when a new task would never run.
        super().__init__(clean_up)
        self._warning, self._is_dropped = warning, False
        self._finalizer = weakref.finalize(original, self._on_collected)
        self._finalizer.atexit = False

    def cancel(self) -> None:
        self._finalizer.detach()
        # After a drop, the loop's end may cancel the clean-up's task before that has begun.
        if os.getpid() == self._pid and not self._is_dropped:
            super().cancel()

    def _on_collected(self) -> None:
        """Runs on any thread, in the middle of any code."""
        if os.getpid() == self._pid:
            self._is_dropped = True
            with suppress(RuntimeError):  # The loop is closed.
                self._standby.loop.call_soon_threadsafe(self._begin, context=self._context)
            warnings.warn(self._warning, ResourceWarning, stacklevel=3)  # Last, as it may raise.

    def _begin(self) -> None:
        in_background(self._clean_up_after_drop())

    async def _clean_up_after_drop(self) -> None:
        try:
            await self._clean_up()
        except asyncio.CancelledError:  # The loop is ending, which cancels a clean-up too.
            await self._clean_up()
            raise
        finally:
            super().cancel()

    async def _on_loop_end(self) -> None:
        self._finalizer.detach()
        if self._is_dropped:
            await self._clean_up()
