"""The rules of a .dockerignore, applied as `docker build` does.

The Docker SDK's own matcher differs from that, and would let ignored files into an image.
"""

from __future__ import annotations

import itertools
import posixpath
import re
from typing import NamedTuple

_PARTS = re.compile(r"\*\*/?|\[\^?(?:\\.|[^\]\\])+\]|\\?.", re.DOTALL)
_SPECIAL = re.compile(r"[*?\[\]\\]")


class _Step(NamedTuple):
    regex: re.Pattern[str]
    repeats: bool = False
    """Whether it is taken any number of times, and not just once."""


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
        """What comes before the first wildcard."""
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


class IgnoreRules:
    """Raises ValueError or re.error for a malformed pattern."""

    def __init__(self, text: str) -> None:
        self._rules: list[_Rule] = []
        for line in text.split("\n"):
            written = line.strip().removeprefix("!").strip()
            pattern = written and posixpath.normpath(written).lstrip("/")
            if pattern and not line.startswith("#"):
                self._rules.append(_Rule(pattern, line.strip().startswith("!")))

    def judge(self, path: str, inherited: frozenset[int]) -> tuple[bool, frozenset[int]]:
        """Whether a path is ignored, and the rules that what is in it inherits.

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
