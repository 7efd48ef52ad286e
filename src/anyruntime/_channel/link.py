"""The byte stream that a backend opens into its sandbox: a socket, a process or a WebSocket."""

from __future__ import annotations

import asyncio
import os
import signal
import socket
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from .._core.forks import between_forks, keep_from_forks
from .._core.programs import wait_for_exit
from .._core.tasks import on_failure, start_task
from .._core.threads import in_thread
from .intake import Intake, Sink

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

READ_SIZE = 512 * 1024
# A Unix socket's buffer does not grow as TCP's does, and a small one slows bulk data.
_SEND_BUFFER = 1024 * 1024  # Linux doubles it, up to its limit net.core.wmem_max.
_KEPT_DIAGNOSTICS = 4096
# A guest has this many seconds to end by itself once its stream is closed.
_GRACE = 1.0


class Link(ABC):
    """The guest's stdin and stdout. A broken link reads as ended, and never raises."""

    _booted = False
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

    async def _feed_channel(self, sink: Sink) -> None:
        """Pass all that the guest sends to `sink`, until the stream ends or that returns False."""
        while (data := await self.read()) and sink(data):
            pass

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


class DirectLink(StreamLink):
    """It reads past the reader, which saves two copies. So nothing else may use that reader."""

    __intake: Intake | None = None

    async def read(self) -> bytes:
        if self.__intake:
            return await self.__intake.read()
        if 0 < len(data := await super().read()) < READ_SIZE:  # So the reader is empty.
            self.__intake = Intake.taking_over(self._reader, self._writer)
        return data

    async def _feed_channel(self, sink: Sink) -> None:
        if getattr(self.read, "__func__", None) is not DirectLink.read:  # It changes the data.
            return await super()._feed_channel(sink)
        while not self.__intake:
            if not ((data := await self.read()) and sink(data)):
                return None
        return await self.__intake.read_into(sink)


async def _socket_pair() -> tuple[Streams, socket.socket]:
    """Return our end, and the end for a child process."""
    ours, theirs = socket.socketpair()
    async with on_failure(theirs.close):
        with ours:
            for end in (ours, theirs):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
                keep_from_forks(end.fileno())
            return await asyncio.open_unix_connection(sock=ours.dup(), limit=READ_SIZE), theirs


def _start(argv: Sequence[str | Path], fd: int, **options: Any) -> subprocess.Popen[bytes]:
    return subprocess.Popen(argv, stdin=fd, stdout=fd, start_new_session=True, **options)


async def start_on_socket(
    argv: Sequence[str | Path], **options: Any
) -> tuple[subprocess.Popen[bytes], Streams]:
    """Start a program whose stdin and stdout are one socket. `options` are those of Popen."""
    (reader, writer), theirs = await _socket_pair()
    with theirs:
        async with on_failure(writer.transport.abort):
            return _start(argv, theirs.fileno(), **options), (reader, writer)


class ProcessLink(DirectLink):
    """The stdin and stdout of a child process, such as Python itself or `ssh`."""

    process: subprocess.Popen[bytes]

    @classmethod
    async def open(
        cls,
        argv: Sequence[str | Path],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | Path = "/",
        pass_fds: Sequence[int] = (),
        on_start: Callable[[Self], object] | None = None,
    ) -> Self:
        """Start the program in a session of its own, which Ctrl-C spares. Raises OSError.

        With `on_start`, a thread starts it, so that a busy machine does not hold the event loop.
        That thread then passes it the link, which you must `end` even if this call is cancelled.
        Linux kills a program that asks to die with its parent as soon as that thread ends.
        """

        def start() -> None:
            link.process = _start(
                argv, theirs.fileno(), stderr=subprocess.PIPE, env=env, cwd=cwd, pass_fds=pass_fds
            )

        def start_and_tell(tell: Callable[[Self], object]) -> None:
            with between_forks():  # Popen would wait for a fork that held its pipe.
                start()
            tell(link)

        (reader, writer), theirs = await _socket_pair()
        with theirs:
            async with on_failure(writer.close):
                link = cls(reader, writer)
                if on_start:
                    await in_thread(start_and_tell, on_start, is_brief=True)
                else:
                    start()
        return link

    def diagnostics(self) -> str:
        """What the process has written to stderr so far."""
        if stderr := self.process.stderr:
            os.set_blocking(stderr.fileno(), False)
            self._note_stderr(stderr.read() or b"")
        return super().diagnostics()

    def close_stderr(self) -> None:
        """Free the descriptor that `diagnostics` reads, once the process has started well."""
        if self.process.stderr:
            self.process.stderr.close()
            self.process.stderr = None

    async def wait(self, timeout: float) -> int | None:
        """Return the exit code, or None if the process still runs after `timeout` seconds."""
        return await wait_for_exit(self.process, timeout)

    async def end(self, timeout: float = 10.0) -> None:
        """Close the link and reap the process. If it stays, it gets SIGTERM, then SIGKILL.

        `timeout` is how many seconds it has between the two.
        """
        self.close()
        self.close_stderr()
        if await self.wait(_GRACE) is None:
            self.process.terminate()
            self.process.send_signal(signal.SIGCONT)
            if await self.wait(timeout) is None:
                self.process.kill()
                await self.wait(_GRACE)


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
