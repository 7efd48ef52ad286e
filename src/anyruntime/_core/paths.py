"""From the paths that callers give to absolute ones. Free of I/O."""

from __future__ import annotations

import errno
import os
import posixpath


def is_in_home(path: str) -> bool:
    return path == "~" or path.startswith("~/")


def joined(base: str, path: str) -> str:
    """Join as a shell's `cd` would. A path in the home folder keeps its `~`."""
    return path if is_in_home(path) else posixpath.join(base, path) if path else base


def in_home(home: str, path: str) -> str:
    """Put `home`, which may have come from the sandbox, in the place of the `~`."""
    if not home.startswith("/") or "\0" in home:
        raise OSError(errno.ENOENT, "HOME is not an absolute path, so ~ has no meaning", path)
    return home.rstrip("/") + path[1:] or "/"


def local(path: str) -> str:
    """Make a path of the harness's absolute."""
    return os.path.join(os.getcwd(), os.path.expanduser(path) if is_in_home(path) else path)


def tidied(path: str) -> str:
    """Drop each `.` and each extra slash. A `..` stays, as it may follow a link."""
    return "/" + "/".join(name for name in path.split("/") if name not in ("", "."))


def check_names_entry(path: str) -> None:
    """Refuse to remove or move a folder that a slip would name.

    A bare `~` may be meant as the entry of that name, which `Path("./~")` also becomes.
    """
    entry = path.rstrip("/")
    if entry == "~" or posixpath.basename(entry) in ("", ".", ".."):
        problem = "Give an absolute path in place of `.`, `..` or `~`. The root cannot go"
        raise OSError(errno.EINVAL, problem, path)
