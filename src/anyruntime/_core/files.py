"""What is known of a file in a sandbox."""

from __future__ import annotations

import stat
from dataclasses import dataclass
from typing import Literal

from .errors import FileTooLarge

MAX_ENTRIES = 1_000_000

Kind = Literal["file", "dir", "link", "other"]
_KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "dir", stat.S_IFLNK: "link"}


@dataclass(frozen=True, slots=True)
class FileInfo:
    """An entry of a folder in a sandbox, from `stat` or `list_dir`."""

    name: str
    """Bytes that are not UTF-8 are lone surrogates, which every file call takes back."""
    path: str
    """The absolute path."""
    kind: Kind
    size: int
    """In bytes. For a link, it is the length of its target."""
    mode: int
    """The permission bits, such as 0o644."""
    modified: float
    """Seconds since the epoch."""


_set_name, _set_path, _set_kind, _set_size, _set_mode, _set_modified = (
    vars(FileInfo)[name].__set__ for name in FileInfo.__slots__
)


def file_info(path: str, name: str, st_mode: int, size: int, modified: float) -> FileInfo:
    """Describe the entry `name` of the folder `path`."""
    # The constructor of a frozen class is slow enough to hold a long listing up.
    info = object.__new__(FileInfo)
    _set_name(info, name)
    _set_path(info, f"{path.rstrip('/')}/{name}")
    _set_kind(info, _KINDS.get(st_mode & 0o170000, "other"))
    _set_size(info, size)
    _set_mode(info, st_mode & 0o7777)
    _set_modified(info, modified)
    return info


def too_large(path: str, max_bytes: int | None) -> FileTooLarge:
    return FileTooLarge(
        f"{path!r} is larger than max_bytes ({max_bytes}). Raise it, or pass None for no limit."
    )


def too_many_entries(path: str) -> FileTooLarge:
    return FileTooLarge(
        f"{path!r} holds more than {MAX_ENTRIES:,} entries. Pick from them with a command."
    )
