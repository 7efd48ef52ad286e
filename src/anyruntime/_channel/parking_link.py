"""A resumable link that closes its stream while nothing moves, as streams can be scarce."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

from .._core.tasks import start_task, until_done
from .link import Link
from .resumable_link import ResumableLink


class ParkingLink(ResumableLink):
    """It is parked until something is written, or `wait_for_news` has returned or raised."""

    def __init__(
        self,
        first: Link,
        name: str,
        timeout: float,
        *,
        quiet: float,
        may_park: Callable[[], bool],
        wait_for_news: Callable[[int, int], Awaitable[None]],
    ) -> None:
        """It parks after `quiet` seconds. `wait_for_news` gets the `counts`."""
        super().__init__(first, name, timeout)
        self._quiet, self._may_park, self._wait_for_news = quiet, may_park, wait_for_news
        self._loop = asyncio.get_running_loop()
        self._last_traffic = self._loop.time()
        self._timer = self._loop.call_later(quiet, self._park_if_quiet)
        self._is_parked = self._was_parked = False
        self._waiting: asyncio.Task[None] | None = None

    @property
    def counts(self) -> tuple[int, int]:
        """How many bytes it has received, and how many it has sent."""
        return self._received, self._replay.end

    def _park_if_quiet(self) -> None:
        left = self._last_traffic + self._quiet - self._loop.time()
        if left <= 0 and self.knock and not self._is_cut and self._may_park():
            self._is_parked = self._was_parked = self._is_cut = True
            self._carrier.close()  # The reader finds its end, and comes to `_recover`.
        else:
            self._timer = self._loop.call_later(
                left if left > 0 else self._quiet, self._park_if_quiet
            )

    async def _recover(self) -> None:
        self._timer.cancel()
        if self._is_parked and not self._is_closed:
            self._waiting = start_task(self._wait())
            await until_done(self._waiting)
        self._is_parked = False
        await super()._recover()
        if not self._is_closed:
            self._last_traffic = self._loop.time()
            self._timer = self._loop.call_later(self._quiet, self._park_if_quiet)

    def _note_resumed(self) -> None:
        if not self._was_parked:
            super()._note_resumed()
        self._was_parked = False

    async def _wait(self) -> None:
        await self._wait_for_news(*self.counts)

    def _wake(self) -> None:
        self._last_traffic, self._is_parked = self._loop.time(), False
        if self._waiting and not self._waiting.cancelling():
            self._waiting.cancel()

    def _count(self, data: bytes) -> bytes:
        self._wake()
        return super()._count(data)

    def write(self, data: bytes) -> None:
        self._wake()
        super().write(data)

    def close(self) -> None:
        self._timer.cancel()
        self._wake()
        super().close()

    async def _wait_closed(self) -> None:
        if self._waiting and not self._waiting.done():
            await until_done(self._waiting)
        await super()._wait_closed()
