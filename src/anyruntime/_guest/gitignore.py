"""Gitignore patterns, for both ends. The guest cannot import `re`, so they are matched by hand."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Sequence

    # This stands for one character: itself, or whether a set is negated, and its ranges.
    Token = str | tuple[bool, str]
    # This is the pattern of one name. None is `*`.
    Glob = list[Token | None]

# Each pair of characters is a range.
_CLASSES = {
    "alnum": "09AZaz",
    "alpha": "AZaz",
    "blank": "\t\t  ",
    "cntrl": "\0\x1f\x7f\x7f",
    "digit": "09",
    "graph": "!~",
    "lower": "az",
    "print": " ~",
    "punct": "!/:@[`{~",
    "space": "\t\n\r\r  ",
    "upper": "AZ",
    "xdigit": "09AFaf",
}


class Patterns:
    """The lines of a gitignore file. As in git, a malformed one matches nothing."""

    def __init__(self, lines: Sequence[str]) -> None:
        self._rules: list[_Rule] = []
        for line in reversed(lines):
            try:
                if not line.startswith("#"):
                    self._rules.append(_Rule(line))
            except LookupError:
                pass

    def exclude(self, names: Sequence[str], is_folder: bool) -> bool:
        """Whether the entry at this path is left out, given that its folder is not."""
        name = names[-1]
        for rule in self._rules:
            if name.startswith(rule.prefix) and name.endswith(rule.suffix):  # noqa: SIM102
                if (is_folder or not rule.needs_folder) and _matches(rule.globs, names, _fits_name):
                    return rule.excludes
        return False


class _Rule:
    def __init__(self, line: str) -> None:
        text = line.rstrip(" ")
        if (len(text) - len(text.rstrip("\\"))) % 2:  # A backslash keeps one space.
            text = line[: len(text) + 1]
        self.excludes, self.needs_folder = not text.startswith("!"), text.endswith("/")
        text = text[not self.excludes : len(text) - self.needs_folder]
        is_anchored = "/" in text
        globs = _parse(text[text[0] == "/" :])
        # None is `**`, which stands for any number of names. At the end it needs at least one.
        self.globs = [None if len(glob) > 1 and not any(glob) else glob for glob in globs]
        if self.globs[-1] is None:
            self.globs.append([None])
        if not is_anchored:
            self.globs.insert(0, None)
        # These rule most names out at little cost.
        self.prefix, self.suffix = _literal(globs[-1]), _literal(globs[-1][::-1])[::-1]


def _parse(text: str) -> list[Glob]:
    globs: list[Glob] = [[]]
    rest = [*reversed(text)]
    while rest:
        char = rest.pop()
        token = {"*": None, "?": (True, "")}.get(char, char)
        if char == "[":
            token = _parse_set(rest)
        elif char == "\\":
            token = rest.pop()
        if token == "/":
            globs.append([])
        else:
            globs[-1].append(token)
    return globs


def _parse_set(rest: list[str]) -> tuple[bool, str]:
    """Take what follows a `[` from the end of `rest`, which is reversed."""
    is_negated = rest[-1] in "!^" and bool(rest.pop())
    ranges, low = "", ""
    while not ranges or rest[-1] != "]":
        char = rest.pop()
        inside = "".join(rest[:-10:-1]).partition("]")[0]
        if char == "[" and len(inside) > 1 and inside[0] == inside[-1] == ":":
            ranges, low = ranges + _CLASSES[inside[1:-1]], ""
            del rest[-len(inside) - 1 :]
        elif char == "-" and low and rest[-1] != "]":
            high = rest.pop()
            ranges, low = ranges + low + (rest.pop() if high == "\\" else high), ""
        else:
            low = rest.pop() if char == "\\" else char
            ranges += low * 2
    rest.pop()
    return is_negated, ranges


def _literal(glob: Glob) -> str:
    """Return the plain characters that it begins with."""
    return "".join(token if isinstance(token, str) else "/" for token in glob).partition("/")[0]


def _fits_name(glob: Glob, name: str) -> bool:
    return _matches(glob, name, _fits_character)


def _fits_character(token: Token, char: str) -> bool:
    if isinstance(token, str):
        return token == char
    is_negated, ranges = token
    return is_negated != any(ranges[i] <= char <= ranges[i + 1] for i in range(0, len(ranges), 2))


def _matches(pattern: list[Any], items: Sequence[str], fits: Callable[[Any, str], bool]) -> bool:
    """None matches any run of items. Only the latest is tried again, so no input is slow."""
    at = index = 0
    retry = None
    while index < len(items):
        if at < len(pattern) and pattern[at] is None:
            at += 1
            retry = at, index + 1
        elif at < len(pattern) and fits(pattern[at], items[index]):
            at, index = at + 1, index + 1
        elif retry:
            at, index = retry
            retry = at, index + 1
        else:
            return False
    return all(part is None for part in pattern[at:])
