"""Decide which of the host's paths an untrusted project may read, and which it may write to."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_LONGEST_PATH = 4095


class Outside(str):
    """This is the type of each finding about a path that `readable` could allow."""


def outside(what: str) -> Outside:
    return Outside(f"{what} outside the project")


@dataclass(frozen=True)
class Folders:
    """A project may write to its `own` folder, and may only read the `readable` ones."""

    own: Path
    readable: tuple[Path, ...] = ()

    def may_write(self, path: str | Path) -> bool:
        return _is_inside(path, self.own)

    def may_read(self, path: str | Path) -> bool:
        return _is_inside(path, self.own, *self.readable)

    def gaps_in_read_only(self, source: str) -> Iterator[str]:
        """Say how a read-only bind of `source` would still let a service change the host."""
        own = os.path.realpath(self.own)
        for real in _destinations(source):
            if not os.path.exists(real):
                yield "does not exist, and the engine would create it"
                continue
            # Engines before 25 leave these writable.
            for point in _writable_mount_points():
                if Path(real) in point.parents and not point.is_relative_to(own):
                    yield f"holds the writable mount {point}"
            try:
                for path in _special_files(real, skipped=own):
                    yield f"exposes the socket, pipe or device {path}"
            except OSError as error:
                yield f"cannot be searched for sockets ({error.strerror}: {error.filename})"


def spellings(path: str | Path) -> set[str]:
    """Compose and the engine drop "link/.." from some paths, where the kernel follows the link."""
    return {os.fspath(path), os.path.normpath(path)}


def _destinations(path: str | Path) -> set[str]:
    return {os.path.realpath(spelling) for spelling in spellings(path)}


def _is_inside(path: str | Path, *folders: Path) -> bool:
    if len(os.fspath(path)) > _LONGEST_PATH:  # It cannot be opened, and is slow to resolve.
        return False
    roots = [os.path.realpath(folder) for folder in folders]
    return all(any(map(Path(real).is_relative_to, roots)) for real in _destinations(path))


def _special_files(path: str, skipped: str) -> Iterator[str]:
    """Links are passed over, as in a container they lead to the container's own files."""
    if not os.path.isdir(path):
        yield from [] if os.path.isfile(path) else [path]
        return
    pending = [path]
    while pending:
        if (folder := pending.pop()) == skipped:
            continue
        with os.scandir(folder) as listing:
            entries = [entry for entry in listing if not entry.is_symlink()]
        pending += (entry.path for entry in entries if entry.is_dir())
        yield from (entry.path for entry in entries if not (entry.is_dir() or entry.is_file()))


def _writable_mount_points() -> Iterator[Path]:
    """Only Linux lists its mounts. Elsewhere the engine's VM sees a shared folder as one mount."""
    if not (table := Path("/proc/self/mounts")).exists():
        return
    for line in table.read_bytes().splitlines():
        _, point, _, options, *_ = line.split(b" ")
        if b"rw" in options.split(b","):
            unescaped = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), point)
            yield Path(os.fsdecode(unescaped))
