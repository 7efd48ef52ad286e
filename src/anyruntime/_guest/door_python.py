"""The Python that a backend runs as root to reach the door.

Whoever could change its files would become root. So it is run only through a link, which exists
only while no other user can.
"""

from __future__ import annotations

import os
import stat
import sys

from .framing import DOOR_PYTHON

# A relative entry of LD_LIBRARY_PATH would be looked up from here.
_FIRST_FOLDER = os.path.realpath("/proc/self/cwd")


def is_copy() -> bool:
    """Whether this is a copy of another image's Python, which is mounted read-only."""
    return sys.executable.startswith("/.anyruntime/")


def _files_in_use() -> set[str]:
    """Return what this Python has loaded, and the folders that it would look in."""
    with open("/proc/self/maps", "rb") as maps:
        paths = {os.fsdecode(line[line.index(b"/") : -1]) for line in maps if b" /" in line}
    paths.update(("/etc/ld.so.preload", "/etc/ld.so.cache"))
    for module in list(sys.modules.values()):
        paths.update(getattr(module, name, None) or "/" for name in ("__file__", "__cached__"))
    for name in ("LD_LIBRARY_PATH", "LD_PRELOAD", "LD_AUDIT"):
        # The loader of a copy is told where to look.
        is_overridden = name == "LD_LIBRARY_PATH" and is_copy()
        if os.environ.get(name) and not is_overridden:
            paths.update(os.environ[name].replace(" ", ":").replace(";", ":").split(":"))
    return {os.path.join(_FIRST_FOLDER, path) for path in (*paths, *sys.path)}


def _is_read_only(path: str) -> bool:
    return bool(os.statvfs(path).f_flag & os.ST_RDONLY)


def _open_to_others(paths: set[str]) -> str | None:
    """Return a file or folder on the way to these that a user other than root can change."""
    waiting, seen = list(paths), set()
    while waiting:
        path = waiting.pop()
        if path in seen:
            continue
        seen.add(path)
        waiting.append(os.path.dirname(path))
        try:
            status = os.lstat(path)
            if stat.S_ISLNK(status.st_mode):
                waiting.append(os.path.join(os.path.dirname(path), os.readlink(path)))
            elif (status.st_uid or status.st_mode & 0o022) and not _is_read_only(path):
                return path
        except OSError:  # Whoever could make it is decided by its parent.
            pass
        if len(seen) > 10_000:  # Links lead in a circle.
            return path
    return None


def exit_unless_safe() -> None:
    """End a root guest that could have no door, so that the backend brings another Python."""
    path = _open_to_others(_files_in_use()) if os.getuid() == 0 else None
    if path:
        sys.exit(f"users other than root can change {path}")


class Shortcut:
    def __init__(self) -> None:
        """Raises OSError if other users can change this Python."""
        self._files = _files_in_use()
        path = _open_to_others(self._files)
        if path:
            raise OSError(f"users other than root can change {path[:1000]}, a part of its Python")
        os.symlink(os.path.realpath(sys.executable), DOOR_PYTHON)

    def remove_unless_safe(self) -> None:
        """It goes for good, as a file may be changed before it is given back to root."""
        try:
            if _open_to_others(self._files):
                os.unlink(DOOR_PYTHON)
        except OSError:
            pass
