"""Carry httpx's requests on pooled connections to an engine, over a socket, TLS or ssh.

httpx's own transport cannot go through ssh. Its pool also looks at every connection for every
request, which is slow when a thousand sandboxes start at once.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

import httpcore
import httpx

from .._channel.link import Streams
from .._core.forks import keep_from_forks
from .._core.tasks import cancel_all, on_failure
from .._kit.clients import SharedClient
from .endpoint import Endpoint

with suppress(ImportError):  # The first request would import this, where no fork waits for it.
    import anyio._backends._asyncio  # noqa: F401

ORIGIN = "http://docker"

_MOST_IDLE = 16
# A firewall may drop an idle connection in silence, so one that is older than this is not used.
_KEEP_ALIVE = 30.0


class _Connection(httpcore.AsyncNetworkStream):
    def __init__(self, streams: Streams) -> None:
        self.reader, self.writer = streams
        self.http = httpcore.AsyncHTTP11Connection(httpcore.URL(ORIGIN).origin, self, _KEEP_ALIVE)
        self.is_answered = self._is_upgrade = False
        if (own := self.writer.get_extra_info("socket")) and not self.writer.is_closing():
            keep_from_forks(own.fileno())

    async def send(self, request: httpx.Request) -> httpcore.Response:
        self.is_answered, self._is_upgrade = False, "upgrade" in request.headers
        async with on_failure(self.close):
            return await self.http.handle_async_request(
                httpcore.Request(
                    request.method,
                    ORIGIN,
                    headers=request.headers.raw,
                    content=request.stream,
                    extensions=request.extensions,
                )
            )

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        data = b""
        if self._is_upgrade and not self.is_answered:  # What follows the head is the raw stream's.
            with suppress(asyncio.IncompleteReadError, asyncio.LimitOverrunError):
                data = await self.reader.readuntil(b"\r\n\r\n")
        data = data or await self.reader.read(max_bytes)
        if not data and not self.is_answered:
            raise ConnectionResetError("it closed the connection")
        self.is_answered = True
        return data

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        if buffer:
            self.writer.write(buffer)
            await self.writer.drain()

    async def aclose(self) -> None:
        self.close()

    def close(self) -> None:
        if not self.writer.is_closing():
            self.writer.transport.abort()

    def get_extra_info(self, info: str) -> bool:
        """httpcore asks this of an idle connection, to learn whether the engine has closed it."""
        return info == "is_readable" and (self.reader.at_eof() or self.writer.is_closing())


class _Body(httpx.AsyncByteStream):
    def __init__(self, transport: Transport, connection: _Connection, reply: httpcore.Response):
        self._transport, self._connection, self._reply = transport, connection, reply

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._reply.aiter_stream():
            yield chunk

    async def aclose(self) -> None:
        try:
            await self._reply.aclose()
        finally:
            self._transport._put_back(self._connection)


class Transport(SharedClient[Endpoint], httpx.AsyncBaseTransport):
    """It keeps connections for as long as it has users and its event loop runs.

    A request with the extension "repeatable" gets a used connection, and is sent again on a new
    one if the engine has closed that. Any other gets a new one, so that it is sent only once.
    A response of status 101 has the raw connection, now the caller's, as the extension "streams".
    """

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._endpoint = endpoint
        self._idle: list[_Connection] = []

    async def _open(self) -> None:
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
            connection = _Connection(await self._endpoint.dial())
        except (OSError, ValueError) as error:
            if used:
                raise
            raise httpx.ConnectError(str(error)) from error
        return await self._send(connection, request)

    async def _send(self, connection: _Connection, request: httpx.Request) -> httpx.Response:
        reply = await connection.send(request)
        if reply.status == httpx.codes.SWITCHING_PROTOCOLS:
            streams = connection.reader, connection.writer
            return httpx.Response(reply.status, extensions={"streams": streams})
        body = _Body(self, connection, reply)
        return httpx.Response(reply.status, headers=reply.headers, stream=body)

    def _take(self) -> _Connection | None:
        while self._idle:
            if not (connection := self._idle.pop()).http.has_expired():
                return connection
            connection.close()
        return None

    def _put_back(self, connection: _Connection) -> None:
        if not self._life.done() and len(self._idle) < _MOST_IDLE and connection.http.is_idle():
            self._idle.append(connection)
        else:
            connection.close()

    def _close_idle(self, _: object) -> None:
        self._stop_sharing()
        while self._idle:
            self._idle.pop().close()
