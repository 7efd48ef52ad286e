"""Locks between processes. The kernel frees them if their holder is killed."""

from __future__ import annotations

import fcntl
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path

from .forks import keep_from_forks
from .retries import retrying
from .tasks import in_turn


def _unlock(fd: int, holder: int) -> None:
    """Closing is not enough, as another thread's fork may copy the descriptor while unguarded."""
    if os.getpid() == holder:
        fcntl.flock(fd, fcntl.LOCK_UN)


@contextmanager
def locked_now(path: Path, remove: bool = False) -> Iterator[None]:
    """Lock a file, or raise BlockingIOError. With `remove`, the file goes when the lock does."""
    with path.open("a") as file, ExitStack() as stack:
        stack.callback(keep_from_forks(file.fileno()))
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        stack.callback(_unlock, file.fileno(), os.getpid())
        if not os.fstat(file.fileno()).st_nlink:  # Its last holder has just removed it.
            raise BlockingIOError
        try:
            yield
        finally:
            if remove:
                with suppress(FileNotFoundError):
                    path.unlink()


@asynccontextmanager
async def locked(path: Path, remove: bool = False) -> AsyncIterator[None]:
    """Wait for the lock of a file. It polls, so that the wait can be cancelled."""
    async with in_turn(path):
        with ExitStack() as stack:
            async for attempt in retrying(BlockingIOError, pause=0.05, growth=1):
                with attempt:
                    stack.enter_context(locked_now(path, remove))
            yield
