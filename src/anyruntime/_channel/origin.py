"""The harness's connections to the origin of a `reach_url` endpoint.

Requests go straight to httpx's transport. Its client would log each URL, keep cookies and add
headers of its own.
"""

from __future__ import annotations

import asyncio
import os
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import lru_cache, partial
from typing import Any, Self

import httpcore
import httpx

from .._core.endpoint import authority
from .._core.errors import ConfigError
from .._core.tasks import shared, uninterrupted
from .._core.threads import in_thread
from .._core.urls import UrlRequest
from .._guest.framing import CHUNK
from .rewriting import NotForwarded, Outgoing
from .sockets import Socket
from .upstream import Upstream, UpstreamFailed

# Nothing else has a deadline, since a model may think for a long time.
_TIMEOUTS = {"connect": 30.0}
# A NAT forgets a connection that is silent for minutes, unless the kernel probes it.
_PROBE_AFTER = 60
_IDLE_OPTION = getattr(socket, "TCP_KEEPIDLE", None) or getattr(socket, "TCP_KEEPALIVE", 0)


@lru_cache(maxsize=4)
def _tls_context(*variables: str | None) -> ssl.SSLContext:
    """OpenSSL reads SSL_CERT_FILE and SSL_CERT_DIR itself. Their values are the cache's key."""
    return ssl.create_default_context()


class _BodyLeftToUs(httpx.AsyncByteStream):
    """httpcore sends a whole body before it reads, unless a write fails. So we feign that."""

    def __init__(self) -> None:
        self.is_due = asyncio.Event()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        yield b""
        self.is_due.set()
        raise httpcore.WriteError


class Origin:
    """How the harness gets to one origin."""

    def __init__(self, to: UrlRequest, tls: ssl.SSLContext, proxy: Upstream | None) -> None:
        self.to, self._tls, self._proxy = to, tls, proxy

    @classmethod
    async def of(cls, to: UrlRequest) -> Self:
        """Read the harness's settings. Nothing is dialled yet."""
        try:
            proxy = Upstream.find(to.host, to.port, is_plain=not to.needs_tls)
        except UpstreamFailed as fault:
            raise ConfigError(f"reach_url() cannot go out: {fault}. Correct or unset it.") from None
        trust = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
        tls = await shared((_tls_context, trust), partial(in_thread, _tls_context, *trust))
        return cls(to, tls, proxy)

    def connection(self) -> OriginConnection:
        proxy = None
        if via := self._proxy:
            url = f"{'https' if via.needs_tls else 'http'}://{authority(via.host, via.port)}"
            tls = self._tls if via.needs_tls else None
            proxy = httpx.Proxy(url, headers=via.headers, ssl_context=tls)
        transport = httpx.AsyncHTTPTransport(verify=self._tls, proxy=proxy)
        return OriginConnection(transport, is_read_by_proxy=bool(via) and not self.to.needs_tls)


class OriginConnection:
    """It carries one client's requests in turn, and dials again if the origin has hung up."""

    def __init__(self, transport: httpx.AsyncHTTPTransport, is_read_by_proxy: bool) -> None:
        self._transport, self._is_read_by_proxy = transport, is_read_by_proxy
        self._stream: httpcore.AsyncNetworkStream | None = None
        self._body = _BodyLeftToUs()

    async def send_body(self, pieces: AsyncIterator[bytes], is_chunked: bool) -> None:
        """Call this beside `send`, since an origin may answer before it has read the whole body."""
        await self._body.is_due.wait()
        assert self._stream
        with suppress(httpcore.NetworkError, ssl.SSLError):  # Its answer may still say why.
            async for data in pieces:
                await self._stream.write(
                    b"%x\r\n%b\r\n" % (len(data), data) if is_chunked else data
                )
            await self._stream.write(b"0\r\n\r\n" * is_chunked)

    @asynccontextmanager
    async def send(self, head: Outgoing) -> AsyncIterator[httpx.Response]:
        """Yield the response before its body is read. Raises NotForwarded.

        A request that has a body must be the connection's last.
        """
        extensions = {"timeout": _TIMEOUTS, "trace": self._trace}
        body = self._body if head.has_body else httpx.ByteStream(b"")
        request = httpx.Request(
            head.method, head.url, headers=head.headers, stream=body, extensions=extensions
        )
        try:
            response = await self._transport.handle_async_request(request)
        except (httpx.TransportError, OSError) as error:
            raise NotForwarded(502, f"The origin gave no answer: {_cause(error)}") from None
        try:
            status = response.status_code
            if self._is_read_by_proxy and Upstream.may_quote(status, response.headers.raw):
                raise NotForwarded(502, f"The harness's own proxy answered {status}")
            yield response
        finally:
            await uninterrupted(response.aclose())

    async def _trace(self, event: str, details: dict[str, Any]) -> None:
        if event.endswith(".connect_tcp.complete"):
            self._stream = stream = details["return_value"]
            with suppress(OSError):  # The origin may have left already.
                dialled = stream.get_extra_info("socket")
                dialled.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                dialled.setsockopt(socket.IPPROTO_TCP, _IDLE_OPTION, _PROBE_AFTER)
        elif event.endswith(".start_tls.complete"):
            self._stream = details["return_value"]
        # httpcore logs these next, and an answer's head or an error may quote the request.
        if not event.endswith(".started"):
            details.clear()

    async def aclose(self) -> None:
        await uninterrupted(self._close())

    async def _close(self) -> None:
        await self._transport.aclose()
        if self._stream:  # httpx forgets a connection whose TLS handshake was cancelled.
            await self._stream.aclose()


def _cause(error: BaseException) -> str:
    """The text of most errors may quote what was sent or received, so only a type is named."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLCertVerificationError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return f"its certificate was not accepted ({cause.verify_message.rstrip('.')})"
    return type(error).__name__


class UpgradedSocket(Socket):
    """The connection of a response with the status 101. Closing the response closes it."""

    def __init__(self, response: httpx.Response) -> None:
        self._stream: httpcore.AsyncNetworkStream = response.extensions["network_stream"]

    async def read(self) -> bytes:
        try:
            return await self._stream.read(CHUNK)
        except httpcore.NetworkError:
            raise ConnectionResetError from None

    async def write(self, data: bytes) -> None:
        try:
            await self._stream.write(data)
        except httpcore.NetworkError:
            raise BrokenPipeError from None

    async def write_end(self) -> None:
        """A WebSocket ends with a frame of its own, so it needs no half-close."""

    async def wait_closed(self) -> None:
        """A write returns once the kernel has its data."""
