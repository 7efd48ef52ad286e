"""Spacing out creates, across all of one user's processes on this machine."""

from __future__ import annotations

import asyncio
import fcntl
import hashlib
import os
import struct
import time

import platformdirs

from .. import BackendUnavailable
from ..utils import in_thread

_TIME = struct.Struct("d")


class Pacer:
    """No turn is booked ahead, so a caller that is cancelled or killed delays nobody."""

    def __init__(self, account: str) -> None:
        name = hashlib.sha256(account.encode()).hexdigest()[:32]
        self._path = platformdirs.user_cache_path("anyruntime") / "prime-creates" / name
        self._queue = asyncio.Lock()

    async def wait_for_turn(self, per_minute: float) -> None:
        async with self._queue:
            try:
                while wait := await in_thread(self._take_turn, 60 / per_minute):
                    await asyncio.sleep(wait)
            except OSError as error:
                raise BackendUnavailable(
                    f"`creates_per_min` cannot keep its count in {self._path}: {error.strerror}. "
                    "Set XDG_CACHE_HOME to a folder that can be written."
                ) from None

    def _take_turn(self, interval: float) -> float:
        """Returns 0, or how long to wait before asking again."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0) as file:
            fcntl.lockf(file, fcntl.LOCK_EX)  # Unlike flock, it is not handed to a fork.
            last = _TIME.unpack(file.read(_TIME.size).ljust(_TIME.size, b"\0"))[0]
            if 0 <= (passed := time.time() - last) < interval:
                return float(interval - passed)
            os.pwrite(file.fileno(), _TIME.pack(time.time()), 0)
        return 0.0
