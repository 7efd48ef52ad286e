"""Copy the upper folder of a running sandbox's overlay.

The sandbox may swap any entry at any moment. So each is opened by its name in a folder that is
already open, no link is followed, and what was opened decides what is written.
"""

import errno
import os
import resource
import stat

from .attributes import OPEN_FOLDER, Attributes, is_whiteout, make_whiteout

MAX_DEPTH = 2048
_OPEN_ENTRY = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
# The entry has gone, or has become one of another kind.
_CHANGED = (errno.ENOENT, errno.ELOOP, errno.ENXIO, errno.EINVAL)


class _Folder:
    def __init__(self, source: int, target: int) -> None:
        self.source, self.target = source, target
        with os.scandir(source) as entries:
            self.left = [
                (e.name, e.is_file(follow_symlinks=False) or e.is_dir(follow_symlinks=False))
                for e in entries
            ]

    def finish(self) -> None:
        Attributes.of(os.fstat(self.source), self.source).give_to(self.target)
        os.close(self.source)
        os.close(self.target)


class _Copy:
    def __init__(self, links: int) -> None:
        self.size = 0
        # Each file with several names gets one more in this folder, as its path may be too long.
        self._links = links
        self._linked: set[str] = set()

    def tree(self, source: int, target: int) -> None:
        stack = [_Folder(source, target)]
        while stack:
            if len(stack) > MAX_DEPTH:
                raise ValueError(f"its folders are nested more than {MAX_DEPTH} deep")
            if not stack[-1].left:
                stack.pop().finish()
            elif inner := self._entry(stack[-1], *stack[-1].left.pop()):
                stack.append(inner)
        for name in self._linked:
            os.unlink(name, dir_fd=self._links)

    def _entry(self, folder: _Folder, name: str, can_open: bool) -> _Folder | None:
        fd, link = None, None
        try:
            if not can_open:
                status = os.stat(name, dir_fd=folder.source, follow_symlinks=False)
                can_open = stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)
            if can_open:
                fd = os.open(name, _OPEN_ENTRY, dir_fd=folder.source)
                status = os.fstat(fd)
            elif stat.S_ISLNK(status.st_mode):
                link = os.readlink(name, dir_fd=folder.source)
        except OSError as error:
            if error.errno in _CHANGED:
                return None
            raise
        try:
            if fd is not None and stat.S_ISDIR(status.st_mode):
                os.mkdir(name, 0o700, dir_fd=folder.target)
                return _Folder(os.dup(fd), os.open(name, OPEN_FOLDER, dir_fd=folder.target))
            if fd is not None and stat.S_ISREG(status.st_mode):
                self._file(fd, status, name, folder.target)
            else:
                _special(status, link, name, folder.target)
        except FileExistsError:  # A folder that changes while it is listed may repeat a name.
            pass
        finally:
            if fd is not None:
                os.close(fd)
        return None

    def _file(self, source: int, status: os.stat_result, name: str, folder: int) -> None:
        # The number alone may have passed to a new file by now.
        identity = f"{status.st_ino}-{status.st_mtime_ns}" if status.st_nlink > 1 else None
        if identity and identity in self._linked:
            os.rename(identity, name, src_dir_fd=self._links, dst_dir_fd=folder)
        else:
            target = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
            self.size += _copy_data(source, target, status)
            Attributes.of(status, source).give_to(target)
            os.close(target)
        if identity:
            self._linked.add(identity)
            try:
                os.link(name, identity, src_dir_fd=folder, dst_dir_fd=self._links)
            except OSError as error:
                if error.errno != errno.EMLINK:
                    raise
                self._linked.remove(identity)


def _special(status: os.stat_result, link: str | None, name: str, folder: int) -> None:
    """Sockets and devices are left out, as they are of an image."""
    if is_whiteout(status):
        return make_whiteout(name, folder)
    if link is not None:
        os.symlink(link, name, dir_fd=folder)
    elif stat.S_ISFIFO(status.st_mode):
        os.mkfifo(name, 0o600, dir_fd=folder)
    else:
        return None
    return Attributes.of(status).give_to(name, folder)


def _copy_data(source: int, target: int, status: os.stat_result) -> int:
    """Copy no more than the file had when it was opened, and keep its holes."""
    size = status.st_size
    if status.st_blocks * 512 >= size:
        return _copy_range(source, target, 0, size)
    copied = end = 0
    while end < size:
        try:
            start = os.lseek(source, end, os.SEEK_DATA)
            end = max(start + 1, os.lseek(source, start, os.SEEK_HOLE))
        except OSError as error:
            if error.errno != errno.ENXIO:  # This says that no more data follows.
                raise
            break
        os.lseek(target, start, os.SEEK_SET)
        copied += _copy_range(source, target, start, min(end, size))
    os.ftruncate(target, size)
    return copied


def _copy_range(source: int, target: int, start: int, end: int) -> int:
    position = start
    while position < end and (sent := os.sendfile(target, source, position, end - position)):
        position += sent
    return position - start


def copy_upper(upper: str, root: str) -> int:
    """Copy `upper` into the empty folder `root`, whose parent serves as scratch space."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)  # Each level takes two descriptors.
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    copy = _Copy(os.open(os.path.dirname(root), OPEN_FOLDER))
    copy.tree(os.open(upper, OPEN_FOLDER), os.open(root, OPEN_FOLDER))
    return copy.size
