"""Linux process settings that protect the guest. Elsewhere these do nothing."""

from __future__ import annotations

import _ctypes
import fcntl
import os
import sys

_PR_SET_DUMPABLE = 4
_PR_SET_CHILD_SUBREAPER = 36
_F_SETPIPE_SZ = 1031

# `ctypes` itself is slow to import.
_PRCTL = 0
if sys.platform.startswith("linux"):
    _PRCTL = _ctypes.dlsym(_ctypes.dlopen(None), "prctl")  # type: ignore[arg-type]


def _prctl(option: int, value: int) -> None:
    if _PRCTL:
        _ctypes.call_function(_PRCTL, (option, value, 0, 0, 0))


def hide_from_commands() -> None:
    """Keep even root from opening our descriptors or memory through /proc."""
    _prctl(_PR_SET_DUMPABLE, 0)


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def widen_pipe(fd: int, size: int) -> None:
    """Bulk data then takes fewer switches between its writer and its reader."""
    if _PRCTL:
        try:
            fcntl.fcntl(fd, _F_SETPIPE_SZ, size)
        except OSError:  # It is no pipe, or the user has many wide ones.
            pass


class FirstToDie:
    """Children started in this block are the out-of-memory killer's first choice.

    The score is inherited, because setting it on the child would race with its first fork.
    """

    def __init__(self) -> None:
        self._fd: int | None
        try:
            self._fd = os.open("/proc/self/oom_score_adj", os.O_RDWR)
            self._own_score = os.read(self._fd, 16)
        except OSError:
            self._fd = None

    def __enter__(self) -> None:
        if self._fd is not None:
            os.write(self._fd, b"1000")

    def __exit__(self, *exc_info: object) -> None:
        if self._fd is not None:
            os.write(self._fd, self._own_score)
