"""Calls that find out whether a copy of the root file system would hold the sandbox's files."""

from __future__ import annotations

import os
import stat

from .call import Call
from .framing import Message
from .users import CannotSwitch, Identity

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterator

# The kernel stamps files by a clock that lags by up to one tick.
_CLOCK_TICK = 0.01
_SYSTEM_FOLDERS = ("/dev/", "/proc/", "/sys/")


def _mounts() -> dict[str, str]:
    """Map each mount point but the root to the type of its file system."""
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


def _entries(folder: str, user: Identity) -> list[tuple[str, os.stat_result]]:
    with user:
        paths = [os.path.join(folder, name) for name in os.listdir(folder)]
        return [(path, os.lstat(path)) for path in paths]


def _contents(
    top: str, mounts: dict[str, str], since: float
) -> Iterator[tuple[str, os.stat_result]]:
    """Yield all that a mount holds, but not the mounts below it. Raise OSError if unreadable."""
    pending = [(top, os.lstat(top), Identity(os.getuid(), os.getgid(), [], {}))]
    while pending:
        path, status, user = pending.pop()
        yield path, status
        if not stat.S_ISDIR(status.st_mode):
            continue
        try:
            entries = _entries(path, user)
        except PermissionError:  # Even root gets this without CAP_DAC_OVERRIDE.
            user = Identity(status.st_uid, status.st_gid, [], {})
            try:
                entries = _entries(path, user)
            except CannotSwitch:
                if os.access(path, os.X_OK) or status.st_ctime > since:
                    raise PermissionError from None
                continue  # It was locked all along, and commands have our rights alone.
        pending += [(path, status, user) for path, status in entries if path not in mounts]


class ChangedMount(Call):
    """Names a mounted folder that has changed since the start, or that cannot be read.

    Those in the `spared` folders and the system's do not count, unless they are `watched`.
    """

    def begin(self, request: Message) -> None:
        mounts = _mounts()
        spared, watched = ([*map(os.path.realpath, request[key])] for key in ("spared", "watched"))
        workdir = os.path.realpath(request["workdir"])
        for point, kind in sorted(mounts.items()):
            left_out = ["/dev/shm"] if point in watched else [*_SYSTEM_FOLDERS, *spared]
            if any(_is_within(point, folder) for folder in left_out):
                continue
            try:
                if self._has_changed(point, mounts, workdir if kind == "tmpfs" else None):
                    return self.finish({"path": point})
            except OSError:  # It cannot be read, or a file was removed just now.
                return self.finish({"path": point})
        return self.finish({})

    def _has_changed(self, point: str, mounts: dict[str, str], workdir: str | None) -> bool:
        """A copy gets a tmpfs afresh, and the way to its `workdir` too."""
        since = self.sandbox.began - _CLOCK_TICK
        return os.path.isdir(point) and any(
            status.st_ctime > since
            for path, status in _contents(point, mounts, since)
            if not (workdir and (path == point or _is_within(workdir, path)))
        )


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
