"""One small process per harness, which removes what the harness leaves when it dies.

It runs only while something is being watched. On Linux it begins as a shell, and its orders wait in
a pipe. The shell becomes Python once the harness has died or the orders are many. So a harness that
runs one sandbox at a time does not start a Python for each.
"""

from __future__ import annotations

import fcntl
import marshal
import os
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

from .forks import keep_from_forks

_PROGRAM = Path(__file__).with_name("watchdog_main.py")
_SHELL = "/bin/sh"
# Its stdout is the reading end of a second pipe. A line there wakes it, as does the pipe's end.
_SLEEP = 'trap "" TERM; read -r _ <&1 || :; exec "$@" >&2'
# The shell exits at once, so the program is no child that we would have to reap.
_DISOWN = 'exec 3<&0; "$@" <&3 3<&- &'


def _command() -> list[str]:
    return [sys.executable, "-I", "-S", "-B", str(_PROGRAM)]


def _can_sleep() -> bool:
    """A missing Python must fail at once, and a shell may drop variables with unusual names."""
    return (
        sys.platform == "linux"
        and all(os.access(path, os.X_OK) for path in (_SHELL, sys.executable))
        and "OPTIND" not in os.environ  # dash exits if this is not a number.
        and all(name.isascii() and name.isidentifier() for name in os.environ)
    )


class _Process:
    def __init__(self) -> None:
        command, sleeps = _command(), _can_sleep()
        theirs, ours = os.pipe()
        with open(theirs, "rb", 0), ExitStack() as undo:
            self._alarm = undo.enter_context(open(ours, "wb", 0))
            keep_from_forks(ours)
            self._popen = subprocess.Popen(
                [_SHELL, "-c", _SLEEP, "sh", *command] if sleeps else command,
                stdin=subprocess.PIPE,
                stdout=theirs if sleeps else subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )
            undo.pop_all()
        assert self._popen.stdin
        self._orders = self._popen.stdin
        keep_from_forks(fd := self._orders.fileno())
        # Small writes may leave half of a pipe unused, and Python needs time to start reading.
        self._room = fcntl.fcntl(fd, fcntl.F_GETPIPE_SZ) // 4 if sleeps else 0
        if not sleeps:
            self._alarm.close()

    def send(self, data: bytes) -> None:
        self._room -= len(data)
        if self._room < 0 and not self._alarm.closed:
            with self._alarm:  # A closing alone would go unseen if a C library's fork had a copy.
                self._alarm.write(b"\n")
        self._orders.write(data)
        self._orders.flush()

    def kill(self) -> None:
        self._popen.kill()
        self._alarm.close()
        with suppress(BrokenPipeError), self._popen:
            pass

    def leave_to_parent(self) -> None:
        self._popen.returncode = 0  # It is the parent's child, not ours to wait for.
        self._orders.close()
        self._alarm.close()


class _Caretaker:
    """A second watchdog, which acts on each order at once. It exits when it has none left."""

    def __init__(self) -> None:
        self._socket: socket.socket | None = None

    def send(self, order: bytes) -> None:
        if self._socket:
            with suppress(OSError):  # It takes no more orders, so start another.
                return self._socket.sendall(order)
            self._socket.close()
        self._socket, theirs = socket.socketpair()
        keep_from_forks(self._socket.fileno())
        with theirs:
            subprocess.run(
                [_SHELL, "-c", _DISOWN, "sh", *_command(), "now"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
                check=False,
            )
        return self._socket.sendall(order)

    def close(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None


class _Watchdog:
    def __init__(self) -> None:
        self._caretaker = _Caretaker()
        self._lock = threading.Lock()
        self._orders: dict[str, bytes] = {}
        self._process: _Process | None = None

    def watch(self, key: str, pickled: bytes) -> None:
        """If we die before `forget(key)`, the watchdog awaits that object's `remove_orphan()`."""
        path = []
        for entry in sys.path:
            with suppress(OSError):  # It is relative to a working folder that has been deleted.
                path.append(os.path.abspath(entry))
        with self._lock:
            is_new = key not in self._orders
            self._orders[key] = order = marshal.dumps((key, path, pickled))
            try:
                self._tell(order)
            except OSError:
                if is_new:  # The caller will not make it now.
                    del self._orders[key]
                raise

    def forget(self, key: str) -> None:
        with self._lock:
            if self._orders.pop(key, None) and self._orders:
                self._tell(marshal.dumps((key, None, None)))
            if not self._orders:
                self._dismiss()
                self._caretaker.close()

    def hand_over(self, key: str) -> None:
        """Have an order carried out as if we had died. If that fails, it stays ours."""
        with self._lock:
            if order := self._orders.get(key):
                self._caretaker.send(order)
        self.forget(key)

    def _tell(self, order: bytes) -> None:
        if self._process:
            with suppress(BrokenPipeError):  # Someone killed it, so start another.
                return self._process.send(order)
        self._dismiss()
        self._process = _Process()
        return self._process.send(b"".join(self._orders.values()))

    def _dismiss(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()

    def _reset_after_fork(self) -> None:
        if self._process:
            self._process.leave_to_parent()
        self._caretaker.close()
        self._lock, self._orders, self._process = threading.Lock(), {}, None


watchdog = _Watchdog()
os.register_at_fork(after_in_child=watchdog._reset_after_fork)
