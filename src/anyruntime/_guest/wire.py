"""The guest's end of the byte stream."""

from __future__ import annotations

import os
import select

from .framing import CHUNK, LARGEST_READ, credit_frame, data_header
from .kernel import widen_pipe
from .loop import WRITABLE, Loop

_CONGESTED = 4 * CHUNK
_EXIT_FLUSH_MS = 1000
_MAX_PARTS_A_WRITE = 1024


class HarnessGone(BaseException):
    """The stream has closed. No handler of a call's errors may swallow this."""


class Wire:
    def __init__(self, loop: Loop) -> None:
        """Take the stream off descriptors 0 to 2, where a stray write could corrupt it."""
        self._loop = loop
        self._outgoing: list[bytes | memoryview] = []
        self._queued = 0
        self.input_fd, self._output_fd = os.dup(0), os.dup(1)
        os.set_blocking(self.input_fd, False)
        os.set_blocking(self._output_fd, False)
        for fd in (self.input_fd, self._output_fd):
            widen_pipe(fd, _CONGESTED)
        null = os.open(os.devnull, os.O_RDWR)
        for fd in (0, 1, 2):
            os.dup2(null, fd)
        os.close(null)

    @property
    def congested(self) -> bool:
        return self._queued > _CONGESTED

    def receive(self) -> bytes:
        try:
            data = os.read(self.input_fd, LARGEST_READ)
        except BlockingIOError:
            return b""
        except OSError:
            raise HarnessGone from None
        if not data:
            raise HarnessGone
        return data

    def send(self, data: bytes) -> None:
        """Queue bytes. They leave together at the next flush."""
        self._outgoing.append(data)
        self._queued += len(data)

    def send_data(self, stream: int, substream: int, data: bytes) -> None:
        """Queue a DATA frame without copying its payload."""
        self.send(data_header(stream, substream, len(data)))
        self.send(data)

    def send_credit(self, stream: int, substream: int, amount: int) -> None:
        if amount:
            self.send(credit_frame(stream, substream, amount))

    def flush(self) -> None:
        if not self._outgoing:
            return
        try:
            self._drop(os.writev(self._output_fd, self._outgoing[:_MAX_PARTS_A_WRITE]))
        except BlockingIOError:
            pass
        except OSError:
            raise HarnessGone from None
        if self._outgoing:
            self._loop.watch(self._output_fd, WRITABLE, self.flush)
        else:
            self._loop.unwatch(self._output_fd)

    def _drop(self, written: int) -> None:
        self._queued -= written
        for index, part in enumerate(self._outgoing):
            if written < len(part):
                self._outgoing[: index + 1] = [memoryview(part)[written:]]
                return
            written -= len(part)
        self._outgoing.clear()

    def flush_before_exit(self) -> None:
        poller = select.poll()
        poller.register(self._output_fd, WRITABLE)
        while self._outgoing and poller.poll(_EXIT_FLUSH_MS):
            self.flush()
