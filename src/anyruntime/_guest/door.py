"""The socket through which a harness comes back after a cut, or another harness connects.

A caller sends one line, with the sandbox's key and some JSON, and gets JSON back. Frames follow.
"""

from __future__ import annotations

import _socket
import os
from _operator import _compare_digest

from . import door_python
from .accelerated import dumps, loads
from .framing import DOOR_FOLDER, DOOR_PYTHON, Message, door_address
from .loop import READABLE, Loop
from .process_tree import ON_GVISOR

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

    # It takes a caller's line and its descriptor, and answers with `reply`.
    OnCaller = Callable[[Message, int], None]
    OnWord = Callable[[bytes, int], None]

_MOST_CALLERS = 64
_LONGEST_LINE = 1024
_RECHECK_AFTER = 1.0


def reply(fd: int, **answer: object) -> None:
    try:
        os.write(fd, dumps(answer).encode() + b"\n")
    except OSError:  # The next read finds that the caller has left.
        pass


def _has_hosts_dev() -> bool:
    with open("/proc/self/mounts", "rb") as mounts:
        kinds = [row[2] for row in map(bytes.split, mounts) if row[1] == b"/dev"]
    return kinds[-1:] != [b"tmpfs"] and not ON_GVISOR


class Door:
    def __init__(self, loop: Loop, request: Message, on_caller: OnCaller, on_word: OnWord) -> None:
        """Raises OSError, with the reason, if the sandbox can have none."""
        self._loop, self._key, self._on_caller = loop, request["key"], on_caller
        self._on_word = on_word if request.get("in_vm") else None
        self._callers: dict[int, bytes] = {}
        self._python: door_python.Shortcut | None = None
        self._is_recheck_due = False
        if request["fd"] is None:
            self._listener = self._listen(request["name"], request.get("in_vm", False))
        else:
            self._listener = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, request["fd"])
            os.set_inheritable(request["fd"], False)
        self._listener.setblocking(False)
        loop.watch(self._listener.fileno(), READABLE, self._accept)

    def _listen(self, name: str, in_vm: bool) -> _socket.socket:
        """A VM's /dev is its own, and its backend keeps a Python that only root can change."""
        if os.getuid() == 0:
            if not in_vm and _has_hosts_dev():
                raise OSError("its /dev is not its own")
            os.mkdir(DOOR_FOLDER, 0o700)
            if not in_vm:
                shortcut = door_python.Shortcut()
                self._python = None if door_python.is_copy() else shortcut
        listener = _socket.socket(_socket.AF_UNIX)
        listener.bind(door_address(os.getuid(), name))
        listener.listen(_MOST_CALLERS)
        return listener

    def note_change(self) -> None:
        """A call has ended, which may have given the Python's files to another user."""
        if self._python and not self._is_recheck_due:
            self._is_recheck_due = True
            self._loop.set_timer(self, _RECHECK_AFTER, self.recheck)

    def recheck(self) -> None:
        self._is_recheck_due = False
        if self._python:
            self._python.remove_unless_safe()

    def is_shut(self) -> bool:
        self.recheck()
        return bool(self._python) and not os.path.exists(DOOR_PYTHON)

    def _accept(self) -> None:
        try:
            fd = self._listener._accept()[0]  # type: ignore[attr-defined]
        except OSError:
            return
        if len(self._callers) >= _MOST_CALLERS:
            os.close(self._forget(next(iter(self._callers))))
        os.set_blocking(fd, False)
        self._callers[fd] = b""
        self._loop.watch(fd, READABLE, lambda: self._read(fd))

    def _forget(self, fd: int) -> int:
        del self._callers[fd]
        self._loop.unwatch(fd)
        return fd

    def _read(self, fd: int) -> None:
        try:
            data = os.read(fd, _LONGEST_LINE)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        line = self._callers[fd] = self._callers[fd] + data
        if data and len(line) < _LONGEST_LINE and not line.endswith(b"\n"):
            return
        self._forget(fd)
        key, _, message = line.partition(b" ")  # Nothing is parsed for a caller without the key.
        if _compare_digest(key, self._key.encode()) and line.endswith(b"\n"):
            self._on_caller(loads(message.decode()), fd)
        elif key == b"-" and self._on_word:
            self._on_word(message, fd)
        else:
            os.close(fd)
