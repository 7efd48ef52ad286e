"""System calls that `os` lacks in a Python built against an old C library, such as conda's."""

from __future__ import annotations

import ctypes
import os

_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434  # They are the same on x86-64 and on Arm.
_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def _call(function: str, *arguments: int | bytes) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    result: int = getattr(_libc, function)(*words)
    if result < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result


def memfd_create(name: str) -> int:
    return _call("memfd_create", name.encode(), _MFD_CLOEXEC)


def pidfd_open(pid: int) -> int:
    return _call("syscall", _PIDFD_OPEN, pid, 0)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    _call("syscall", _PIDFD_SEND_SIGNAL, pidfd, number, 0, 0)
