"""Starting and stopping exactly once, whoever is cancelled and whenever."""

from __future__ import annotations

import asyncio
import copy
import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from . import events
from .errors import (
    BackendUnavailable,
    GoneReason,
    SandboxError,
    SandboxGone,
    StartFailed,
    gone,
    lacks_descriptors,
)
from .tasks import mark_retrieved, uninterrupted

if TYPE_CHECKING:
    from .runtime import Runtime

_log = logging.getLogger("anyruntime")


async def expiry(
    lifetime: float | None, idle_timeout: float | None, last_active: Callable[[], float]
) -> GoneReason:
    """Return once one of the two has run out, for a sandbox with no guest to keep them."""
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
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._running_since = 0.0
        self._starting: asyncio.Task[None] | None = None
        self._stopping: asyncio.Task[None] | None = None
        self._running_on: asyncio.AbstractEventLoop | None = None
        self._gone: SandboxGone | None = None

    @property
    def _name(self) -> str:
        return self._runtime.name

    @property
    def running(self) -> bool:
        return self._running_on is not None

    def why_gone(self) -> SandboxGone:
        return copy.copy(self._gone) if self._gone else gone(self._name, "stopped")

    def check_running(self) -> None:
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
        if self._gone or self.running:
            return self.check_running()
        if self._starting is None:
            self._starting = asyncio.create_task(self._start_or_explain())
            self._starting.add_done_callback(mark_retrieved)
        try:
            await asyncio.wait([self._starting])
            if self._starting.cancelled():
                raise self.why_gone()
            self._starting.result()
        except BaseException:
            await self.stop(quietly=True)
            raise
        if not self._gone:
            self._running_on = asyncio.get_running_loop()
        return self.check_running()

    async def _start(self) -> None:
        with events.lifecycle(self._runtime, "start"):
            await self._runtime._start()
            self._runtime._check_required()  # A start may take a capability away.
        self._running_since = time.monotonic()

    async def _start_or_explain(self) -> None:
        """Any step may be the one that finds no descriptor, even an import."""
        try:
            await self._start()
        except Exception as error:
            if not lacks_descriptors(error):
                raise
            kind = BackendUnavailable if isinstance(error, BackendUnavailable) else StartFailed
            raise kind(
                f"Sandbox {self._name} could not start: this process is out of file descriptors. "
                "Raise `ulimit -n`, or run fewer sandboxes at once."
            ) from error

    def end(self, why: SandboxGone) -> None:
        """Record why the sandbox is over, and begin to remove what is left of it."""
        self._note_end(why)
        if self._starting and not self._stopping:
            self._stopping = asyncio.create_task(self._tear_down(self._starting))
            self._stopping.add_done_callback(mark_retrieved)

    def note_loop_closing(self, why: SandboxGone) -> None:
        """The sandbox is over, but no task can be started now. A later stop() cleans up."""
        self._note_end(why)

    def _note_end(self, why: SandboxGone) -> None:
        if self.running:
            events.ended(self._runtime, why.reason, time.monotonic() - self._running_since)
        self._gone = self._gone or why
        self._running_on = None

    async def stop(self, quietly: bool = False) -> None:
        """With `quietly`, a failure is logged, so that it hides no error that came first."""
        if self.running:
            self.check_running()
        earlier = self._stopping
        if earlier and earlier.done() and (earlier.cancelled() or earlier.exception()):
            self._stopping = None  # Try again.
        self.end(gone(self._name, "stopped"))
        stopping = self._stopping
        if stopping is None:
            return
        try:
            await uninterrupted(stopping)
        except Exception:
            if not quietly:
                raise
            _log.warning("Sandbox %s could not be removed", self._name, exc_info=True)

    async def _tear_down(self, starting: asyncio.Task[None]) -> None:
        if starting.cancel():
            await asyncio.wait([starting])
        with events.lifecycle(self._runtime, "stop"):
            await self._runtime._stop()
