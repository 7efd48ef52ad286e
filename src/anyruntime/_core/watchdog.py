"""One small process per harness, which removes what the harness leaves when it dies.

It runs only while something is being watched.
"""

from __future__ import annotations

import marshal
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from .forks import keep_from_forks

_PROGRAM = Path(__file__).with_name("watchdog_main.py")


class _Watchdog:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._orders: dict[str, bytes] = {}
        self._process: subprocess.Popen[bytes] | None = None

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

    def _tell(self, order: bytes) -> None:
        if self._process:
            with suppress(BrokenPipeError):  # Someone killed it, so start another.
                return _send(self._process, order)
        self._dismiss()
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-B", _PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )
        assert self._process.stdin
        keep_from_forks(self._process.stdin.fileno())
        return _send(self._process, b"".join(self._orders.values()))

    def _dismiss(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            with suppress(BrokenPipeError), process:
                pass

    def _reset_after_fork(self) -> None:
        if self._process and self._process.stdin:
            self._process.returncode = 0  # It is the parent's child, not ours to wait for.
            self._process.stdin.close()
        self._lock, self._orders, self._process = threading.Lock(), {}, None


def _send(process: subprocess.Popen[bytes], data: bytes) -> None:
    assert process.stdin
    process.stdin.write(data)
    process.stdin.flush()


watchdog = _Watchdog()
os.register_at_fork(after_in_child=watchdog._reset_after_fork)
