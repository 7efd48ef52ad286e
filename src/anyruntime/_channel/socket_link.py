"""A link that reads and writes its socket itself.

asyncio's streams would copy each piece twice, and wake a task for it. They would also be a fifth of
the objects that a sandbox holds, all of which the garbage collector visits.
"""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Awaitable
from contextlib import suppress

from .._core.forks import keep_from_forks
from .link import Link, Sink

_PIECE = 256 * 1024
# `drain` waits while more than this many bytes are queued.
_MOST_UNSENT = 64 * 1024


class SocketLink(Link):
    """A Link over a connected socket, which it closes."""

    __sink: Sink | None = None
    __listening: asyncio.Future[None] | None = None
    __has_room: asyncio.Event | None = None

    def __init__(self, connected: socket.socket) -> None:
        self.__socket, self.__loop = connected, asyncio.get_running_loop()
        self.__unsent = bytearray()
        connected.setblocking(False)
        keep_from_forks(connected.fileno())

    async def read(self) -> bytes:
        data = None
        while data is None:
            await self.__listen(None)  # Always, or a peer that floods us could hold the event loop.
            data = self.__receive()
        return data

    def _feed_channel(self, sink: Sink) -> Awaitable[None]:
        changes_data = getattr(self.read, "__func__", None) is not SocketLink.read
        # uvloop calls a reader only once after a reset, so the end would hide behind the last data.
        if changes_data or not isinstance(self.__loop, asyncio.BaseEventLoop):
            return super()._feed_channel(sink)
        return self.__listen(sink)

    def __listen(self, sink: Sink | None) -> asyncio.Future[None]:
        """The future is done once `sink` has had its last piece. With no sink, once data waits."""
        if self.__listening and not self.__listening.done():
            raise RuntimeError("Another task is already reading from this link.")
        self.__sink, self.__listening = sink, (listening := self.__loop.create_future())
        if self.__is_closed:
            self.__stop_listening()
        else:
            self.__loop.add_reader(self.__socket.fileno(), self.__on_readable)
        return listening

    def __on_readable(self) -> None:
        assert self.__listening
        try:
            if self.__sink and not self.__listening.cancelled():
                data = self.__receive()
                if data is None or (data and self.__sink(data)):
                    return
        except Exception as error:
            self.__stop_listening(error)
        else:
            self.__stop_listening()

    def __stop_listening(self, error: Exception | None = None) -> None:
        listening, self.__listening, self.__sink = self.__listening, None, None
        if listening and not self.__is_closed:
            self.__loop.remove_reader(self.__socket.fileno())
        if listening and not listening.done():
            listening.set_exception(error) if error else listening.set_result(None)

    def __receive(self) -> bytes | None:
        try:
            return self.__socket.recv(_PIECE)
        except BlockingIOError:
            return None
        except OSError:
            return b""

    def write(self, data: bytes) -> None:
        if self.__unsent:
            self.__unsent += data
        elif (sent := self.__send(data)) < len(data):
            self.__unsent += memoryview(data)[sent:]
            self.__loop.add_writer(self.__socket.fileno(), self.__on_writable)

    def __on_writable(self) -> None:
        del self.__unsent[: self.__send(self.__unsent)]
        if not self.__unsent:
            self.__loop.remove_writer(self.__socket.fileno())
        if len(self.__unsent) <= _MOST_UNSENT:
            self.__wake_writers()

    def __send(self, data: bytes | bytearray) -> int:
        """Return how many bytes are dealt with. A socket that fails takes all, and then ends."""
        try:
            return self.__socket.send(data)
        except BlockingIOError:
            return 0
        except OSError:
            with suppress(OSError):  # The peer's last words can still be read.
                self.__socket.shutdown(socket.SHUT_RDWR)
            return len(data)

    async def drain(self) -> None:
        if len(self.__unsent) > _MOST_UNSENT:
            self.__has_room = self.__has_room or asyncio.Event()
            await self.__has_room.wait()

    def __wake_writers(self) -> None:
        if self.__has_room:
            self.__has_room.set()
            self.__has_room = None

    @property
    def __is_closed(self) -> bool:
        return self.__socket.fileno() < 0

    def close(self) -> None:
        with self.__socket:
            if self.__unsent:
                self.__loop.remove_writer(self.__socket.fileno())
                self.__unsent.clear()
            self.__stop_listening()
            self.__wake_writers()
