"""The byte stream that a backend opens into its sandbox."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from contextlib import suppress

from .._core.forks import keep_from_forks

READ_SIZE = 512 * 1024


class Link(ABC):
    """The guest's stdin and stdout. A broken link reads as ended, and never raises."""

    _booted = False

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

    def diagnostics(self) -> str:
        """What the guest's Python wrote to stderr, to explain a failed start."""
        return ""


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
