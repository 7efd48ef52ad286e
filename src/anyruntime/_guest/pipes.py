"""The pipes, or the pseudo-terminal, between a command and the substreams of its stream."""

from __future__ import annotations

import fcntl
import os
import termios
from _struct import pack

from .framing import BULK_WINDOW, END, EXIT_ALLOWANCE, INITIAL_CREDIT, Window, frame
from .kernel import widen_pipe
from .loop import READABLE, WRITABLE, Loop
from .wire import Wire

_PIPE_SIZE = 256 * 1024


class _Pipe:
    def __init__(self, loop: Loop, wire: Wire, stream: int, substream: int, fd: int) -> None:
        self._stream, self._substream, self._fd = stream, substream, fd
        self._loop, self._wire = loop, wire
        os.set_blocking(fd, False)

    def close(self) -> None:
        if self._fd >= 0:
            self._loop.unwatch(self._fd)
            os.close(self._fd)
            self._fd = -1


class InputPipe(_Pipe):
    """Credit returns to the harness only as the command reads."""

    def __init__(self, loop: Loop, wire: Wire, stream: int, substream: int, fd: int) -> None:
        super().__init__(loop, wire, stream, substream, fd)
        self._window = Window()
        self._pending = bytearray()
        self._ended = False

    def push(self, data: bytes | memoryview) -> None:
        if self._fd >= 0:
            self._pending += data
            self._write()

    def end(self) -> None:
        self._ended = True
        if not self._pending:
            self.close()

    def _write(self) -> None:
        try:
            written = os.write(self._fd, self._pending)
        except BlockingIOError:
            written = 0
        except OSError:  # A terminal says EIO where a pipe says EPIPE.
            self.close()
            self._wire.send(frame(self._stream, END, self._substream))
            return
        del self._pending[:written]
        self._wire.send_credit(self._stream, self._substream, self._window.consume(written))
        if self._pending:
            self._loop.watch(self._fd, WRITABLE, self._write)
        elif self._ended:
            self.close()
        else:
            self._loop.unwatch(self._fd)


class OutputPipe(_Pipe):
    """Without credit the pipe is not read, so that the command alone waits."""

    def __init__(self, loop: Loop, wire: Wire, stream: int, substream: int, fd: int) -> None:
        super().__init__(loop, wire, stream, substream, fd)
        self._credit = 0
        self.grant(INITIAL_CREDIT)

    def grant(self, amount: int) -> None:
        if self._fd >= 0 and self._credit <= 0:
            self._loop.watch(self._fd, READABLE, self._forward, makes_output=True)
        # So large a grant means that the harness has seen much output, and takes it at once.
        if self._fd >= 0 and amount > BULK_WINDOW // 2:
            widen_pipe(self._fd, _PIPE_SIZE)
        self._credit += amount

    def command_exited(self) -> None:
        """Send what the command left in the pipe. Later writers are drained to nowhere."""
        room = EXIT_ALLOWANCE
        while self._fd >= 0 and room:  # A terminal gives 4 KiB at a time.
            data = self._read(room)
            if not data:
                break
            self._send(data)
            room -= len(data)
        self.discard()

    def discard(self) -> None:
        """Drop all further output, so that no writer waits."""
        if self._fd >= 0:
            self._loop.watch(self._fd, READABLE, self._read_and_drop)

    def _forward(self) -> None:
        data = self._read(min(self._credit, _PIPE_SIZE))
        self._send(data)
        self._credit -= len(data)
        if self._credit <= 0:
            self._loop.unwatch(self._fd)

    def _read_and_drop(self) -> None:
        self._read(_PIPE_SIZE)

    def _send(self, data: bytes) -> None:
        if data:
            self._wire.send_data(self._stream, self._substream, data)

    def _read(self, size: int) -> bytes:
        try:
            data = os.read(self._fd, size)
        except BlockingIOError:
            return b""
        except OSError:  # How a terminal ends.
            data = b""
        if not data:
            self.close()
        return data


class TerminalInput(InputPipe):
    """The input of a terminal. It cannot be closed, so it is ended by typing Ctrl-D."""

    _line_is_open = False

    def push(self, data: bytes | memoryview) -> None:
        self._line_is_open = data[-1:] not in (b"\n", b"\r")
        super().push(data)

    def end(self) -> None:
        # The first Ctrl-D after part of a line only sends that part.
        super().push(b"\x04" * (1 + self._line_is_open))

    def resize(self, rows: int, columns: int) -> bool:
        """Set the size, and return whether the caller must send SIGWINCH in the kernel's place."""
        if self._fd < 0:
            return False
        _set_size(self._fd, rows, columns)
        try:
            return os.tcgetpgrp(self._fd) <= 0
        except OSError:
            return True


def open_terminal(rows: int, columns: int) -> tuple[int, int]:
    """Open a pseudo-terminal, and return our end and the command's."""
    ours, its = os.openpty()
    _set_size(ours, rows, columns)
    return ours, its


def _set_size(fd: int, rows: int, columns: int) -> None:
    fcntl.ioctl(fd, termios.TIOCSWINSZ, pack("HHHH", rows, columns, 0, 0))
