"""The rules of a .dockerignore, applied as `docker build` does.

The Docker SDK's own matcher differs from that, and would let ignored files into an image.
"""

from __future__ import annotations

import posixpath
import re
from typing import NamedTuple

_PARTS = re.compile(r"\*\*/?|\[\^?(?:\\.|[^\]\\])+\]|\\?.", re.DOTALL)
_SPECIAL = re.compile(r"[*?\[\]\\]")
_WILDCARDS = {"*": "[^/]*", "?": "[^/]", "**": "(?:.*/)?", "**/": "(?:.*/)?"}


class _Rule(NamedTuple):
    is_exception: bool
    stem: str
    """What comes before the first wildcard."""
    regex: re.Pattern[str]


def _regex(pattern: str) -> str:
    if pattern.startswith("**") and pattern[2:3] != "/" and not _SPECIAL.search(pattern, 2):
        return ".*" + re.escape(pattern[2:])  # Only here does ** take part of a name, as in **.log.
    parts = _PARTS.findall(pattern)
    if "[" in parts or "\\" in parts:
        raise ValueError(f"{pattern!r} is unfinished")
    ending = ".*" if parts[-1] == "**" and parts.pop() else ""
    return "".join(map(_translated, parts)) + ending


def _translated(part: str) -> str:
    if part.startswith("["):
        members = re.findall(r"\\?.", part[1:-1], re.DOTALL)
        return "[" + "".join(m if m in ("^", "-") else re.escape(m[-1]) for m in members) + "]"
    return _WILDCARDS.get(part) or re.escape(part[-1])


class IgnoreRules:
    """Raises ValueError or re.error for a malformed pattern."""

    def __init__(self, text: str) -> None:
        self._rules: list[_Rule] = []
        for line in text.split("\n"):
            written = line.strip().removeprefix("!").strip()
            pattern = written and posixpath.normpath(written).lstrip("/")
            if pattern and not line.startswith("#"):
                regex = re.compile(_regex(pattern), re.DOTALL)
                stem = _SPECIAL.split(pattern)[0]
                self._rules.append(_Rule(line.strip().startswith("!"), stem, regex))

    def judge(self, path: str, inherited: frozenset[int]) -> tuple[bool, frozenset[int]]:
        """Whether a path is ignored, and the rules that what is in it inherits.

        A rule is tried only where it would change the verdict. So after `src/solution`, the line
        `!src` does nothing: src was not ignored, and what is in it does not inherit that rule.
        """
        is_ignored, matched = False, []
        for number, rule in enumerate(self._rules):
            would_change = rule.is_exception == is_ignored
            if number in inherited or (would_change and rule.regex.fullmatch(path)):
                is_ignored = not rule.is_exception
                matched.append(number)
        return is_ignored, frozenset(matched)

    def may_keep_something_in(self, folder: str) -> bool:
        stems = (rule.stem for rule in self._rules if rule.is_exception)
        return any(stem.startswith(folder + "/") or folder.startswith(stem) for stem in stems)
