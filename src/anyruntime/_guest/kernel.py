"""Linux process settings that protect the guest. Elsewhere these do nothing.

A pod's first process runs this file's text too, so it imports no other module of the guest.
"""

from __future__ import annotations

import _ctypes
import fcntl
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PR_SET_DUMPABLE = 4
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_F_SETPIPE_SZ = 1031
_PROCESS_NAME = b"anyruntime"

# `ctypes` itself is slow to import.
_PRCTL = 0
if sys.platform.startswith("linux"):
    _PRCTL = _ctypes.dlsym(_ctypes.dlopen(None), "prctl")  # type: ignore[arg-type]


def _prctl(option: int, value: int | bytes) -> None:
    if _PRCTL:
        _ctypes.call_function(_PRCTL, (option, value, 0, 0, 0))


def hide_from_commands() -> None:
    """Keep even root from opening our descriptors or memory through /proc."""
    _prctl(_PR_SET_DUMPABLE, 0)


def rename_process() -> None:
    """Agents end their own programs with `pkill -f python`, which must not find us."""
    if not _PRCTL:
        return
    _prctl(_PR_SET_NAME, _PROCESS_NAME)
    try:
        _overwrite_command_line(_PROCESS_NAME)
    except (OSError, ValueError):  # There is no /proc, or the C library is an unusual one.
        pass


def _overwrite_command_line(title: bytes) -> None:
    """The kernel shows it from our own memory, where the C library points to one of its words."""

    def c_type(code: str) -> Any:
        return type(code, (_ctypes._SimpleCData,), {"_type_": code})

    with open("/proc/self/cmdline", "rb") as file:
        shown = file.read()
    pointer = _ctypes.dlsym(_ctypes.dlopen(None), "program_invocation_name")  # type: ignore[arg-type]
    program = c_type("z").from_address(pointer).value
    # Where a dynamic loader was run by hand, its own arguments come before that word.
    offset = (b"\0" + shown).index(b"\0%b\0" % program)
    start = c_type("P").from_address(pointer).value - offset
    memory = (c_type("c") * len(shown)).from_address(start)
    if memory.raw == shown:
        memory.raw = title.ljust(len(shown), b"\0")


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def widen_pipe(fd: int, size: int) -> None:
    """Bulk data then takes fewer switches between its writer and its reader."""
    if _PRCTL:
        try:
            fcntl.fcntl(fd, _F_SETPIPE_SZ, size)
        except OSError:  # It is no pipe, or the user has many wide ones.
            pass


class HighOomScore:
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
