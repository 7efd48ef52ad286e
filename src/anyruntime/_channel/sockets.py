"""The ends of a relayed connection, with TLS or without. They look alike, so they can be joined."""

from __future__ import annotations

import asyncio
import socket
import ssl
import struct
from contextlib import suppress
from functools import cache
from typing import Any, Protocol

from .._core.errors import SandboxError
from .._core.tasks import cancel_all, mark_retrieved, on_failure
from .._core.threads import in_thread
from .._guest.framing import CHUNK, LARGEST_READ, STDIN, STDOUT
from .call import Call, Receiver, Refused
from .channel import Channel

_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
_tls_context = cache(ssl.create_default_context)


class Socket(Protocol):
    """A connection that breaks raises OSError. Whoever opened the innermost one closes it."""

    async def read(self) -> bytes:
        """The next bytes, or b"" once the peer has closed its half."""

    async def write(self, data: bytes) -> None: ...

    async def write_end(self) -> None: ...

    async def wait_closed(self) -> None:
        """Wait until closing would lose nothing that was written."""


class GuestSocket(Socket):
    """A connection inside the sandbox."""

    def __init__(self, channel: Channel, call: Call, is_activity: bool) -> None:
        self._channel, self._call, self._is_activity = channel, call, is_activity

    @classmethod
    async def open(
        cls, channel: Channel, request: dict[str, Any], window: int | None = None
    ) -> GuestSocket:
        """Wait for a `connect` or an `accept`. Raises OSError, or what ended the channel."""
        call = channel.open(
            request, {STDOUT: Receiver(window=window, can_end=True)}, is_activity=False
        )
        try:
            async with on_failure(call.cancel):
                await call.wait_until_started()
        except Refused:
            raise ConnectionRefusedError from None
        return cls(channel, call, is_activity=request.get("keeps_awake", False))

    async def read(self) -> bytes:
        try:
            data = await self._call.read(STDOUT)
        except (Refused, SandboxError):
            raise ConnectionResetError from None
        self._note_traffic()
        return data

    def _note_traffic(self) -> None:
        if self._is_activity:
            self._channel.note_activity()

    async def write(self, data: bytes) -> None:
        self._note_traffic()
        if not await self._call.send(STDIN, data):
            raise BrokenPipeError

    async def write_end(self) -> None:
        await self._call.send(STDIN, b"", end=True)

    async def wait_closed(self) -> None:
        with suppress(Refused, SandboxError):
            await self._call.result()

    async def wait_broken(self) -> None:
        """Wait until the peer has reset the connection, or has closed both of its halves."""
        with suppress(Refused, SandboxError):
            await self._call.result()
            await asyncio.Event().wait()

    def close(self) -> None:
        self._call.cancel()


class HarnessSocket(Socket):
    """A connection of the harness's. It has no buffer beyond the kernel's."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket, self._loop = connected, asyncio.get_running_loop()
        self._has_written_all = self._was_reset = False
        connected.setblocking(False)
        with suppress(OSError):  # The peer may have left already.
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @classmethod
    async def dial(cls, address: str, port: int) -> HarnessSocket:
        """`address` is numeric, so that nothing is looked up."""
        dialling = cls(socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET))
        async with on_failure(dialling.close):
            await dialling._loop.sock_connect(dialling._socket, (address, port))
        return dialling

    async def read(self) -> bytes:
        data = await self._loop.sock_recv(self._socket, LARGEST_READ)
        if len(data) >= CHUNK:  # sock_recv never yields to a peer that keeps up.
            await asyncio.sleep(0)
        if not data and self._was_reset:  # The kernel reports it once, and a write was told.
            raise ConnectionResetError
        return data

    async def write(self, data: bytes) -> None:
        try:
            await self._loop.sock_sendall(self._socket, data)
        except ConnectionResetError:
            self._was_reset = True
            raise

    async def write_end(self) -> None:
        with suppress(OSError):  # The peer has left, which a read will tell.
            self._socket.shutdown(socket.SHUT_WR)
        self._has_written_all = True

    async def wait_closed(self) -> None:
        """The kernel has it all already."""

    def close(self) -> None:
        """Unless our half has ended, this resets the peer, so that it sees no false end."""
        if self._socket.fileno() < 0:
            return
        # The loop forgets a cancelled wait only later, when the number may be another's.
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        if not self._has_written_all:
            with suppress(OSError):
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self._socket.close()


async def splice(inside: GuestSocket, outside: Socket) -> None:
    """Copy both ways until both have ended, or until one side breaks or leaves."""
    outward = asyncio.create_task(_copy(inside, outside))
    inward = asyncio.create_task(_copy(outside, inside))

    async def disconnected() -> None:
        await asyncio.wait([outward])  # What it sent before it left is still delivered.
        await inside.wait_broken()

    both, disconnect = asyncio.gather(outward, inward), asyncio.create_task(disconnected())
    both.add_done_callback(mark_retrieved)
    try:
        ends: list[asyncio.Future[Any]] = [both, disconnect]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        if both.done() and all(both.result()):
            await inside.wait_closed()
            await outside.wait_closed()
    except OSError:
        pass
    finally:
        await cancel_all([outward, inward, disconnect])


async def _copy(source: Socket, sink: Socket) -> bool:
    """Copy until the source ends, and return whether everything got through."""
    while data := await source.read():
        try:
            await sink.write(data)
        except OSError:
            return False  # What it last sent may still be on its way in the other direction.
    await sink.write_end()
    return True


class TlsSocket(Socket):
    """asyncio's own TLS needs a descriptor, which a connection in the sandbox does not have."""

    def __init__(self, inner: Socket, context: ssl.SSLContext, host: str) -> None:
        self._inner, self._received, self._unsent = inner, ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._received, self._unsent, server_hostname=host)
        self._sending = asyncio.Lock()

    @classmethod
    async def over(cls, inner: Socket, host: str) -> TlsSocket:
        """Raises OSError. The caller still has `inner` to close."""
        secured = cls(inner, await in_thread(_tls_context), host)
        while True:
            with suppress(ssl.SSLWantReadError):
                secured._tls.do_handshake()
                await secured._send()
                return secured
            await secured._receive()

    async def _send(self) -> None:
        if self._unsent.pending:
            async with self._sending:
                await self._inner.write(self._unsent.read())

    async def _receive(self) -> None:
        if not self._sending.locked():
            await self._send()
        if data := await self._inner.read():
            self._received.write(data)
        else:
            self._received.write_eof()

    async def read(self) -> bytes:
        while True:
            try:
                return self._tls.read(CHUNK)
            except ssl.SSLWantReadError:
                await self._receive()
            except (ssl.SSLZeroReturnError, ssl.SSLEOFError):  # Many servers just hang up.
                return b""

    async def write(self, data: bytes) -> None:
        if data:
            self._tls.write(data)
            await self._send()

    async def write_end(self) -> None:
        """TLS has no half-close that servers agree on, so the peer is not told."""

    async def wait_closed(self) -> None:
        await self._inner.write_end()
