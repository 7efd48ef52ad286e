"""A link that outlives the streams which carry it.

Both ends count the bytes that they receive, and keep what they send until it is confirmed. After a
cut they swap their counts on a new stream, and each sends the rest again. So no byte is lost or
delivered twice. Whoever writes to this link must write whole frames, as receipts go between them.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from .._core.errors import BackendUnavailable, SandboxError, SandboxUnreachable
from .._core.events import log
from .._core.retries import retrying
from .._core.tasks import start_task, until_done, within
from .._guest import framing
from .link import Link

Knock = Callable[[dict[str, Any]], Awaitable[tuple[Link, dict[str, Any], bytes]]]
"""Sends a message through the guest's door. Returns the stream, the answer, and what followed."""

# Other errors of a knock show that the sandbox has ended.
_TRANSIENT = (BackendUnavailable, SandboxUnreachable, TimeoutError)


class ResumableLink(Link):
    _booted = True

    def __init__(self, first: Link, name: str, timeout: float) -> None:
        """A cut may last `timeout` seconds."""
        self._carrier, self._name, self._timeout, self._unread = first, name, timeout, b""
        self.knock: Knock | None = None
        """Until this is set, a cut is the end."""
        self._replay = framing.Replay()
        self._received = self._confirmed = self._repeated = self._attempts = 0
        self._last_progress: tuple[tuple[int, int] | None, float] = None, 0.0
        self._resuming: asyncio.Task[None] | None = None
        self._has_room = asyncio.Event()
        self._is_cut = self._is_closed = False

    @property
    def _is_resuming(self) -> bool:
        return self._is_cut

    async def read(self) -> bytes:
        while not self._is_closed:
            carrier, data, self._unread = self._carrier, self._unread, b""
            data = data or await carrier.read()
            if carrier is not self._carrier:  # The new stream repeats this.
                continue
            if not data:
                await self._recover()
            elif fresh := self._count(data):
                return fresh
        return b""

    def _count(self, data: bytes) -> bytes:
        if self._repeated:
            data, self._repeated = data[self._repeated :], max(0, self._repeated - len(data))
        self._received += len(data)
        if self._received >= self._confirmed + framing.CONFIRM_EVERY:
            self._confirmed = self._received
            self.write(framing.received_frame(self._received))
        return data

    async def _recover(self) -> None:
        cut, self._is_cut = self._carrier, True
        cut.close()
        self._suspect_cut()
        try:
            if resuming := self._resuming:
                await within(self._timeout, lambda: until_done(resuming))
        finally:
            if self._carrier is cut:
                self.close()

    def _suspect_cut(self) -> None:
        if self.knock and not self._is_closed and (not self._resuming or self._resuming.done()):
            self._resuming = start_task(self._resume(self.knock))

    async def _resume(self, knock: Knock) -> None:
        retry = retrying(_TRANSIENT, pause=0.02, longest=1, jitter=0.05)
        try:
            await retry(self._try_to_resume, knock, self._received)
        except SandboxError as error:
            log.debug("The stream of sandbox %s was not resumed: %s", self._name, error)

    async def _try_to_resume(self, knock: Knock, received_at_first: int) -> None:
        if self._received != received_at_first and not self._is_cut:  # It was only slow.
            return
        self._attempts += 1
        async with asyncio.timeout(self._timeout / 2):  # A try may itself be cut in silence.
            link, answer, rest = await knock(
                {"attempt": self._attempts, "received": self._received}
            )
        self._is_dismissed = answer.get("is_dismissed") is True
        received, start, replay = answer.get("received", -1), answer.get("start", -1), self._replay
        is_sound = (
            type(received) is type(start) is int
            and replay.start <= received <= replay.end
            and 0 <= start <= self._received
        )
        if not is_sound or self._is_stuck(received):  # The guest may have given us up, or lie.
            link.close()
            return
        self._carrier.close()
        self._carrier, self._unread, self._repeated = link, rest, self._received - start
        self._is_cut = False
        self._confirm(received)
        if replay.data:
            link.write(bytes(replay.data))
        self._note_resumed()

    def _is_stuck(self, received: int) -> bool:
        """Whether new streams have carried nothing for as long as a cut may last."""
        now, counts = asyncio.get_running_loop().time(), (received, self._received)
        has_all = received == self._replay.end
        if has_all or counts != self._last_progress[0]:
            self._last_progress = None if has_all else counts, now
        return now > self._last_progress[1] + self._timeout

    def _note_resumed(self) -> None:
        log.info("The stream of sandbox %s was cut, and has been resumed.", self._name)

    def _confirm(self, count: int) -> None:
        self._replay.confirm(count)
        self._has_room.set()

    def write(self, data: bytes) -> None:
        if not self._is_closed:
            self._replay.data += data
            if not self._is_cut:
                self._carrier.write(data)

    async def drain(self) -> None:
        await self._carrier.drain()
        while self._replay.is_full:
            self._has_room.clear()
            await self._has_room.wait()

    def close(self) -> None:
        self._is_closed, self._is_cut = True, False
        self._carrier.close()
        self._replay.data.clear()
        self._has_room.set()
        if self._resuming:
            self._resuming.cancel()

    async def _wait_closed(self) -> None:
        if self._resuming and not self._resuming.done():
            await until_done(self._resuming)

    def diagnostics(self) -> str:
        return self._carrier.diagnostics()
