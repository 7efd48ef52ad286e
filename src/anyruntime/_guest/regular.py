"""Opening paths that a command may have turned into something else."""

from __future__ import annotations

import errno
import os
import stat


def open_regular(path: str, flags: int, mode: int = 0o666, dir_fd: int | None = None) -> int:
    """Open a regular file. A pipe or a device is refused without blocking on it."""
    try:
        fd = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, mode, dir_fd=dir_fd)
    except OSError as error:
        if error.errno != errno.ENXIO:  # A socket, or a pipe with no reader.
            raise
        raise OSError(errno.EINVAL, "Not a regular file", path) from None
    kind = os.fstat(fd).st_mode
    if stat.S_ISREG(kind):
        return fd
    os.close(fd)
    if stat.S_ISDIR(kind):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    raise OSError(errno.EINVAL, "Not a regular file", path)


def create_regular(path: str, mode: int | None) -> int:
    """Open a file for overwriting in place, as a shell's `>` does, and create its parents."""
    flags, first_mode = os.O_WRONLY | os.O_CREAT, 0o666 if mode is None else 0o600
    try:
        fd = open_regular(path, flags, first_mode)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        fd = open_regular(path, flags, first_mode)
    try:
        # The mode comes first: a refusal then loses nothing, and no secret is ever exposed.
        if mode is not None and stat.S_IMODE(os.fstat(fd).st_mode) != mode:
            os.fchmod(fd, mode)  # Only its owner may change it.
        if os.fstat(fd).st_size:
            os.ftruncate(fd, 0)
    except OSError:
        os.close(fd)
        raise
    return fd


def write_all(fd: int, data: bytes | memoryview) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(fd, rest) :]
