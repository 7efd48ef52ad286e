"""The files that make up a project: all but version control, virtualenvs and what git ignores."""

from __future__ import annotations

import hashlib
import itertools
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from .._core.errors import InstallFailed
from .._core.programs import ProgramFailed, run_program
from .._core.tasks import in_thread
from .cache import digest

_NEVER = {".git", ".hg", ".svn", "__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache"}
_MARKS_OF_ENVIRONMENTS = ("pyvenv.cfg", "conda-meta")
# setuptools would ship what an earlier build left there, in place of the source.
_LEFT_BY_BUILDS = re.compile(r"build/(lib|bdist|temp|scripts)([.-][^/]*)?/|(.*/)?[^/]+\.egg-info/")
_MOST_BYTES, _MOST_FILES = 1024**3, 100_000

Rules = list[tuple[Path, GitIgnoreSpec]]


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
