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


def create_regular(path: str, mode: int = 0o666) -> int:
    """Open a file for overwriting in place, as a shell's `>` does, and create its parents."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    try:
        return open_regular(path, flags, mode)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return open_regular(path, flags, mode)


def write_all(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(fd, rest) :]
