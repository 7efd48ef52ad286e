"""Which files a build sees, and the hash of their content."""

from __future__ import annotations

import hashlib
import io
import os
import posixpath
import re
import stat
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO

from .._core.errors import ConfigError
from .dockerfile import Dockerfile, Sources
from .dockerignore import IgnoreRules

# For a Dockerfile that is outside its context, or that the context ignores.
_SPARE_NAME = ".anyruntime.Dockerfile"
_RULES = ".dockerignore"
_MAX_DOCKERFILE_BYTES = 16 * 1024 * 1024  # BuildKit takes no more.


def _file_at(path: Path) -> Path:
    return path / "Dockerfile" if path.is_dir() else path


def read_dockerfile(path: Path) -> Dockerfile:
    """`path` is the file, or its folder."""
    path = _file_at(path)
    if not path.is_file():
        raise ConfigError(f"There is no Dockerfile at {path}. Check `dockerfile`.")
    if path.stat().st_size > _MAX_DOCKERFILE_BYTES:
        raise ConfigError(f"The Dockerfile {path} is over 16 MiB. Is it the right file?")
    return Dockerfile(path.read_bytes())


@dataclass(frozen=True)
class BuildContext:
    dockerfile_name: str
    files: dict[str, Path]
    """Each name in the archive, and its source."""
    dockerfile: Dockerfile

    @classmethod
    def scan(
        cls, dockerfile: Path, parsed: Dockerfile, root: Path | None, sources: Sources | None = None
    ) -> BuildContext:
        """With `sources`, the files that none of them names are left out, and are never read."""
        dockerfile = _file_at(dockerfile)
        root = root or dockerfile.parent
        if not root.is_dir():
            raise ConfigError(f"There is no folder at {root}. Check `build_context`.")
        own_rules = dockerfile.with_name(dockerfile.name + _RULES)
        rules = own_rules if own_rules.is_file() else root / _RULES
        try:
            ignore = IgnoreRules(rules.read_text("utf-8-sig") if rules.is_file() else "")
        except (re.error, ValueError) as error:
            raise ConfigError(
                f"{rules} cannot be read as UTF-8 patterns: {error}. Mend it."
            ) from None
        try:
            files = {name: root / name for name in _walk(root, "", ignore, sources)}
        except _FollowsLink:
            files = {name: root / name for name in _walk(root, "", ignore, None)}
        name = os.path.relpath(dockerfile, root)
        if name not in files or dockerfile.is_symlink():
            name = _SPARE_NAME
        return cls(name, files, parsed)

    def digest(self) -> str:
        """Covers names, modes, links and bytes, and not times or owners."""
        digest = hashlib.sha256(hashlib.sha256(self.dockerfile.content).digest())
        for name, source in self.files.items():
            mode = source.lstat().st_mode
            content = os.readlink(source) if stat.S_ISLNK(mode) else ""
            if stat.S_ISREG(mode):
                with source.open("rb") as file:
                    content = hashlib.file_digest(file, "sha256").hexdigest()
            digest.update(ascii((name, mode, content)).encode())
        return digest.hexdigest()

    @property
    def archived_name(self) -> str:
        """Where a builder that reads the Dockerfile from the archive finds it."""
        return self.dockerfile_name if self.dockerfile.is_as_saved else _SPARE_NAME

    def archive(self, file: IO[bytes], with_dockerfile: bool) -> None:
        """Each folder is followed by what is in it. Without `with_dockerfile`, the Dockerfile is
        there only as any other file is.
        """
        with tarfile.open(fileobj=file, mode="w") as archive:
            for name, source in self._with_folders().items():
                archive.inodes.clear()  # type: ignore[attr-defined]  # A hard link becomes a copy.
                archive.add(source, name, recursive=False, filter=_owned_by_root)
            if with_dockerfile and self.archived_name == _SPARE_NAME:
                _add(archive, _SPARE_NAME, self.dockerfile.content)
                # The engine keeps a Dockerfile from COPY only if .dockerignore names it.
                kept = self.files.get(_RULES)
                # Through a link, an untrusted context could copy in any file of this machine.
                rules = kept.read_bytes() if kept and not kept.is_symlink() else _RULES.encode()
                _add(archive, _RULES, rules + f"\n{_SPARE_NAME}\n".encode())
        file.seek(0)

    def _with_folders(self) -> dict[str, Path]:
        """The files, and also each ignored folder in which something is kept."""
        entries = dict(self.files)
        for name, source in list(entries.items()):
            while (name := posixpath.dirname(name)) and name not in entries:
                entries[name] = source = source.parent
        return dict(sorted(entries.items(), key=lambda entry: os.fsencode(entry[0]).split(b"/")))


def _add(archive: tarfile.TarFile, name: str, data: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(data)
    archive.addfile(member, io.BytesIO(data))


def _owned_by_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


class _FollowsLink(Exception):
    """A source is a link, or lies below one, so it may stand for any other file."""


def _walk(
    root: Path,
    prefix: str,
    ignore: IgnoreRules,
    sources: Sources | None,
    inherited: frozenset[int] = frozenset(),
) -> Iterator[str]:
    """`sources` start from `prefix`. None stands for all that is there."""
    with os.scandir(root / prefix) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        name, within = prefix + entry.name, None
        if sources is not None:
            rests = {source[1:] for source in sources if fnmatchcase(entry.name, source[0])}
            if not rests:
                continue
            if entry.is_symlink():
                raise _FollowsLink
            # A source that ends here takes in all below, but another may still follow a link.
            within = {rest or ("*",) for rest in rests} if any(rests) else None
        is_ignored, matched = ignore.judge(name, inherited)
        if is_kept := not is_ignored:
            yield name
        if entry.is_dir(follow_symlinks=False) and (is_kept or ignore.may_keep_something_in(name)):
            yield from _walk(root, name + "/", ignore, within, matched)
