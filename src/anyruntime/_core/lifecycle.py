"""Starting and stopping exactly once, whoever is cancelled and whenever."""

from __future__ import annotations

import asyncio
import copy
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ClassVar, Protocol

from . import events
from .errors import (
    AuthError,
    BackendUnavailable,
    GoneReason,
    RemovalFailed,
    SandboxError,
    SandboxGone,
    StartFailed,
    gone,
    lacks_descriptors,
)
from .events import log
from .forks import detach_from_parent
from .loop_end import AtLoopEnd, is_ending
from .shared_snapshots import SharedSnapshot, hold_if_shared
from .tasks import cancel_all, in_background, log_failure, mark_retrieved, on_failure, uninterrupted
from .twins import DropWatch


class Managed(events.Named, Protocol):
    """The part of a runtime that its lifecycle drives."""

    billed: ClassVar[bool]
    _lifecycle: Lifecycle

    async def _start_or_connect(self) -> None: ...
    async def _stop(self) -> None: ...


async def _expiry(
    lifetime: float | None, idle_timeout: float | None, last_active: Callable[[], float]
) -> GoneReason:
    """Return once one of the two has run out."""
    now, never = asyncio.get_running_loop().time, float("inf")
    began = now()
    while True:
        ends: dict[GoneReason, float] = {
            "lifetime": began + (lifetime or never),
            "idle": max(began, last_active()) + (idle_timeout or never),
        }
        if (wait := min(ends.values()) - now()) <= 0:
            return min(ends, key=ends.__getitem__)
        await asyncio.sleep(min(wait, 3600))


class Lifecycle:
    on_failed_start: Callable[[Exception], None] | None = None
    """It hears of the error at once, whereas `start` raises it only after the clean-up."""
    is_detached = is_dropped = False
    """Whether it has ended by `detach`, or because the user has dropped it."""
    _shared_snapshot: SharedSnapshot | None = None
    _at_loop_end: AtLoopEnd | None = None
    _is_making_task = _is_removed = False

    def __init__(self, runtime: Managed, original: Callable[[], object]) -> None:
        """`runtime` is the twin of `original`, which is the object that the user has."""
        self._runtime, self._original = runtime, original
        self._drop_watch: DropWatch | None = None
        self._pid: int | None = None
        self._claims = 0
        """The calls of `start` that are waiting or have succeeded."""
        self._waiting_stops = 0
        self._running_since = 0.0
        self._starting: asyncio.Task[None] | None = None
        """It is dropped once the sandbox runs."""
        self._stopping: asyncio.Task[None] | None = None
        """It is dropped once it has succeeded."""
        self._deadlines: asyncio.Task[None] | None = None
        self._running_on: asyncio.AbstractEventLoop | None = None
        self._gone: SandboxGone | None = None

    @property
    def _name(self) -> str:
        return self._runtime.name

    @property
    def running(self) -> bool:
        return self._running_on is not None and not self._is_inherited

    @property
    def has_started(self) -> bool:
        """Whether the start or the `connect` has succeeded, even if the sandbox has ended since."""
        return bool(self._running_since)

    @property
    def _is_inherited(self) -> bool:
        """Whether this is a forked child, which must leave its parent's sandbox alone."""
        return self._pid not in (None, os.getpid())

    @property
    def _not_removed(self) -> str:
        return f"Sandbox {self._name} could not be removed"

    def why_gone(self) -> SandboxGone:
        return copy.copy(self._gone) if self._gone else gone(self._name, "stopped")

    def check_running(self) -> None:
        if self._is_inherited:
            raise SandboxError(
                f"Sandbox {self._name} belongs to the process that started it, of which this one "
                "is a fork. Create another here."
            )
        if self._running_on is asyncio.get_running_loop():
            return
        if self._gone:
            raise copy.copy(self._gone)
        if self._running_on:
            raise SandboxError(
                f"Sandbox {self._name} belongs to the event loop that started it. Call it from "
                "there, or use anyruntime.sync, which works from any thread."
            )
        raise SandboxError(
            f"Sandbox {self._name} has not started. Use `async with`, or await start() first."
        )

    async def start(self) -> None:
        if self._gone or self.running or self._is_inherited:
            self.check_running()
            self._claims += 1
            return
        if (starting := self._starting) is None:
            self._pid, config = os.getpid(), self._runtime.config
            self._shared_snapshot = hold_if_shared(config.type, config.snapshot, self)
            self._watch_for_loop_end()
            self._starting = starting = in_background(self._start_or_explain())
            starting.add_done_callback(mark_retrieved)
        self._claims += 1
        try:
            await asyncio.wait([starting])
        except asyncio.CancelledError:
            await self.withdraw()
            raise
        async with on_failure(self._stop_quietly):
            if starting.cancelled():
                raise self.why_gone()
            if self.on_failed_start and isinstance(error := starting.exception(), Exception):
                self.on_failed_start(error)
            starting.result()
        if not self._gone and not self.running:
            self._running_on, self._starting = asyncio.get_running_loop(), None
            self._watch_for_drop()
            self._ignore_loop_end()
        self.check_running()

    async def withdraw(self) -> None:
        """Take back one call of `start`. The sandbox is stopped unless another caller wants it."""
        self._claims -= 1
        if not self._claims:
            await self._stop_quietly()

    async def _stop_quietly(self) -> None:
        await self.stop(quietly=True)

    def _watch_for_drop(self) -> None:
        if (original := self._original()) is not None:
            outcome = "left to linger" if self._runtime.config.linger else "being stopped"
            self._drop_watch = DropWatch(
                original,
                f"Sandbox {self._name} was dropped while it ran, so it is {outcome}. "
                "Use a `with` block, or call stop().",
                self.stop_as_dropped,
            )

    async def stop_as_dropped(self) -> None:
        """Stop a sandbox that nobody has asked to stop. One that has `linger` is left running."""
        self.is_dropped = True
        await self._stop_quietly()

    async def _start_or_explain(self) -> None:
        """Any step may be the one that finds no descriptor, even an import."""
        try:
            with events.lifecycle(self._runtime, "start"):
                await self._runtime._start_or_connect()
            self._running_since = time.monotonic()
        except Exception as error:
            if not lacks_descriptors(error):
                raise
            kind = BackendUnavailable if isinstance(error, BackendUnavailable) else StartFailed
            raise kind(
                f"Sandbox {self._name} could not start: this process is out of file descriptors. "
                "Raise `ulimit -n`, or run fewer sandboxes at once."
            ) from error

    async def keep_deadlines(self, last_active: Callable[[], float]) -> None:
        """Enforce `lifetime` and `idle_timeout` from now on, where no guest does."""
        self._deadlines = in_background(self._expire(last_active))
        await asyncio.sleep(0)  # The task must have begun, to notice the end of the event loop.

    async def _expire(self, last_active: Callable[[], float]) -> None:
        config = self._runtime.config
        try:
            reason = await _expiry(config.lifetime, config.idle_timeout, last_active)
        except asyncio.CancelledError:
            if self.running:
                self._deadlines = None
                self.note_end(gone(self._name, "stopped", "its event loop ended"))
                if self._runtime.billed:  # The bill would run until this process ends.
                    await self._stop_quietly()
            raise
        self.end(gone(self._name, reason))

    def end(self, why: SandboxGone) -> None:
        """Record why the sandbox is over, and begin to remove what is left of it."""
        self.note_end(why)
        has_begun = self._starting or self.has_started
        is_handled = self._stopping or self._is_making_task or self._is_removed
        if has_begun and not (is_handled or self._is_inherited):
            self._is_making_task = True  # An eager task comes back here before it is returned.
            try:
                self._stopping = in_background(self._tear_down(self._starting))
            finally:
                self._is_making_task = False
            self._stopping.add_done_callback(self._after_tear_down)
            self._watch_for_loop_end()

    def _watch_for_loop_end(self) -> None:
        """A start needs this too, or its clean-up would not know that the loop is ending."""
        if not is_ending(asyncio.get_running_loop()):
            self._ignore_loop_end()
            self._at_loop_end = AtLoopEnd(self._finish_stop)

    def _ignore_loop_end(self) -> None:
        if self._at_loop_end:
            self._at_loop_end.cancel()
            self._at_loop_end = None

    async def _finish_stop(self) -> None:
        """A loop that ends cancels a tear-down too, and nobody else would begin it again."""
        if stopping := self._stopping:
            await asyncio.wait([stopping])
            if stopping.cancelled():
                await self._stop_quietly()

    def _after_tear_down(self, stopping: asyncio.Task[None]) -> None:
        mark_retrieved(stopping)
        if not stopping.cancelled():
            self._ignore_loop_end()
            if not stopping.exception():
                self._stopping, self._is_removed = None, True
        if not self._waiting_stops:
            log_failure(stopping, self._not_removed)

    def note_end(self, why: SandboxGone) -> None:
        """Like `end`, but it starts no task, as a closing loop cannot. A later stop() cleans up."""
        was_running, self._running_on = self.running, None
        self._gone = self._gone or why
        if was_running:
            events.ended(self._runtime, why.reason, time.monotonic() - self._running_since)
        if self._drop_watch:
            self._drop_watch.cancel()
            self._drop_watch = None

    async def stop(self, quietly: bool = False) -> None:
        """With `quietly`, a failure is logged, so that it hides no error that came first."""
        if self._is_inherited:
            detach_from_parent(self, self._running_on)
            return
        if self.running:
            self.check_running()
        earlier = self._stopping
        if earlier and earlier.done() and (earlier.cancelled() or earlier.exception()):
            self._stopping = None  # Try again.
        self.end(gone(self._name, "stopped"))
        try:
            if stopping := self._stopping:
                await self._wait_for(stopping, quietly)
        except Exception:
            await self._runtime._event_listeners.finish()
            raise
        await self._runtime._event_listeners.finish()

    async def _wait_for(self, stopping: asyncio.Task[None], quietly: bool) -> None:
        self._waiting_stops += 1
        try:
            await uninterrupted(stopping, self._not_removed)
        except Exception:
            if not quietly:
                raise
            log_failure(stopping, self._not_removed)
        finally:
            self._waiting_stops -= 1

    @contextmanager
    def logging_failed_removal(self) -> Iterator[None]:
        """A removal that the service has failed is tried again, so it costs no finished work."""
        try:
            yield
        except (RemovalFailed, AuthError) as error:
            log.warning("%s: %s", self._not_removed, error)

    async def _tear_down(self, starting: asyncio.Task[None] | None) -> None:
        if starting and starting.cancel():
            await asyncio.wait([starting])
        await cancel_all([self._deadlines] if self._deadlines else [])
        try:
            with events.lifecycle(self._runtime, "stop"):
                await self._runtime._stop()
        except Exception:  # Nobody may call stop() again, and the sandbox may be gone all the same.
            await self._release_snapshot()
            raise
        await self._release_snapshot()

    async def _release_snapshot(self) -> None:
        if self._shared_snapshot:
            await self._shared_snapshot.release(self)
