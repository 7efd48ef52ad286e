"""Calls that describe, list, make, move and remove the entries of folders."""

from __future__ import annotations

import errno
import os
import stat

from .call import Call
from .files import Sending
from .framing import LARGEST_READ, Message
from .regular import open_regular, write_all
from .tree import MAX_DEPTH

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Generator

    Steps = Generator[bytes, None, None]

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_ENTRIES_A_STEP = 256


def _record(status: os.stat_result, name: str) -> bytes:
    return b"%d %d %d %b\0" % (
        status.st_mode,
        status.st_size,
        status.st_mtime_ns,
        os.fsencode(name),
    )


class Home(Call):
    def begin(self, request: Message) -> None:
        env = self.sandbox.environment(self.sandbox.identity(request["user"]), {})
        self.finish({"home": env.get("HOME", "")[:4096]})


class Stat(Sending):
    def produce(self, request: Message) -> Steps:
        yield _record(os.stat(request["path"], follow_symlinks=request["follows"]), "")


class ListDir(Sending):
    def produce(self, request: Message) -> Steps:
        batch = []
        with os.scandir(request["path"]) as entries:
            for entry in entries:
                try:
                    batch.append(_record(entry.stat(follow_symlinks=False), entry.name))
                except FileNotFoundError:  # It has been removed since it was listed.
                    continue
                if len(batch) == _ENTRIES_A_STEP:
                    yield b"".join(batch)
                    batch.clear()
        yield b"".join(batch)


class MakeDir(Call):
    def begin(self, request: Message) -> None:
        path, mode = request["path"], request["mode"]
        with self.sandbox.identity(request["user"]):
            _make_parents(path)
            try:
                os.mkdir(path, 0o777 if mode is None else 0o700)
            except FileExistsError:
                if not (request["exist_ok"] and os.path.isdir(path)):
                    raise
                mode = None
            if mode is not None:
                with _Opened(os.open(path, _FOLDER)) as fd:
                    os.fchmod(fd, mode)
        self.finish({})


class Remove(Sending):
    def produce(self, request: Message) -> Steps:
        return _remove(request["path"], request["recursive"])


class Move(Sending):
    def produce(self, request: Message) -> Steps:
        source, target = request["path"], request["target"]
        is_folder = stat.S_ISDIR(os.lstat(source).st_mode)
        source, parent = _settled(source), os.path.dirname(target.rstrip("/"))
        if is_folder and f"{os.path.realpath(parent)}/".startswith(f"{os.path.realpath(source)}/"):
            raise OSError(errno.EINVAL, "A folder cannot hold itself")
        _make_parents(target)
        try:
            os.rename(source, target)
            return
        except OSError as error:
            if error.errno != errno.EXDEV:  # An overlay says that even of a folder of its image.
                raise
        if os.path.lexists(target) and os.path.samestat(os.lstat(source), os.lstat(target)):
            return  # Two mounts show one entry, and its copy would be removed as the source.
        # The target appears whole or not at all, and only then does the source go.
        draft = os.path.join(parent, ".anyruntime-" + os.urandom(8).hex())
        try:
            yield from _copy(source, None, draft, None, [os.path.basename(draft)])
            os.rename(draft, target)
        finally:
            if os.path.lexists(draft):
                for _ in _remove(draft, True, unlock=True):
                    pass
        yield from _remove(source, True)


class _Opened:
    def __init__(self, fd: int) -> None:
        self._fd = fd

    def __enter__(self) -> int:
        return self._fd

    def __exit__(self, *exc_info: object) -> None:
        os.close(self._fd)


def _settled(path: str) -> str:
    """Resolve the way to an entry, as that may lead through what is about to go."""
    parent, name = os.path.split(path)
    return os.path.join(os.path.realpath(parent), name)


def _make_parents(path: str) -> None:
    missing = []
    parent = os.path.dirname(path.rstrip("/"))
    while parent and not os.path.lexists(parent):
        missing.append(parent)
        parent = os.path.dirname(parent)
    for parent in reversed(missing):  # `os.makedirs` would run out of stack on a deep path.
        try:
            os.mkdir(parent)
        except FileExistsError:
            pass


def _identity(fd: int) -> tuple[int, int]:
    status = os.fstat(fd)
    return status.st_dev, status.st_ino


def _remove_one(name: str, parent: int | None) -> None:
    is_folder = stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode)
    (os.rmdir if is_folder else os.unlink)(name, dir_fd=parent)


def _enter(name: str, parent: int | None) -> int:
    """Open a folder, never through a link, and close its parent."""
    fd = os.open(name, _FOLDER, dir_fd=parent)
    if parent is not None:
        os.close(parent)
    return fd


def _remove(path: str, recursive: bool, unlock: bool = False) -> Steps:
    """Begin again if a folder has gone meanwhile, as when another call removes the same tree."""
    os.lstat(path)
    path = _settled(path)
    while os.path.lexists(path):
        try:
            yield from _try_to_remove(path, recursive, unlock)
            return
        except FileNotFoundError:
            yield b""


def _try_to_remove(path: str, recursive: bool, unlock: bool) -> Steps:
    """Remove an entry. Only one folder is open at a time, so a tree may have any depth.

    With `unlock`, folders are made writable first.
    """
    fd: int | None = None
    name, names, count = path, [path], 0
    # For each open folder: its name, its parent's identity, and what is left in that parent.
    above: list[tuple[str, tuple[int, int] | None, list[str]]] = []
    try:
        while names or above:
            count += 1
            if not count % _ENTRIES_A_STEP:
                yield b""
            if not names:
                name, parent, names = above.pop()
                if parent:
                    fd = _enter("..", fd)
                    if _identity(fd) != parent:
                        raise OSError(errno.EBUSY, "A folder was moved while it was being removed")
                os.rmdir(name, dir_fd=fd)
                continue
            name = names.pop()
            try:
                _remove_one(name, fd)
            except OSError as error:
                if error.errno == errno.ENOENT and above:
                    continue
                if not (recursive and error.errno in (errno.ENOTEMPTY, errno.EEXIST)):
                    raise
                parent = None if fd is None else _identity(fd)
                fd = _enter(name, fd)
                if unlock:
                    os.fchmod(fd, 0o700)
                listed = os.listdir(fd)
                above.append((name, parent, names))
                names = listed
    except OSError as error:
        culprit = os.path.join(*(folder for folder, _, _ in above), name)
        raise OSError(error.errno, error.strerror, culprit) from None
    finally:
        if fd is not None:
            os.close(fd)


def _copy(
    name: str, source: int | None, new_name: str, target: int | None, above: list[str]
) -> Steps:
    """Copy an entry between open folders, with its mode, its times and, if we may, its owner.

    `above` holds the names that lead to the copy, from the top of the draft.
    """
    if name == above[0]:  # Another mount has put the target inside the source.
        raise OSError(errno.EINVAL, "A folder cannot hold itself")
    status = os.lstat(name, dir_fd=source)
    times = status.st_atime_ns, status.st_mtime_ns
    if stat.S_ISDIR(status.st_mode):
        if len(above) > MAX_DEPTH:
            raise OSError(errno.ENAMETOOLONG, f"More than {MAX_DEPTH} folders deep")
        os.mkdir(new_name, 0o700, dir_fd=target)
        with _Opened(os.open(name, _FOLDER, dir_fd=source)) as old:  # noqa: SIM117
            with _Opened(os.open(new_name, _FOLDER, dir_fd=target)) as new:
                for child in os.listdir(old):
                    yield from _copy(child, old, child, new, [*above, child])
                _copy_status(status, new)
    elif stat.S_ISREG(status.st_mode):
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with _Opened(open_regular(name, os.O_NOFOLLOW, dir_fd=source)) as old:  # noqa: SIM117
            with _Opened(os.open(new_name, flags, 0o600, dir_fd=target)) as new:
                for chunk in iter(lambda: os.read(old, LARGEST_READ), b""):
                    if chunk.count(0) == len(chunk):  # A sparse file must not fill the disk.
                        os.lseek(new, len(chunk), os.SEEK_CUR)
                    else:
                        write_all(new, chunk)
                    yield b""
                os.ftruncate(new, os.lseek(new, 0, os.SEEK_CUR))
                _copy_status(os.fstat(old), new)
    else:
        if stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(name, dir_fd=source), new_name, dir_fd=target)
        else:
            os.mknod(new_name, status.st_mode, status.st_rdev, dir_fd=target)
        os.utime(new_name, ns=times, dir_fd=target, follow_symlinks=False)
        try:
            os.chown(new_name, status.st_uid, status.st_gid, dir_fd=target, follow_symlinks=False)
        except OSError:
            pass
    yield b""


def _copy_status(status: os.stat_result, fd: int) -> None:
    mode = stat.S_IMODE(status.st_mode)
    os.utime(fd, ns=(status.st_atime_ns, status.st_mtime_ns))
    try:
        os.fchown(fd, status.st_uid, status.st_gid)
    except OSError:  # The copy is ours, and must not run with our rights.
        mode &= ~(stat.S_ISUID | stat.S_ISGID)
    os.fchmod(fd, mode)
