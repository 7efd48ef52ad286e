"""Sharing out one sandbox's connections, so that no stuck host or client holds up another."""

from __future__ import annotations

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator, Hashable, Iterator
from contextlib import asynccontextmanager, contextmanager

# Each takes one of the harness's descriptors, so a sandbox may have only so many.
MAX_OUTBOUND = 256
# When those are taken, a destination may still have this many, up to a second limit.
RESERVED_EACH = 4
MAX_WITH_RESERVED = 384
# Each takes two of the guest's descriptors, and a window of the harness's memory.
MAX_CLIENTS = 768


class OutboundSlots:
    """Destinations take turns, and each one's connections go in order."""

    def __init__(self) -> None:
        self._open: Counter[Hashable] = Counter()
        self._total = 0
        self._waiting: dict[Hashable, deque[asyncio.Future[None]]] = {}

    @asynccontextmanager
    async def take(self, destination: Hashable) -> AsyncIterator[None]:
        turn = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(destination, deque()).append(turn)
        self._hand_out()
        try:
            await asyncio.shield(turn)
            yield
        finally:
            if turn.done():
                self._total -= 1
                self._open -= Counter([destination])
                self._hand_out()
            else:
                self._waiting[destination].remove(turn)
                if not self._waiting[destination]:
                    del self._waiting[destination]

    def _has_room(self, destination: Hashable) -> bool:
        is_reserved = self._open[destination] < RESERVED_EACH
        return self._total < (MAX_WITH_RESERVED if is_reserved else MAX_OUTBOUND)

    def _hand_out(self) -> None:
        while (destination := next(filter(self._has_room, self._waiting), None)) is not None:
            queue = self._waiting.pop(destination)
            queue.popleft().set_result(None)
            self._open[destination] += 1
            self._total += 1
            if queue:
                self._waiting[destination] = queue


class Clients:
    """Past the limit, the client that has been without a server for longest is dropped."""

    def __init__(self) -> None:
        self._all: set[asyncio.Task[object]] = set()
        self._unserved: dict[asyncio.Task[object], None] = {}

    def admit(self, task: asyncio.Task[object]) -> None:
        self._all.add(task)
        self._unserved[task] = None
        task.add_done_callback(self._forget)
        if len(self._all) > MAX_CLIENTS:
            oldest = next(iter(self._unserved))
            self._forget(oldest)
            oldest.cancel()

    def _forget(self, task: asyncio.Task[object]) -> None:
        self._all.discard(task)
        self._unserved.pop(task, None)

    @contextmanager
    def served(self) -> Iterator[None]:
        """The calling task's client has a server meanwhile."""
        task = asyncio.current_task()
        assert task
        self._unserved.pop(task, None)
        try:
            yield
        finally:
            if task in self._all:
                self._unserved[task] = None
