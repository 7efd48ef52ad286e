"""A small event loop: asyncio takes longer to import than the rest of the guest takes to start."""

from __future__ import annotations

import select
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, TypeAlias

Callback: TypeAlias = "Callable[[], None]"

READABLE = select.POLLIN
WRITABLE = select.POLLOUT
_LONGEST_POLL = 3600.0
# Longer work pauses after this many seconds, so that the harness keeps hearing from us.
LONGEST_TURN = 0.5


class Loop:
    def __init__(self) -> None:
        self._everything = select.poll()
        self._essentials = select.poll()
        self._callbacks: dict[int, Callback] = {}
        self._essential_fds: set[int] = set()
        self._timers: dict[object, tuple[float, Callback]] = {}
        self._sources: dict[object, Callback] = {}

    def watch(self, fd: int, event: int, callback: Callback, makes_output: bool = False) -> None:
        self._callbacks[fd] = callback
        self._everything.register(fd, event)
        if not makes_output:
            self._essential_fds.add(fd)
            self._essentials.register(fd, event)

    def unwatch(self, fd: int) -> None:
        if self._callbacks.pop(fd, None):
            self._everything.unregister(fd)
        if fd in self._essential_fds:
            self._essential_fds.remove(fd)
            self._essentials.unregister(fd)

    def set_timer(self, owner: object, delay: float, callback: Callback) -> None:
        self._timers[owner] = (time.monotonic() + delay, callback)

    def clear_timer(self, owner: object) -> None:
        self._timers.pop(owner, None)

    def add_source(self, owner: object, callback: Callback) -> None:
        """Call back repeatedly, for output that is always ready. Such sources take turns."""
        self._sources[owner] = callback

    def remove_source(self, owner: object) -> None:
        self._sources.pop(owner, None)

    def run_once(self, congested: bool) -> None:
        """Wait for work and do it. While the channel is congested, sources of output wait."""
        poller = self._essentials if congested else self._everything
        has_sources = bool(self._sources) and not congested
        events = poller.poll(0 if has_sources else self._wait_ms())
        ready = [(fd, self._callbacks[fd]) for fd, _ in events]
        for fd, callback in ready:
            # An earlier callback may have closed the descriptor, and even reused its number.
            if self._callbacks.get(fd) is callback:
                callback()
        if has_sources and self._sources:
            owner = next(iter(self._sources))
            produce = self._sources[owner] = self._sources.pop(owner)
            produce()
        if self._timers:
            self._run_timers()

    def _run_timers(self) -> None:
        now = time.monotonic()
        due = [owner for owner, timer in self._timers.items() if timer[0] <= now]
        for owner in sorted(due, key=lambda owner: self._timers[owner][0]):
            if owner in self._timers and self._timers[owner][0] <= now:
                self._timers.pop(owner)[1]()
                if time.monotonic() > now + LONGEST_TURN:
                    return

    def _wait_ms(self) -> float | None:
        if not self._timers:
            return None
        wait = min(timer[0] for timer in self._timers.values()) - time.monotonic()
        return max(0.0, min(wait, _LONGEST_POLL)) * 1000
