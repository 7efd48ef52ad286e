"""Calls that find out whether a copy of the root file system would hold the sandbox's files."""

from __future__ import annotations

import os

from .call import Call

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterator

    from .framing import Message

# The kernel stamps files by a clock that lags by up to one tick.
_CLOCK_TICK = 0.01
_SYSTEM_FOLDERS = ("/dev/", "/proc/", "/sys/")


def _mounts() -> dict[str, str]:
    """Each mount point but the root, and the type of its file system."""
    with open("/proc/self/mountinfo", "rb") as file:
        rows = [line.split(b" ") for line in file]
    found = {_unescaped(row[4]): os.fsdecode(row[row.index(b"-", 6) + 1]) for row in rows}
    return {point: kind for point, kind in found.items() if point != "/"}


def _unescaped(path: bytes) -> str:
    for character in b" \t\n\\":
        path = path.replace(b"\\%03o" % character, bytes([character]))
    return os.fsdecode(path)


def _is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(folder.rstrip("/") + "/")


def _paths(top: str, mounts: dict[str, str]) -> Iterator[str]:
    """All that a mount holds, without the mounts below it."""
    yield top
    for folder, folders, files in os.walk(top):
        folders[:] = [name for name in folders if os.path.join(folder, name) not in mounts]
        paths = (os.path.join(folder, name) for name in (*folders, *files))
        yield from (path for path in paths if path not in mounts)


class ChangedMount(Call):
    """Names a mounted folder that has changed since the start.

    Those in the `spared` folders do not count, unless they are `watched`.
    """

    def begin(self, request: Message) -> None:
        mounts = _mounts()
        spared, watched = ([*map(os.path.realpath, request[key])] for key in ("spared", "watched"))
        workdir = os.path.realpath(request["workdir"])
        for point, kind in sorted(mounts.items()):
            left_out = [*_SYSTEM_FOLDERS, *([] if point in watched else spared)]
            if not os.path.isdir(point) or any(_is_within(point, folder) for folder in left_out):
                continue
            paths = _paths(point, mounts)
            if kind == "tmpfs":  # A copy gets it afresh, and the way to its workdir too.
                paths = (p for p in paths if p != point and not _is_within(workdir, p))
            if any(map(self._has_changed, paths)):
                return self.finish({"path": point})
        return self.finish({})

    def _has_changed(self, path: str) -> bool:
        try:
            return os.lstat(path).st_ctime > self.sandbox.began - _CLOCK_TICK
        except OSError:  # It was removed just now.
            return True


class Mark(Call):
    """Makes an empty file on the root file system, in the first of some folders that takes it."""

    def begin(self, request: Message) -> None:
        mounts = _mounts()
        for folder in map(os.path.realpath, request["folders"]):
            path = os.path.join(folder, request["name"])
            if not any(_is_within(folder, point) for point in mounts):
                try:
                    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL))
                except OSError:
                    continue
                return self.finish({"path": path})
        return self.finish({})


class Unmark(Call):
    def begin(self, request: Message) -> None:
        os.unlink(request["path"])
        self.finish({})
