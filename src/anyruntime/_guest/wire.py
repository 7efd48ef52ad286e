"""The guest's end of one harness's byte stream. A resumable one outlasts its descriptors."""

from __future__ import annotations

import os
import select

from .framing import (
    CHUNK,
    CONFIRM_EVERY,
    LARGEST_READ,
    Replay,
    credit_frame,
    data_header,
    received_frame,
)
from .kernel import widen_pipe
from .loop import READABLE, WRITABLE, Callback, Loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

_CONGESTED = 4 * CHUNK
_EXIT_FLUSH_MS = 1000
_MAX_PARTS_A_WRITE = 1024


def take_stdio() -> tuple[int, int]:
    """Take the stream off descriptors 0 to 2, where a stray write could corrupt it."""
    fds = os.dup(0), os.dup(1)
    null = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(null, fd)
    os.close(null)
    return fds


class Wire:
    on_data: Callable[[bytes], None]
    on_cut: Callback

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._input_fd = self._output_fd = -1
        self._outgoing: list[bytes | memoryview] = []
        self._queued = self._written = self._confirmed = self._delivered = 0
        self._replay: Replay | None = None
        self._is_closed = False
        self.received = 0

    @property
    def is_cut(self) -> bool:
        return self._input_fd < 0

    @property
    def congested(self) -> bool:
        return self._queued > _CONGESTED or bool(self._replay and self._replay.is_full)

    @property
    def sent(self) -> int:
        return self._written + self._queued

    def attach(self, input_fd: int, output_fd: int) -> None:
        """Carry the stream on these descriptors, which are closed once it is cut."""
        self._detach()
        self._input_fd, self._output_fd = input_fd, output_fd
        for fd in (input_fd, output_fd):
            os.set_blocking(fd, False)
            widen_pipe(fd, _CONGESTED)
        self._loop.watch(input_fd, READABLE, self._receive)

    def _detach(self) -> None:
        for fd in () if self.is_cut else (self._input_fd, self._output_fd):
            self._loop.unwatch(fd)
            os.close(fd)
        self._input_fd = self._output_fd = -1

    def _cut(self) -> None:
        self._detach()
        self.on_cut()

    def mute(self) -> None:
        """Drop what is sent from now on. What is queued still leaves."""
        self._is_closed = True

    def close(self) -> None:
        """End the stream for good. What is sent from now on is dropped."""
        self._detach()
        self._is_closed, self._replay, self._outgoing, self._queued = True, None, [], 0

    def keep_for_replay(self) -> None:
        self._replay = self._replay or Replay(self._written)

    def confirm(self, count: int) -> None:
        """A count may run ahead of a replay, if the old stream was slow and not cut."""
        self._delivered = max(self._delivered, count)
        if self._replay:
            self._replay.confirm(min(self._delivered, self._written))

    def rewind(self, count: int) -> int:
        """Queue again what followed the first `count` bytes, and return where that begins."""
        assert self._replay
        self.confirm(count)
        unconfirmed, self._written = self._replay.data, self._replay.start
        self._replay = Replay(self._written)
        self._outgoing.insert(0, memoryview(unconfirmed))
        self._queued += len(unconfirmed)
        return self._written

    def _receive(self) -> None:
        try:
            data = os.read(self._input_fd, LARGEST_READ)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._cut()
            return
        self.received += len(data)
        if self._replay and self.received >= self._confirmed + CONFIRM_EVERY:
            self._confirmed = self.received
            self.send(received_frame(self.received))
        self.on_data(data)

    def send(self, data: bytes) -> None:
        """Queue bytes. They leave together at the next flush."""
        if not self._is_closed:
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
        if self._outgoing and not self.is_cut and not self._write():
            self._cut()

    def _write(self) -> bool:
        """Return whether the descriptor still works."""
        try:
            self._drop(os.writev(self._output_fd, self._outgoing[:_MAX_PARTS_A_WRITE]))
        except BlockingIOError:
            pass
        except OSError:
            return False
        self.confirm(self._delivered)
        if self._outgoing:
            self._loop.watch(self._output_fd, WRITABLE, self.flush)
        else:
            self._loop.unwatch(self._output_fd)
        return True

    def _drop(self, written: int) -> None:
        self._queued -= written
        self._written += written
        for index, part in enumerate(self._outgoing):
            if self._replay:
                self._replay.data += memoryview(part)[:written]
            if written < len(part):
                self._outgoing[: index + 1] = [memoryview(part)[written:]]
                return
            written -= len(part)
        self._outgoing.clear()

    def flush_before_exit(self) -> None:
        if not self.is_cut:
            poller = select.poll()
            poller.register(self._output_fd, WRITABLE)
            while self._outgoing and poller.poll(_EXIT_FLUSH_MS) and self._write():
                pass
