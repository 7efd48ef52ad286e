"""A file or a folder as a stream of records, written and read by both ends.

Records are frames: OPEN begins an entry, DATA is content, END closes a file or a folder. An entry
has a name and no path, and is created relative to its folder's descriptor without following
links, so no stream can write outside its target.
"""

from __future__ import annotations

import errno
import os
import stat

from .framing import (
    CHUNK,
    DATA,
    END,
    OPEN,
    Decoder,
    Message,
    ProtocolError,
    field,
    frame,
    message_frame,
    parse_message,
)
from .gitignore import Patterns
from .regular import create_regular, open_regular, write_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Generator, Sequence

MAX_DEPTH = 200
_FOLDER = os.O_RDONLY | os.O_DIRECTORY
_END = frame(0, END)
_MOST_RECORDS_A_BATCH = 2048


class TooLarge(Exception):
    pass


def max_entries(max_bytes: int) -> int:
    """How many entries a folder may hold, at any depth. Even an empty one takes room on a disk."""
    return 1000 + max_bytes // 1024


def pack(path: str, exclude: Sequence[str] = ()) -> Generator[bytes, None, None]:
    """Yield the records of `path` in batches. It may be a link; links below it are kept.

    `exclude` holds gitignore patterns. While they match, a batch may be empty.
    """
    batch = bytearray()
    records = _pack_entry(path, (), None, Patterns(exclude))
    try:
        for count, record in enumerate(records, 1):
            batch += record
            if len(batch) >= CHUNK or not count % _MOST_RECORDS_A_BATCH:
                yield bytes(batch)
                batch.clear()
    finally:
        records.close()
    if batch:
        yield bytes(batch)


def _header(kind: str, name: str, status: os.stat_result, target: str = "") -> bytes:
    mode, mtime = stat.S_IMODE(status.st_mode), status.st_mtime_ns
    entry = {"kind": kind, "name": name, "mode": mode, "mtime": mtime, "target": target}
    return message_frame(0, OPEN, {**entry, "identity": _identity(status)})


def _identity(status: os.stat_result) -> str:
    return f"{status.st_dev} {status.st_ino} {status.st_ctime_ns}"


def _status(name: str, parent: int | None) -> os.stat_result | None:
    """Return the status of what a name leads to, or None if it leads nowhere."""
    try:
        return os.stat(name, dir_fd=parent)
    except OSError:
        return None


def _pack_entry(
    path: str, names: tuple[str, ...], parent: int | None, patterns: Patterns
) -> Generator[bytes, None, None]:
    """`names` lead from the top to this entry."""
    is_top, name = not names, names[-1] if names else path
    no_follow = 0 if is_top else os.O_NOFOLLOW
    try:
        status = os.stat(name, dir_fd=parent, follow_symlinks=is_top)
        if names and patterns.exclude(names, stat.S_ISDIR(status.st_mode)):
            yield b""
            return
        if stat.S_ISLNK(status.st_mode):
            yield _header("link", name, status, os.readlink(name, dir_fd=parent))
            return
        if stat.S_ISDIR(status.st_mode):
            if len(names) >= MAX_DEPTH:
                raise OSError(errno.ENAMETOOLONG, f"More than {MAX_DEPTH} folders deep")
            kind, fd = "folder", os.open(name, _FOLDER | no_follow, dir_fd=parent)
        elif stat.S_ISREG(status.st_mode) or is_top:
            kind, fd = "file", open_regular(name, os.O_RDONLY | no_follow, dir_fd=parent)
        else:
            return
    except OSError as error:
        if error.errno == errno.ENOENT and not is_top:  # Removed since it was listed.
            return
        raise OSError(error.errno, error.strerror, path) from None
    try:
        yield _header(kind, name, status)
        if kind == "file":
            for chunk in iter(lambda: os.read(fd, CHUNK), b""):
                yield frame(0, DATA, 0, chunk)
        else:
            for child in sorted(os.listdir(fd)):
                yield from _pack_entry(os.path.join(path, child), (*names, child), fd, patterns)
        yield _END
    finally:
        os.close(fd)


class _Entry:
    """A file or a folder that is being written."""

    def __init__(self, name: str, mode: int, mtime: int, parent: int | None) -> None:
        self.name, self.mode, self.mtime, self.parent = name, mode, mtime, parent
        self.fd = -1
        self.is_file = False
        self.is_new = True
        self.temporary: str | None = None


class Unpacker:
    """Writes a stream of records to `target`.

    A trusted stream keeps set-id bits, and a single file in it is written in place.
    """

    def __init__(self, target: str, trusted: bool, max_bytes: int | None = None) -> None:
        self._target, self._trusted, self._room = target, trusted, max_bytes
        self._entries_left = None if max_bytes is None else max_entries(max_bytes)
        self._decoder = Decoder(CHUNK)
        self._open: list[_Entry] = []
        self._begun, self._pid = False, os.getpid()

    def feed(self, data: bytes | memoryview) -> None:
        for _, kind, _, payload in self._decoder.feed(data):
            in_file = bool(self._open) and self._open[-1].is_file
            try:
                if kind == DATA and in_file:
                    self._write(payload)
                elif kind == END and self._open:
                    self._end()
                elif kind == OPEN and not in_file and (self._open or not self._begun):
                    self._begin(parse_message(payload))
                else:
                    raise ProtocolError("a file tree with a record out of place")
            except OSError as error:
                path = os.path.join(*(entry.name for entry in self._open))
                raise OSError(error.errno, error.strerror, path) from None
            except (ValueError, OverflowError):
                raise ProtocolError("a file tree with an impossible entry") from None

    def finish(self) -> None:
        if self._open or not self._begun:
            raise ProtocolError("a file tree that was cut short")

    def close(self) -> None:
        """Release everything, and remove the file that was half written."""
        while self._open:
            entry = self._open.pop()
            if entry.fd >= 0:
                os.close(entry.fd)
            if entry.temporary and os.getpid() == self._pid:  # A fork leaves it to its parent.
                try:
                    os.unlink(entry.temporary, dir_fd=entry.parent)
                except OSError:
                    pass

    def _begin(self, header: Message) -> None:
        kind, name = field(header, "kind", str), field(header, "name", str)
        is_top = not self._begun
        self._begun = True
        if is_top:
            name = self._target
        elif name in ("", ".", "..") or "/" in name or len(self._open) > MAX_DEPTH:
            raise ProtocolError("a file tree with a name that leads outside its folder")
        elif self._entries_left is not None:
            self._entries_left -= 1
            if self._entries_left < 0:
                raise TooLarge
        mode = field(header, "mode", int) & (0o7777 if self._trusted else 0o777)
        parent = None if is_top else self._open[-1].fd
        entry = _Entry(name, mode, field(header, "mtime", int), parent)
        self._open.append(entry)
        if is_top and kind == "file":
            _check_can_be_a_file(name)
        if is_top and not os.path.lexists(os.path.dirname(name)):
            os.makedirs(os.path.dirname(name), exist_ok=True)
        if kind == "folder":
            self._begin_folder(entry, is_top)
        elif kind == "file":
            entry.is_file = True
            present = _status(name, None) if is_top and self._trusted else None
            if present and _identity(present) == header["identity"]:  # It is its own source.
                entry.fd, entry.is_new = os.open(os.devnull, os.O_WRONLY), False
            elif is_top and self._trusted:
                entry.fd = create_regular(name, mode)
                entry.is_new = not present or os.getuid() in (0, present.st_uid)
            else:
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                entry.fd = os.open(_name_temporary(entry), flags, 0o600, dir_fd=parent)
        elif kind == "link" and not is_top:
            os.symlink(field(header, "target", str), _name_temporary(entry), dir_fd=parent)
            self._end()
        else:
            raise ProtocolError("a file tree with an unknown kind of entry")

    def _begin_folder(self, entry: _Entry, is_top: bool) -> None:
        try:
            os.mkdir(entry.name, 0o700, dir_fd=entry.parent)
        except FileExistsError:
            if not is_top and self._is_link_to_replace(entry):
                os.unlink(entry.name, dir_fd=entry.parent)
                os.mkdir(entry.name, 0o700, dir_fd=entry.parent)
            else:
                entry.is_new = False
        follows = is_top or (self._trusted and not entry.is_new)
        flags = _FOLDER if follows else _FOLDER | os.O_NOFOLLOW
        entry.fd = os.open(entry.name, flags, dir_fd=entry.parent)

    def _is_link_to_replace(self, entry: _Entry) -> bool:
        """An upload follows a link such as /bin, but none that another user has planted."""
        link = os.lstat(entry.name, dir_fd=entry.parent)
        if not stat.S_ISLNK(link.st_mode):
            return False
        if not self._trusted or link.st_uid not in (0, os.getuid()):
            return True
        target = _status(entry.name, entry.parent)
        return not (target and stat.S_ISDIR(target.st_mode))

    def _write(self, content: memoryview) -> None:
        if self._room is not None:
            self._room -= len(content)
            if self._room < 0:
                raise TooLarge
        write_all(self._open[-1].fd, content)

    def _end(self) -> None:
        entry = self._open[-1]
        # A folder that was there already, such as /tmp, keeps its own mode.
        if entry.fd >= 0 and entry.is_new:
            os.fchmod(entry.fd, entry.mode)
            os.utime(entry.fd, ns=(entry.mtime, entry.mtime))
        if entry.temporary:
            os.rename(entry.temporary, entry.name, src_dir_fd=entry.parent, dst_dir_fd=entry.parent)
        self._open.pop()
        if entry.fd >= 0:
            os.close(entry.fd)


def _check_can_be_a_file(path: str) -> None:
    present = _status(path, None)
    if path.endswith("/") or (present and stat.S_ISDIR(present.st_mode)):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if present and not stat.S_ISREG(present.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file")


def _name_temporary(entry: _Entry) -> str:
    """Renaming a file into place replaces a link of that name, where opening would follow it."""
    name = ".anyruntime-" + os.urandom(8).hex()
    entry.temporary = os.path.join(os.path.dirname(entry.name), name)
    return entry.temporary
