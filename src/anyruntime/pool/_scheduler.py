"""Deciding which of the pools under one limit starts a sandbox next, and which gives up a spare.

A pool reports its state after each change, and starts a sandbox only when it is told to. The
scheduler keeps sums and queues of those reports, so no step looks at every pool.

Room goes first to the caller who has waited longest, then to `warm`, and then to other spares.
"""

from __future__ import annotations

import asyncio
import heapq
import os
from collections import OrderedDict
from typing import NamedTuple, Protocol

from .._core.loop_end import is_ending

# No spare is started for this many seconds after an eviction, as it would be the next to go.
_CALM_AFTER_EVICTION = 30.0


class Counts(NamedTuple):
    """Sandboxes and callers, of one pool or of all."""

    live: int = 0
    starting: int = 0
    leaving: int = 0
    """The sandboxes that are being destroyed."""
    preparing: int = 0
    """The starting sandboxes that are only for a snapshot, and so will give their room back."""
    unserved: int = 0
    """The callers for whom no sandbox is on its way, as far as their pool's `max_live` has room."""
    startable: int = 0
    """Those of `unserved` for whom their pool would start a sandbox now."""
    evicting: int = 0
    """Those of `startable` who will wait for room. One with a timeout of 0 would be gone."""


class Report(NamedTuple):
    """What a pool has, and what it wants."""

    counts: Counts
    ticket: int | None = None
    """The place in line of its first startable caller. No two callers have the same."""
    has_spare: bool = False
    wants_spare: bool = False
    is_warming: bool = False
    is_closed: bool = False


class Member(Protocol):
    """The part of a pool that the scheduler drives."""

    def _report(self) -> Report: ...
    def _start_one(self) -> None: ...
    def _evict_one(self) -> None: ...
    def _warm_without_room(self) -> None: ...


_Queue = OrderedDict[Member, None]


class Scheduler:
    def __init__(self, max_live: float, max_starting: float) -> None:
        self.loop, self.pid = asyncio.get_running_loop(), os.getpid()
        self._max_live, self._max_starting = max_live, max_starting
        self.total = Counts()
        self._counts: dict[Member, Counts] = {}
        # The heap holds every key of `_callers`, and may hold tickets that have left it.
        self._callers: dict[int, Member] = {}
        self._tickets: dict[Member, int] = {}
        self._heap: list[int] = []
        # These pools want a spare for `warm`, want one at all, are in `warm`, or have a spare.
        self._filling, self._refilling = _Queue(), _Queue()
        self._warming, self._evictable = _Queue(), _Queue()
        self._calm: asyncio.TimerHandle | None = None
        self._is_scheduling = False

    @property
    def has_pools(self) -> bool:
        return bool(self._counts)

    def update(self, pool: Member) -> None:
        """Take note of a change in `pool`, and act on it."""
        self._read(pool)
        self._schedule()

    def note_use(self, pool: Member) -> None:
        """Make `pool` the first to get a spare, and the last to lose one."""
        if pool in self._refilling:
            self._refilling.move_to_end(pool, last=False)
        if pool in self._evictable:
            self._evictable.move_to_end(pool)

    def _read(self, pool: Member) -> None:
        report = pool._report()
        changes = zip(self.total, self._counts.pop(pool, Counts()), report.counts, strict=True)
        self.total = Counts(*(total - old + new for total, old, new in changes))
        if report.counts.live or not report.is_closed:
            self._counts[pool] = report.counts
        elif not self._counts:
            self._set_calm(False)
        self._set_ticket(pool, report.ticket)
        _set_member(self._filling, pool, report.wants_spare and report.is_warming)
        _set_member(self._refilling, pool, report.wants_spare)
        _set_member(self._warming, pool, report.is_warming)
        _set_member(self._evictable, pool, report.has_spare)

    def _set_ticket(self, pool: Member, ticket: int | None) -> None:
        if ticket == self._tickets.get(pool):
            return
        if pool in self._tickets:
            del self._callers[self._tickets.pop(pool)]
        if ticket is not None:
            self._tickets[pool], self._callers[ticket] = ticket, pool
            heapq.heappush(self._heap, ticket)
        if len(self._heap) > 2 * len(self._callers):  # Callers who give up must not pile up.
            self._heap = sorted(self._callers)

    def _schedule(self) -> None:
        if self._is_scheduling:  # An eager task reports before `_start_one` has returned.
            return
        self._is_scheduling = True
        try:
            while pool := self._next_to_start():
                pool._start_one()
                self._read(pool)
            while self._evictable and self._room_soon < min(self.total.evicting, self._starts):
                pool = next(iter(self._evictable))
                pool._evict_one()
                self._read(pool)
                self._set_calm(True)
            while self._warming and self._room_soon + self.total.preparing <= self.total.unserved:
                pool, _ = self._warming.popitem()
                pool._warm_without_room()
        finally:
            self._is_scheduling = False

    @property
    def _room(self) -> float:
        return self._max_live - self.total.live

    @property
    def _room_soon(self) -> float:
        return self._room + self.total.leaving

    @property
    def _starts(self) -> float:
        return self._max_starting - self.total.starting

    def _next_to_start(self) -> Member | None:
        if self._room < 1 or self._starts < 1:
            return None
        if self._callers:
            while self._heap[0] not in self._callers:
                heapq.heappop(self._heap)
            return self._callers[self._heap[0]]
        # A caller whom only its own pool holds back will need its room in a moment.
        if self._room <= self.total.unserved:
            return None
        # An ending loop frees room as it stops each sandbox, and would not wait for a new one.
        may_refill = not self._calm and not is_ending(self.loop)
        queue = self._filling or (self._refilling if may_refill else None)
        if not queue:
            return None
        queue.move_to_end(pool := next(iter(queue)))  # The pools take turns.
        return pool

    def _set_calm(self, is_calm: bool) -> None:
        if self._calm:
            self._calm.cancel()
        self._calm = None
        if is_calm:
            self._calm = self.loop.call_later(_CALM_AFTER_EVICTION, self._end_calm)

    def _end_calm(self) -> None:
        self._calm = None
        self._schedule()


def _set_member(queue: _Queue, pool: Member, is_member: bool) -> None:
    """A pool that is in the queue already keeps its place."""
    if is_member:
        queue[pool] = None
    else:
        queue.pop(pool, None)
