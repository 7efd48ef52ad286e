"""Carry httpx's requests on pooled connections to an engine, over a socket, TLS or ssh.

httpx's own transport cannot go through ssh. Its pool also looks at every connection for every
request, which is slow when a thousand sandboxes start at once. So this one is written on h11,
which httpx's transport also uses.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress

import h11
import httpx

from .._channel.link import READ_SIZE, Streams
from .._core.forks import keep_from_forks
from .._core.tasks import cancel_all, on_failure
from .._kit.clients import SharedClient
from .endpoint import Endpoint

_MOST_IDLE = 16
_LONGEST_HEAD = 100 * 1024
# A firewall may drop an idle connection in silence, so one that is older than this is not used.
_KEEP_ALIVE = 30.0


class _Connection:
    def __init__(self, streams: Streams) -> None:
        self.reader, self.writer = streams
        self._http = h11.Connection(h11.CLIENT, _LONGEST_HEAD)
        self._idle_since = 0.0
        self.is_answered = False
        if (own := self.writer.get_extra_info("socket")) and not self.writer.is_closing():
            keep_from_forks(own.fileno())

    async def send(self, request: httpx.Request) -> h11.Response | h11.InformationalResponse:
        """Send a request, and return the head of its response."""
        target, headers = request.extensions["target"], request.headers.raw
        assert isinstance(request.stream, httpx.AsyncByteStream)
        self.is_answered = False
        async with on_failure(self.close):
            await self._write(h11.Request(method=request.method, target=target, headers=headers))
            async for chunk in request.stream:
                await self._write(h11.Data(chunk))
            await self._write(h11.EndOfMessage())
            while self._http.their_state is h11.SEND_RESPONSE:  # An interim answer leaves it so.
                head = await self.receive(stop_at_head="upgrade" in request.headers)
        assert isinstance(head, h11.Response | h11.InformationalResponse)
        return head

    async def _write(self, event: h11.Event) -> None:
        if data := self._http.send(event):
            self.writer.write(data)
            await self.writer.drain()

    async def receive(self, stop_at_head: bool = False) -> object:
        """Return h11's next event. With `stop_at_head`, what follows a head stays in the reader."""
        while (event := self._http.next_event()) is h11.NEED_DATA:
            data = b""
            if stop_at_head:
                with suppress(asyncio.IncompleteReadError, asyncio.LimitOverrunError):
                    data = await self.reader.readuntil(b"\r\n\r\n")
            data = data or await self.reader.read(READ_SIZE)
            if not data and self._http.their_state is h11.SEND_RESPONSE:
                raise ConnectionResetError("it closed the connection")
            self.is_answered = True
            self._http.receive_data(data)
        return event

    def become_idle(self) -> bool:
        """Get ready for another request, or return False if the last one has ruled that out."""
        if is_done := set(self._http.states.values()) == {h11.DONE}:
            self._http.start_next_cycle()
            self._idle_since = time.monotonic()
        return is_done

    def has_expired(self) -> bool:
        # Bytes that nobody asked for would pass for the next answer. A reader has no public peek.
        has_stray_bytes = any((self._http.trailing_data[0], self.reader._buffer))  # type: ignore[attr-defined]
        is_old = time.monotonic() - self._idle_since > _KEEP_ALIVE
        return has_stray_bytes or is_old or self.reader.at_eof() or self.writer.is_closing()

    def close(self) -> None:
        if not self.writer.is_closing():
            self.writer.transport.abort()


class _Body(httpx.AsyncByteStream):
    def __init__(self, transport: Transport, connection: _Connection) -> None:
        self._transport, self._connection = transport, connection

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while isinstance(event := await self._connection.receive(), h11.Data):
            yield bytes(event.data)

    async def aclose(self) -> None:
        self._transport._put_back(self._connection)


class Transport(SharedClient[Endpoint], httpx.AsyncBaseTransport):
    """It keeps connections for as long as it has users and its event loop runs.

    A request with the extension "repeatable" gets a used connection, and is sent again on a new
    one if the engine has closed that. Any other gets a new one, so that it is sent only once.
    A response of status 101 has the raw connection, now the caller's, as the extension "streams".
    """

    async def _open(self) -> None:
        self._idle: list[_Connection] = []
        self._life = asyncio.create_task(asyncio.Event().wait())  # A loop that ends cancels it.
        self._life.add_done_callback(self._close_idle)

    async def _close(self) -> None:
        if self._life.get_loop() is asyncio.get_running_loop():
            await cancel_all([self._life])

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        """Send a request. httpx.ConnectError, raised from the cause, means nothing was sent."""
        used = self._take() if request.extensions.get("repeatable") else None
        if used:
            try:
                response = await self._send(used, request)
                if response.status_code != httpx.codes.REQUEST_TIMEOUT:
                    return response
                used.close()  # A proxy sent that while the connection was idle.
                await response.aclose()
            except OSError:
                if used.is_answered:
                    raise
        try:
            connection = _Connection(await self.key.dial())
        except (OSError, ValueError) as error:
            if used:
                raise
            raise httpx.ConnectError(str(error)) from error
        return await self._send(connection, request)

    async def _send(self, connection: _Connection, request: httpx.Request) -> httpx.Response:
        head = await connection.send(request)
        if head.status_code == httpx.codes.SWITCHING_PROTOCOLS:
            streams = connection.reader, connection.writer
            return httpx.Response(head.status_code, extensions={"streams": streams})
        body = _Body(self, connection)
        return httpx.Response(head.status_code, headers=head.headers.raw_items(), stream=body)

    def _take(self) -> _Connection | None:
        while self._idle:
            if not (connection := self._idle.pop()).has_expired():
                return connection
            connection.close()
        return None

    def _put_back(self, connection: _Connection) -> None:
        if not self._life.done() and len(self._idle) < _MOST_IDLE and connection.become_idle():
            self._idle.append(connection)
        else:
            connection.close()

    def _close_idle(self, _: object) -> None:
        self._stop_sharing()
        self.drop_idle()

    def drop_idle(self) -> None:
        while self._idle:
            self._idle.pop().close()
