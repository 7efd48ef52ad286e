"""The byte stream that a backend opens into its sandbox, such as a socket or a WebSocket."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress

from .._core.forks import keep_from_forks
from .._core.tasks import start_task
from .._guest.framing import ProtocolError

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
Sink = Callable[[bytes], bool]
"""Takes a piece of a stream, and returns whether it wants more."""

READ_SIZE = 512 * 1024
_KEPT_DIAGNOSTICS = 4096


class Link(ABC):
    """The guest's stdin and stdout. A broken link reads as ended, and never raises."""

    _booted = False
    _is_dismissed = False
    """Whether the guest has said that it has given this harness up."""
    __stderr = b""

    @abstractmethod
    async def read(self) -> bytes:
        """The next bytes from the guest, or b"" at the end."""

    @abstractmethod
    def write(self, data: bytes) -> None:
        """Queue bytes for the guest."""

    @abstractmethod
    async def drain(self) -> None:
        """Wait while much is queued."""

    @abstractmethod
    def close(self) -> None:
        """End the stream at once, and wake whoever waits in `drain`. May be repeated."""

    def _feed_channel(self, sink: Sink) -> Awaitable[None]:
        """Pass all that the guest sends to `sink`, until the stream ends or that returns False."""
        return self.__read_into(sink)

    async def __read_into(self, sink: Sink) -> None:
        while (data := await self.read()) and sink(data):
            pass

    @property
    def _is_resuming(self) -> bool:
        """Whether it is mending a cut, for which it keeps a deadline of its own."""
        return False

    def _suspect_cut(self) -> None:  # noqa: B027
        """The guest has been silent for long, as it is on a stream that was cut without a word."""

    def _confirm(self, count: int) -> None:
        """The guest has received this many bytes."""
        raise ProtocolError("a receipt on a stream that cannot be resumed")

    async def _wait_closed(self) -> None:  # noqa: B027
        """Return once `close` has taken full effect."""

    def diagnostics(self) -> str:
        """What the guest's Python wrote to stderr, to explain a failed start."""
        return self.__stderr.decode(errors="replace")

    def _note_stderr(self, data: bytes) -> None:
        """Keep the end of the guest's stderr, for `diagnostics`."""
        self.__stderr = (self.__stderr + data)[-_KEPT_DIAGNOSTICS:]


class StreamLink(Link):
    """A Link over an asyncio stream pair."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        endpoint = writer.get_extra_info("socket") or writer.get_extra_info("pipe")
        if endpoint is not None and not writer.is_closing():
            keep_from_forks(endpoint.fileno())

    async def read(self) -> bytes:
        try:
            return await self._reader.read(READ_SIZE)
        except OSError:
            return b""

    def write(self, data: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(data)

    async def drain(self) -> None:
        with suppress(OSError):
            await self._writer.drain()

    def close(self) -> None:
        if not self._writer.is_closing():
            self._writer.transport.abort()


class MessageLink(Link):
    """A link over a WebSocket, or any other transport whose messages are sent one by one.

    A subclass implements `read` and `_send`. It passes the guest's stderr to `_note_stderr`.
    """

    def __init__(self, max_message: int) -> None:
        """No message is longer than `max_message` bytes."""
        self._max_message = max_message
        self._queued = bytearray()
        self._has_data, self._has_room = asyncio.Event(), asyncio.Event()
        self._is_closed = False
        self.sending = start_task(self._send_all())
        """The task that ends once the link is closed and its transport is released."""

    @abstractmethod
    async def _send(self, data: bytes) -> None:
        """Send one message to the guest's stdin. An error closes the link."""

    async def _release(self) -> None:
        """Free the transport, once the link is closed."""

    async def _send_all(self) -> None:
        try:
            while await self._has_data.wait() and not self._is_closed:
                message = bytes(self._queued[: self._max_message])
                del self._queued[: self._max_message]
                if not self._queued:
                    self._has_data.clear()
                self._has_room.set()
                await self._send(message)
        finally:
            self.close()
            await self._release()

    def write(self, data: bytes) -> None:
        if not self._is_closed:
            self._queued += data
            self._has_data.set()

    async def drain(self) -> None:
        while len(self._queued) > self._max_message:
            self._has_room.clear()
            await self._has_room.wait()

    def close(self) -> None:
        self._is_closed = True
        self._queued.clear()
        self._has_data.set()
        self._has_room.set()
