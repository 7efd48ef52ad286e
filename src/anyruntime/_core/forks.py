"""Sandboxes end when the harness's descriptors close, so a forked child must not hold them."""

from __future__ import annotations

import os
from contextlib import suppress

_guarded: dict[int, tuple[int, int]] = {}


def _identity(fd: int) -> tuple[int, int]:
    status = os.fstat(fd)
    return status.st_dev, status.st_ino


def keep_from_forks(fd: int) -> None:
    _guarded[fd] = _identity(fd)


def _disarm_in_child() -> None:
    for fd, identity in _guarded.items():
        with suppress(OSError):  # It has been closed since.
            if _identity(fd) == identity:
                # Not closed, because the object that owns the number will close it again.
                null = os.open(os.devnull, os.O_RDWR)
                os.dup2(null, fd, inheritable=False)
                os.close(null)
    _guarded.clear()


os.register_at_fork(after_in_child=_disarm_in_child)
