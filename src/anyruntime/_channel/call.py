"""The harness's side of one stream."""

from __future__ import annotations

import asyncio
import copy
import io
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from .._core.errors import SandboxError
from .._guest import framing
from .._guest.framing import ProtocolError
from .link import Link

# A cancelled caller waits this long for the guest to confirm that the work has ended.
_CANCEL_WAIT = 5.0
# Larger frames save no more time, and other calls wait behind each.
_LARGEST_FRAME = 4 * framing.CHUNK


class Refused(Exception):
    """The guest answered with an error, which the caller translates."""

    def __init__(self, message: dict[str, Any]) -> None:
        self.message = message


class Receiver:
    """Takes a substream's data, which goes to `sink` at once, or else waits for `read`."""

    def __init__(
        self,
        sink: Callable[[memoryview], object] | None = None,
        window: int | None = None,
        can_end: bool = False,
    ) -> None:
        """With `can_end`, the substream may end before the call does."""
        self.sink, self.can_end, self.has_ended = sink, can_end, False
        self.buffer = io.BytesIO()  # Its value takes no copy.
        default = framing.BULK_WINDOW if sink else framing.INITIAL_CREDIT
        self.window = framing.Window(window or default)


class Sender:
    """Queues the frames of all calls, which leave together at the next flush."""

    def __init__(self, link: Link) -> None:
        self._link, self.is_open = link, True
        self._outgoing: list[bytes] = []

    def queue(self, frame: bytes) -> None:
        self._outgoing.append(frame)

    def flush(self) -> None:
        if self._outgoing and self.is_open:
            self._link.write(b"".join(self._outgoing))
        self._outgoing.clear()

    async def drain(self) -> None:
        self.flush()
        await self._link.drain()


class Call:
    def __init__(
        self,
        sender: Sender,
        stream: int,
        receivers: Mapping[int, Receiver],
        cancel: Callable[[int], None],
    ) -> None:
        self._sender, self.stream, self._cancel = sender, stream, cancel
        self.started = False
        self.done = False
        self.answer: dict[str, Any] | None = None
        self._error: Exception | None = None
        self._receivers = receivers
        self._credit = {
            framing.STDIN: framing.INITIAL_CREDIT,
            framing.SCRIPT: framing.INITIAL_CREDIT,
        }
        self._unwanted: set[int] = set()
        self._changed = asyncio.Event()

    def on_frame(self, kind: int, substream: int, payload: memoryview) -> None:
        receiver = self._receivers.get(substream)
        if kind == framing.DATA and payload and receiver and not receiver.has_ended:
            receiver.window.receive(len(payload), framing.EXIT_ALLOWANCE)
            if receiver.sink:
                receiver.sink(payload)
                self._consumed(substream, len(payload))
                return
            receiver.buffer.write(payload)
        elif kind == framing.RESULT:
            self.answer, self.done = framing.parse_message(payload), True
        elif kind == framing.ERROR:
            self._error, self.done = Refused(framing.parse_message(payload)), True
        elif kind == framing.CREDIT and substream in self._credit:
            self._credit[substream] += framing.parse_credit(payload)
            if self._credit[substream] > framing.BULK_WINDOW:
                raise ProtocolError("more credit than a window holds")
        elif kind == framing.END and substream in self._credit and substream not in self._unwanted:
            self._unwanted.add(substream)
        elif kind == framing.END and receiver and receiver.can_end and not receiver.has_ended:
            receiver.has_ended = True
        elif kind == framing.STARTED and not self.started:
            self.started = True
        else:
            raise ProtocolError("a frame that makes no sense for its call")
        self._changed.set()

    def on_failure(self, error: SandboxError) -> None:
        self._error, self.done = error, True
        self._changed.set()

    async def send(self, substream: int, data: bytes, end: bool = False) -> bool:
        """Send as credit allows. Returns False if the guest wants no more."""
        rest = memoryview(data)
        while not self.done and substream not in self._unwanted:
            if size := min(len(rest), self._credit[substream], _LARGEST_FRAME):
                self._sender.queue(framing.frame(self.stream, framing.DATA, substream, rest[:size]))
                self._credit[substream] -= size
                rest = rest[size:]
            if not rest:
                if end:
                    self._sender.queue(framing.frame(self.stream, framing.END, substream))
                await self._sender.drain()
                return True
            await (self._sender.drain() if size else self._next_change())
        return False

    async def read(self, substream: int) -> bytes:
        """Return the data that has arrived, or b"" once the substream or call has ended well."""
        receiver = self._receivers[substream]
        while not receiver.buffer.tell() and not self.done and not receiver.has_ended:
            await self._next_change()
        if not receiver.buffer.tell() and not receiver.has_ended:
            await self.result()
        data, receiver.buffer = receiver.buffer.getvalue(), io.BytesIO()
        self._consumed(substream, len(data))
        self._sender.flush()
        return data

    async def wait_until_started(self) -> None:
        while not self.started and not self.done:
            await self._next_change()
        if not self.started:
            await self.result()

    async def result(self) -> dict[str, Any]:
        while not self.done:
            await self._next_change()
        if self._error:
            raise self._error if isinstance(self._error, Refused) else copy.copy(self._error)
        assert self.answer is not None
        return self.answer

    def cancel(self) -> None:
        if not self.done:
            self._cancel(self.stream)

    async def settle(self) -> None:
        """Wait, but not for long, until the guest has ended the call one way or another."""
        with suppress(TimeoutError, Refused, SandboxError):
            async with asyncio.timeout(_CANCEL_WAIT):
                await self.result()

    def _consumed(self, substream: int, size: int) -> None:
        if not self.done and (credit := self._receivers[substream].window.consume(size)):
            self._sender.queue(framing.credit_frame(self.stream, substream, credit))

    async def _next_change(self) -> None:
        self._sender.flush()
        self._changed.clear()
        await self._changed.wait()
