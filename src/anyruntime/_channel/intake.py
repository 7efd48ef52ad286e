"""Reading a socket's data as it arrived. A StreamReader copies it into its buffer and out again."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

Sink = Callable[[bytes], bool]
"""Takes a piece of a stream, and returns whether it wants more."""

# Reading pauses while this many pieces wait, of which each has up to 256 KiB.
_MOST_WAITING = 4


class Intake(asyncio.Protocol):
    """Takes a transport's data from now on. Its stream pair still hears of everything else."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._of_streams = transport, transport.get_protocol()
        self._pieces: list[bytes] = []
        self._has_ended = False
        self._sink: Sink | None = None
        self._waiter: asyncio.Future[None] | None = None
        transport.set_protocol(self)

    @classmethod
    def taking_over(
        cls, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> Intake | None:
        """Return None unless the two share an open transport. The reader must hold no data."""
        transport = getattr(reader, "_transport", None)  # It has no public name.
        if transport is not writer.transport or writer.is_closing() or reader.at_eof():
            return None
        return cls(transport)  # type: ignore[arg-type]

    async def read(self) -> bytes:
        """Return the next piece, or b"" at the end."""
        while not self._pieces:
            if self._has_ended:
                return b""
            await self._new_waiter()
        if len(self._pieces) == _MOST_WAITING and not self._transport.is_closing():
            self._transport.resume_reading()
        return self._pieces.pop(0)

    async def read_into(self, sink: Sink) -> None:
        """Call `sink` as each piece arrives, a turn of the event loop sooner than a task could."""
        while self._pieces:
            if not sink(await self.read()):
                return
        if not self._has_ended:
            self._sink = sink
            try:
                await self._new_waiter()
            finally:
                self._sink = None

    def _new_waiter(self) -> asyncio.Future[None]:
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def _wake(self, error: Exception | None = None) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter and not waiter.done():
            waiter.set_exception(error) if error else waiter.set_result(None)

    def data_received(self, data: bytes) -> None:
        if self._sink and self._waiter and not self._waiter.done():
            try:
                if not self._sink(data):
                    self._wake()
            except Exception as error:
                self._wake(error)
            return
        self._pieces.append(data)
        self._wake()
        if len(self._pieces) == _MOST_WAITING:
            self._transport.pause_reading()

    def eof_received(self) -> bool | None:
        self._end()
        return self._of_streams.eof_received()  # type: ignore[attr-defined,no-any-return]

    def connection_lost(self, exc: Exception | None) -> None:
        self._end()
        self._of_streams.connection_lost(exc)

    def pause_writing(self) -> None:
        self._of_streams.pause_writing()

    def resume_writing(self) -> None:
        self._of_streams.resume_writing()

    def _end(self) -> None:
        self._has_ended = True
        self._wake()
