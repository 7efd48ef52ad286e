"""Calls that move files and trees, one chunk at a time so that other calls go on."""

from __future__ import annotations

import os
import time

from . import tree
from .call import Call
from .framing import BULK_WINDOW, INITIAL_CREDIT, LARGEST_READ, STDOUT, Message, Window
from .regular import create_regular, open_regular, write_all
from .users import CannotSwitch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Generator

# On a slow link a ping waits behind the data, so only credit shows the harness that we live.
_LONGEST_SILENCE = 0.1
_LARGEST_FILE = 2**63 - 1


class Sending(Call):
    """Sends what `produce` yields. Long work yields b"" now and then, to let other calls go on."""

    _chunks: Generator[bytes, None, None] | None = None

    def produce(self, request: Message) -> Generator[bytes, None, None]:
        raise NotImplementedError

    def begin(self, request: Message) -> None:
        self._identity = self.sandbox.identity(request["user"])
        self._chunks = self.produce(request)
        self._credit = 0
        self.on_credit(STDOUT, INITIAL_CREDIT)
        # A small file is then read and answered in a single write.
        self._step()
        if not self.done and not self.wire.congested:
            self._step()

    def on_credit(self, substream: int, amount: int) -> None:
        self._credit += amount
        self.sandbox.loop.add_source(self, lambda: self.attempt(self._step))

    def _step(self) -> None:
        assert self._chunks is not None
        if self._credit <= 0:
            self.sandbox.loop.remove_source(self)
            return
        with self._identity:
            chunk = next(self._chunks, None)
        if chunk is None:
            self._chunks = None
            self.finish({})
        elif chunk:
            # The last chunk may overdraw the credit, by less than the harness's allowance.
            self._credit -= len(chunk)
            self.wire.send_data(self.stream, STDOUT, chunk)

    def release(self) -> None:
        self.sandbox.loop.remove_source(self)
        if self._chunks is not None:
            try:
                with self._identity:  # Its clean-up has only the user's rights too.
                    self._chunks.close()
            except (OSError, CannotSwitch):  # The call must end all the same.
                pass


class Read(Sending):
    def produce(self, request: Message) -> Generator[bytes, None, None]:
        room, offset, left = request["max_bytes"], request["offset"], request["length"]
        left = _LARGEST_FILE - offset if left is None else min(left, _LARGEST_FILE - offset)
        fd = open_regular(request["path"], os.O_RDONLY)
        try:
            if room is not None and min(os.fstat(fd).st_size - offset, left) > room:
                raise tree.TooLarge
            while left > 0:
                size = min(left, LARGEST_READ)
                chunk = os.pread(fd, size, offset) if request["offset"] else os.read(fd, size)
                if not chunk:
                    return
                offset, left = offset + len(chunk), left - len(chunk)
                if room is not None:  # The file may grow, or be one that reports no size.
                    room -= len(chunk)
                    if room < 0:
                        raise tree.TooLarge
                yield chunk
        finally:
            os.close(fd)


class Download(Sending):
    def produce(self, request: Message) -> Generator[bytes, None, None]:
        return tree.pack(request["path"], request["exclude"])


class _Receiving(Call):
    def consume(self, data: memoryview) -> None:
        raise NotImplementedError

    def begin(self, request: Message) -> None:
        self._identity = self.sandbox.identity(request["user"])
        self._window = Window(BULK_WINDOW)
        self._last_credit = time.monotonic()

    def on_data(self, substream: int, data: memoryview) -> None:
        with self._identity:
            self.consume(data)
        now = time.monotonic()
        credit = self._window.consume(len(data), hurry=now > self._last_credit + _LONGEST_SILENCE)
        if credit:
            self._last_credit = now
            self.wire.send_credit(self.stream, substream, credit)


class Write(_Receiving):
    _fd = -1

    def begin(self, request: Message) -> None:
        super().begin(request)
        self._mode: int | None = request["mode"]
        with self._identity:
            self._fd = create_regular(request["path"], self._mode)

    def consume(self, data: memoryview) -> None:
        write_all(self._fd, data)

    def on_end(self, substream: int) -> None:
        if self._mode is not None and self._mode & 0o6000:  # Writing has cleared the set-id bits.
            with self._identity:
                os.fchmod(self._fd, self._mode)
        fd, self._fd = self._fd, -1
        os.close(fd)  # Some file systems report a full disk only here.
        self.finish({})

    def release(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)


class Upload(_Receiving):
    def begin(self, request: Message) -> None:
        self._unpacker = tree.Unpacker(request["path"], trusted=True)
        super().begin(request)

    def consume(self, data: memoryview) -> None:
        self._unpacker.feed(data)

    def on_end(self, substream: int) -> None:
        self._unpacker.finish()
        self.finish({})

    def release(self) -> None:
        self._unpacker.close()
