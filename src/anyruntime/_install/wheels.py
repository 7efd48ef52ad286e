"""Turning a project folder, an sdist or a wheel into a wheel in the cache."""

from __future__ import annotations

import email
import hashlib
import itertools
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from pathspec import GitIgnoreSpec

from .. import _cache as cache
from .._cache import digest
from .._core.errors import InstallFailed
from .._core.programs import ProgramFailed, run_program
from .._core.threads import in_thread
from .progress import step
from .uv import uv

# The copy has no history for a plug-in such as hatch-vcs to take a version from.
_VERSION_WITHOUT_HISTORY = {"SETUPTOOLS_SCM_PRETEND_VERSION": "0.0.0"}
_BUILD_ADVICE = (
    "It must be a package, with a [build-system] in its pyproject.toml. It is built from a copy "
    "without ignored files, or any outside it."
)
_NEVER = {".git", ".hg", ".svn", "__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache"}
_MARKS_OF_ENVIRONMENTS = ("pyvenv.cfg", "conda-meta")
# setuptools would ship what an earlier build left there, in place of the source.
_LEFT_BY_BUILDS = re.compile(r"build/(lib|bdist|temp|scripts)([.-][^/]*)?/|(.*/)?[^/]+\.egg-info/")
_MOST_BYTES, _MOST_FILES = 1024**3, 100_000

Rules = list[tuple[Path, GitIgnoreSpec]]


@dataclass(frozen=True)
class Wheel:
    key: str
    """The hash of its source."""
    path: Path
    name: str
    version: str
    requires_python: str
    requires: list[str]
    extras: list[str]

    def as_requirement(self, extras: tuple[str, ...] = ()) -> str:
        return f"{self.name}[{','.join(extras)}] @ {self.path.as_uri()}".replace("[]", "", 1)

    def dependencies(self) -> list[tuple[str, Requirement]]:
        parsed = map(Requirement, self.requires)
        return [(canonicalize_name(requirement.name), requirement) for requirement in parsed]


async def wheel_of(source: Path) -> Wheel:
    is_folder = source.is_dir()
    root = source if is_folder else source.parent
    names = await list_files(root) if is_folder else [source.name]
    key = await in_thread(hash_files, root, names)

    async def make(draft: Path) -> cache.Facts:
        if not is_folder and source.suffix == ".whl":
            await in_thread(copy_files, root, names, key, draft)
        else:
            step(f"building {source.name}")
            # In a copy, so that the build leaves nothing in the project and sees only its files.
            with tempfile.TemporaryDirectory() as folder:
                await in_thread(copy_files, root, names, key, copy := Path(folder, "source"))
                await uv(
                    f"build {source}",
                    *("build", "--wheel", "--no-sources", "--out-dir", draft),
                    copy if is_folder else copy / source.name,
                    cwd=copy,
                    env=_VERSION_WITHOUT_HISTORY,
                    advice=_BUILD_ADVICE,
                )
        return await in_thread(_describe, next(draft.glob("*.whl")))

    entry = await cache.obtain("wheel", key, source.name, make)
    facts = dict(entry.facts)
    return Wheel(key, entry.path / facts.pop("file"), **facts)


def _describe(path: Path) -> cache.Facts:
    try:
        with zipfile.ZipFile(path) as wheel:
            (name,) = (n for n in wheel.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", n))
            metadata = email.message_from_string(wheel.read(name).decode())
        return {
            "file": path.name,
            "name": canonicalize_name(metadata.get("Name", ""), validate=True),
            "version": metadata.get("Version", ""),
            "requires_python": metadata.get("Requires-Python", ""),
            "requires": [str(Requirement(r)) for r in metadata.get_all("Requires-Dist", [])],
            "extras": [canonicalize_name(e) for e in metadata.get_all("Provides-Extra", [])],
        }
    except (zipfile.BadZipFile, ValueError) as error:
        raise InstallFailed(f"{path.name} is not a valid wheel: {error}. Build it again.") from None


def _rules_of(folder: Path) -> Rules:
    files = (folder / ".git" / "info" / "exclude", folder / ".gitignore")
    texts = (file.read_text("utf-8-sig", "replace") for file in files if file.is_file())
    return [(folder, GitIgnoreSpec.from_lines(text.splitlines())) for text in texts]


def _is_ignored(path: Path, is_folder: bool, rules: Rules) -> bool:
    for folder, spec in reversed(rules):  # The nearest file with a matching rule decides.
        verdict = spec.check_file(f"{path.relative_to(folder)}{'/' * is_folder}").include
        if verdict is not None:
            return verdict
    return False


def _inherited_rules(root: Path) -> Rules:
    """Return the rules of the repository around the project, unless they ignore the whole of it."""
    rules: Rules = []
    for folder in () if (root / ".git").exists() else root.parents:
        rules = _rules_of(folder) + rules
        if (folder / ".git").exists():
            return [] if _is_ignored(root, True, rules) else rules
    return []


def _walk(folder: Path, rules: Rules, above: tuple[Path, ...]) -> Iterator[Path]:
    rules = rules + _rules_of(folder)
    for path in sorted(folder.iterdir()):
        is_folder = path.is_dir()
        if path.name in _NEVER or _is_ignored(path, is_folder, rules):
            continue
        if path.is_file():
            yield path
        elif is_folder and not any((path / mark).exists() for mark in _MARKS_OF_ENVIRONMENTS):
            real = path.resolve()
            if not any(seen.is_relative_to(real) for seen in above):  # A link may lead back up.
                yield from _walk(path, rules, (*above, real))


async def _tracked_though_ignored(root: Path) -> list[Path]:
    if not (shutil.which("git") and any((f / ".git").exists() for f in (root, *root.parents))):
        return []
    command = ["git", "ls-files", "-z", "--cached", "--ignored", "--exclude-standard"]
    try:
        listed, _ = await run_program(command, os.environ, cwd=root, decode=os.fsdecode)
    except ProgramFailed as error:
        if error.exit_code is None:
            raise OSError(f"git could not be started: {error}") from None
        return []  # git does not accept the folder as a repository.
    return [root / name for name in listed.split("\0")]


async def list_files(root: Path) -> list[str]:
    return await in_thread(_list_files, root, await _tracked_though_ignored(root))


def _list_files(root: Path, tracked: list[Path]) -> list[str]:
    names: set[str] = set()
    size, unignored = 0, _walk(root, _inherited_rules(root), (root.resolve(),))
    for path in itertools.chain(unignored, filter(Path.is_file, tracked)):
        if _LEFT_BY_BUILDS.match(name := str(path.relative_to(root))):
            continue
        names.add(name)
        size += path.stat().st_size
        if size > _MOST_BYTES or len(names) > _MOST_FILES:
            raise InstallFailed(
                f"{root} holds more than 1 GiB or {_MOST_FILES:,} files. "
                "Add what the package does not need to its .gitignore."
            )
    return sorted(names)


def hash_files(root: Path, names: list[str]) -> str:
    def describe(name: str) -> tuple[str, bool, str]:
        with (root / name).open("rb") as file:
            is_program = bool(os.fstat(file.fileno()).st_mode & 0o100)
            return name, is_program, hashlib.file_digest(file, "sha256").hexdigest()

    return digest(*map(describe, names))


def copy_files(root: Path, names: list[str], expected_hash: str, target: Path) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(root / name, target / name)
    if hash_files(target, names) != expected_hash:
        raise InstallFailed(f"{root} was changed while it was being packaged. Try again.")
