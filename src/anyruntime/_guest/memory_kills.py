"""Which command the kernel has killed a process of, for lack of memory.

The kernel only counts its kills. One is put down to a command that ran at the time and either died
of SIGKILL or had the sandbox to itself, since the kernel picks a command before any other process.
"""

from __future__ import annotations

import os

from .usage import counter

TYPE_CHECKING = False
if TYPE_CHECKING:
    # This holds the count of kills at a command's start and, if it was alone, its own number.
    Watch = tuple[int, int | None]

# This is the exit code of a death by SIGKILL.
KILLED = 137


class MemoryKills:
    def __init__(self, path: str | None) -> None:
        self._fd: int | None = None
        self._explained: set[int] = set()
        self._last_number = 0
        try:
            self._fd = None if path is None else os.open(path, os.O_RDONLY)
        except OSError:
            pass

    @property
    def are_counted(self) -> bool:
        return self._fd is not None

    def _count(self) -> int | None:
        try:
            return None if self._fd is None else counter(os.pread(self._fd, 16384, 0), b"oom_kill")
        except OSError:
            return None

    def watch(self, is_alone: bool) -> Watch | None:
        """Call this just before a command or a script begins."""
        count = self._count()
        self._last_number += 1
        return None if count is None else (count, self._last_number if is_alone else None)

    def verdict(self, watch: Watch | None, died_of_sigkill: bool) -> bool | None:
        """Call this once it has ended. None says that the victim may have been another's."""
        count = watch and self._count()
        if watch is None or count is None:
            return None
        kills = [kill for kill in range(watch[0], count) if kill not in self._explained]
        was_alone = watch[1] == self._last_number
        if kills and not (was_alone or died_of_sigkill):
            return None
        self._explained.update(kills if was_alone else kills[:1])
        return bool(kills)
