"""Which of a user's watchdogs on one host waits for a lingering sandbox.

Each harness that leaves one starts another, as each `runtime exec` does. Only the last is needed.
"""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress

import platformdirs


class Turn:
    """The name of the latest watchdog is in a file. If that cannot be used, all of them wait."""

    def __init__(self, key: str) -> None:
        folder = platformdirs.user_cache_path("anyruntime") / "watchdogs"
        self._path = (
            folder / hashlib.sha256(os.fsencode(f"{os.uname().nodename} {key}")).hexdigest()[:32]
        )
        self._token = os.urandom(16)
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            self._path.write_bytes(self._token)

    @property
    def is_over(self) -> bool:
        with suppress(OSError):
            token = self._path.read_bytes()
            return len(token) == len(self._token) and token != self._token
        return False

    def end(self) -> None:
        with suppress(OSError):
            if not self.is_over:
                self._path.unlink()
