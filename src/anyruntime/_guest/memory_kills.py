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
        self._last_text = b""
        self._last_count: int | None = None
        try:
            self._fd = None if path is None else os.open(path, os.O_RDONLY)
        except OSError:
            pass

    @property
    def are_counted(self) -> bool:
        return self._fd is not None

    def _count(self) -> int | None:
        try:
            text = b"" if self._fd is None else os.pread(self._fd, 16384, 0)
        except OSError:
            return None
        if text != self._last_text:  # Each command reads it twice, and it hardly ever changes.
            self._last_text, self._last_count = text, counter(text, b"oom_kill")
        return self._last_count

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
        if count == watch[0]:
            return False
        kills = [kill for kill in range(watch[0], count) if kill not in self._explained]
        was_alone = watch[1] == self._last_number
        if kills and not (was_alone or died_of_sigkill):
            return None
        self._explained.update(kills if was_alone else kills[:1])
        return bool(kills)
