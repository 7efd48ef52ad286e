"""Calls that carry TCP connections. Only the harness opens calls, so it asks for each accept."""

from __future__ import annotations

import _socket
import errno
import os

from .call import Call, Refusal
from .framing import (
    END,
    INITIAL_CREDIT,
    LARGEST_READ,
    STARTED,
    STDIN,
    STDOUT,
    Message,
    Window,
    frame,
)
from .loop import READABLE, WRITABLE
from .ports import RESET_ON_CLOSE, stream_socket


class _Connection(Call):
    """The call succeeds once both directions have ended. Any other end resets the peer."""

    is_activity = _keeps_awake = False
    _peer: _socket.socket | None = None
    # The loop has one callback for each descriptor, so writing has a copy of its own.
    _write_fd = -1
    _writing = _reading = True

    def _relay(self) -> None:
        assert self._peer
        if self._peer.family != _socket.AF_UNIX:
            self._peer.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
        self._write_fd = os.dup(self._peer.fileno())
        self._window, self._pending, self._harness_ended = Window(), bytearray(), False
        self._credit = 0
        self._write_error: OSError | None = None
        self.wire.send(frame(self.stream, STARTED))
        self.on_credit(STDOUT, INITIAL_CREDIT)

    def _note_traffic(self) -> None:
        """The harness is using the sandbox. What a sandbox dials itself does not keep it up."""
        if self._keeps_awake:
            self.sandbox.note_activity()

    def on_data(self, substream: int, data: memoryview) -> None:
        if self._writing:
            self._pending += data
            self._write()

    def on_end(self, substream: int) -> None:
        self._harness_ended = True
        if self._writing:
            self._write()

    def on_credit(self, substream: int, amount: int) -> None:
        assert self._peer
        if self._reading and self._credit <= 0:
            fd = self._peer.fileno()
            self.sandbox.loop.watch(fd, READABLE, lambda: self.attempt(self._read), True)
        self._credit += amount

    def _write(self) -> None:
        assert self._peer
        loop, wire = self.sandbox.loop, self.wire
        self._note_traffic()
        try:
            written = os.write(self._write_fd, self._pending) if self._pending else 0
            del self._pending[:written]
            wire.send_credit(self.stream, STDIN, self._window.consume(written))
            if self._harness_ended and not self._pending:
                self._writing = False
                self._peer.shutdown(_socket.SHUT_WR)
        except BlockingIOError:
            pass
        except OSError as error:
            # What the peer sent before it left is still to be read.
            self._writing, self._write_error = False, error
            wire.send(frame(self.stream, END, STDIN))
        if self._writing and self._pending:
            loop.watch(self._write_fd, WRITABLE, lambda: self.attempt(self._write))
        else:
            loop.unwatch(self._write_fd)
            self._finish_if_over()

    def _read(self) -> None:
        assert self._peer
        try:
            data = self._peer.recv(min(self._credit, LARGEST_READ))
        except BlockingIOError:
            return
        self._note_traffic()
        # The kernel reports a reset once, and a write may have been told.
        if not data and self._write_error and self._write_error.errno == errno.ECONNRESET:
            raise self._write_error
        if data:
            self.wire.send_data(self.stream, STDOUT, data)
        else:
            self.wire.send(frame(self.stream, END, STDOUT))
        self._credit -= len(data)
        self._reading = bool(data)
        if not data or self._credit <= 0:
            self.sandbox.loop.unwatch(self._peer.fileno())
            self._on_pause()
            self._finish_if_over()

    def _on_pause(self) -> None:
        """Nothing more is read for now, so the peer could leave unnoticed."""

    def _finish_if_over(self) -> None:
        if not self._reading and not self._writing:
            if self._write_error:
                raise self._write_error
            self.finish({})

    def release(self) -> None:
        if self._write_fd >= 0:
            self.sandbox.loop.unwatch(self._write_fd)
            os.close(self._write_fd)
        if self._peer:
            self.sandbox.loop.unwatch(self._peer.fileno())
            try:
                if self._reading or self._writing:
                    self._peer.setsockopt(_socket.SOL_SOCKET, _socket.SO_LINGER, RESET_ON_CLOSE)
            except OSError:
                pass
            self._peer.close()
            self._peer = None


class Connect(_Connection):
    """Connects to the first of some numeric addresses, or paths of sockets, that answers."""

    def begin(self, request: Message) -> None:
        self._hosts: list[str] = request["hosts"]
        self._port: int = request["port"]
        self._keeps_awake = request.get("keeps_awake", False)
        self._dial()

    def _dial(self) -> None:
        host = self._hosts.pop(0)
        self._peer = stream_socket(host)
        # The address is bytes, because text would make Python import a codec.
        code = self._peer.connect_ex(
            host.encode() if host[0] == "/" else (host.encode(), self._port)
        )
        if code == errno.EINPROGRESS:
            self.sandbox.loop.watch(self._peer.fileno(), WRITABLE, lambda: self.attempt(self._ask))
        else:
            self._dialled(code)

    def _ask(self) -> None:
        assert self._peer
        self.sandbox.loop.unwatch(self._peer.fileno())
        self._dialled(self._peer.getsockopt(_socket.SOL_SOCKET, _socket.SO_ERROR))

    def _dialled(self, code: int) -> None:
        if not code:
            return self._relay()
        if not self._hosts:
            raise OSError(code, os.strerror(code))
        self.release()
        return self._dial()


class Listen(Call):
    """Opens a port on the sandbox's loopback or on `host`, which stays open until `Unlisten`."""

    def begin(self, request: Message) -> None:
        host, ports = request.get("host", "127.0.0.1"), self.sandbox.ports
        port = ports.open(host, request["port"], request.get("is_proxy", False))
        self.harness.ports.add((host, port))
        self.finish({"port": port})


class Unlisten(Call):
    def begin(self, request: Message) -> None:
        self.harness.ports.remove((request["host"], request["port"]))
        self.sandbox.ports.close((request["host"], request["port"]))
        self.finish({})


class Accept(_Connection):
    """Waits for the next connection to a port. The harness has one waiting at a time."""

    _listener: _socket.socket | None = None

    def begin(self, request: Message) -> None:
        self._listener = self.sandbox.ports.listeners.get((request["host"], request["port"]))
        if self._listener is None:
            raise Refusal("cancelled")
        self.sandbox.loop.watch(self._listener.fileno(), READABLE, lambda: self.attempt(self._take))

    def _take(self) -> None:
        assert self._listener
        try:
            fd, _ = self._listener._accept()  # type: ignore[attr-defined]
        except (BlockingIOError, ConnectionAbortedError):
            return
        self._stop_waiting()
        self._peer = stream_socket(fd=fd)
        self._relay()

    def _on_pause(self) -> None:
        assert self._peer
        self.sandbox.disconnects.watch(self, self._peer, self._reading, self._on_disconnect)

    def _on_disconnect(self) -> None:
        self.attempt(self.cancel)

    def on_credit(self, substream: int, amount: int) -> None:
        if self._reading:
            self.sandbox.disconnects.forget(self)
        super().on_credit(substream, amount)

    def _stop_waiting(self) -> None:
        if self._listener:
            self.sandbox.loop.unwatch(self._listener.fileno())
            self._listener = None

    def release(self) -> None:
        self._stop_waiting()
        self.sandbox.disconnects.forget(self)
        super().release()
