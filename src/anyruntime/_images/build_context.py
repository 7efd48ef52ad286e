"""Find the files that a build sees, and hash their content."""

from __future__ import annotations

import hashlib
import io
import itertools
import os
import posixpath
import re
import stat
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, NamedTuple

from .._core.errors import ConfigError
from .dockerfile import Dockerfile, Sources

# A Dockerfile gets this name if it is outside its context, or if the context ignores it.
_SPARE_NAME = ".anyruntime.Dockerfile"
_RULES = ".dockerignore"
_MAX_DOCKERFILE_BYTES = 16 * 1024 * 1024  # BuildKit takes no more.
_PARTS = re.compile(r"\*\*/?|\[\^?(?:\\.|[^\]\\])+\]|\\?.", re.DOTALL)
_SPECIAL = re.compile(r"[*?\[\]\\]")


def _file_at(path: Path) -> Path:
    return path / "Dockerfile" if path.is_dir() else path


def read_dockerfile(path: Path) -> Dockerfile:
    """Read the Dockerfile at `path`, which may also be its folder."""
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
    """This maps each name in the archive to its source."""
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
            ignore = _IgnoreRules(rules.read_text("utf-8-sig") if rules.is_file() else "")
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
        """Hash the names, modes, links and bytes, and not the times or owners."""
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
        """A builder that reads the Dockerfile from the archive finds it under this name."""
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
        """Return the files, and also each ignored folder in which something is kept."""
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
    ignore: _IgnoreRules,
    sources: Sources | None,
    inherited: frozenset[int] = frozenset(),
) -> Iterator[str]:
    """Yield the names to keep. `sources` start from `prefix`, and None stands for everything."""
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


class _Step(NamedTuple):
    regex: re.Pattern[str]
    repeats: bool = False
    """A step that repeats is taken any number of times, and not just once."""


_ANYTHING = _Step(re.compile(".", re.DOTALL), repeats=True)
_FOLDERS = _Step(re.compile("[^/]*/"), repeats=True)
_IN_A_NAME = re.compile("[^/]")
_WILDCARDS = {
    "?": _Step(_IN_A_NAME),
    "*": _Step(_IN_A_NAME, repeats=True),
    "**": _FOLDERS,
    "**/": _FOLDERS,
}


class _Rule:
    def __init__(self, pattern: str, is_exception: bool) -> None:
        self.is_exception = is_exception
        plain = _SPECIAL.split(pattern)
        self.stem = plain[0]
        """The stem is what comes before the first wildcard."""
        self._ending = plain[-1].lstrip("/")  # A **/ may match nothing, not even its slash.
        self._steps = _steps(pattern)
        # Most paths lack one of the stretches between the stars, and that is quick to find out.
        self._stretches = [
            re.compile("".join(step.regex.pattern for step in steps))
            for repeats, steps in itertools.groupby(self._steps, lambda step: step.repeats)
            if not repeats
        ]

    def matches(self, path: str) -> bool:
        """Follow every way to match at once. One regex could backtrack for years on `*a*a*a...`."""
        if not (path.startswith(self.stem) and path.endswith(self._ending)):
            return False
        if not all(stretch.search(path) for stretch in self._stretches):
            return False
        places = {0}
        for regex, repeats in self._steps:
            starts, places = list(places), places if repeats else set()
            while starts:
                found = regex.match(path, starts.pop())
                if found and found.end() not in places:
                    places.add(found.end())
                    if repeats:
                        starts.append(found.end())
        return len(path) in places


def _steps(pattern: str) -> list[_Step]:
    parts = _PARTS.findall(pattern)
    if "[" in parts or "\\" in parts:
        raise ValueError(f"{pattern!r} is unfinished")
    steps = [_step(part) for part in parts]
    if parts[0] == "**" and not _SPECIAL.search(pattern, 2):
        steps[0] = _ANYTHING  # Only here does ** take the start of a name, as in **.log.
    if parts[-1] == "**":
        steps[-1] = _ANYTHING
    return steps


def _step(part: str) -> _Step:
    if part.startswith("["):
        members = re.findall(r"\\?.", part[1:-1], re.DOTALL)
        listed = "".join(m if m in ("^", "-") else re.escape(m[-1]) for m in members)
        return _Step(re.compile(f"[{listed}]"))
    return _WILDCARDS.get(part) or _Step(re.compile(re.escape(part[-1])))


class _IgnoreRules:
    """These are the rules of a .dockerignore. A malformed one raises ValueError or re.error.

    The Docker SDK's matcher differs from `docker build`, and would let ignored files into an image.
    """

    def __init__(self, text: str) -> None:
        self._rules: list[_Rule] = []
        for line in text.split("\n"):
            written = line.strip().removeprefix("!").strip()
            pattern = written and posixpath.normpath(written).lstrip("/")
            if pattern and not line.startswith("#"):
                self._rules.append(_Rule(pattern, line.strip().startswith("!")))

    def judge(self, path: str, inherited: frozenset[int]) -> tuple[bool, frozenset[int]]:
        """Return whether a path is ignored, and the rules that its content inherits.

        A rule is tried only where it would change the verdict. So after `src/solution`, the line
        `!src` does nothing: src was not ignored, and what is in it does not inherit that rule.
        """
        is_ignored, matched = False, []
        for number, rule in enumerate(self._rules):
            would_change = rule.is_exception == is_ignored
            if number in inherited or (would_change and rule.matches(path)):
                is_ignored = not rule.is_exception
                matched.append(number)
        return is_ignored, frozenset(matched)

    def may_keep_something_in(self, folder: str) -> bool:
        stems = (rule.stem for rule in self._rules if rule.is_exception)
        return any(stem.startswith(folder + "/") or folder.startswith(stem) for stem in stems)
