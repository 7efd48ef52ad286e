"""Split a Dockerfile's instruction into words, and expand their quotes and variables."""

from __future__ import annotations

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

# No image has a longer name, and a few lines of ARG could otherwise fill the memory.
_LONGEST = 512
_DEEPEST = 20
_NAME = re.compile(r"\w+")
_OPERATOR = re.compile(r":?[-+?]|##?|%%?|//?|")

Variables = Mapping[str, str | None]


class _Unknown(Exception):
    """The word is malformed, or beyond what we work out."""


class Lexer:
    def __init__(self, escape: str) -> None:
        self.escape = escape
        e = re.escape(escape)
        self._piece = re.compile(rf"{e}(.)|'([^']*+)'|\"((?:{e}.|[^\"])*+)\"|(\S)", re.DOTALL)

    def split(self, line: str) -> list[str]:
        """Split at the spaces outside quotes, and keep the quotes."""
        spans: list[list[int]] = []
        for piece in self._piece.finditer(line):
            if spans and spans[-1][1] == piece.start():
                spans[-1][1] = piece.end()
            else:
                spans.append([*piece.span()])
        return [line[start:end] for start, end in spans]

    def unquote(self, word: str) -> str:
        return self._piece.sub(lambda piece: piece[piece.lastindex or 0], word)

    def expand(self, word: str, variables: Variables) -> str | None:
        """Expand a word. None stands for what cannot be worked out, here and in `variables`."""
        try:
            return _Expansion(word, variables, self.escape).until("", 0)
        except _Unknown:
            return None


class _Expansion:
    def __init__(self, word: str, variables: Variables, escape: str) -> None:
        self._word, self._variables, self._escape, self._at = word, variables, escape, 0

    def _next(self) -> str:
        self._at += 1
        return self._word[self._at - 1 : self._at]

    def _take(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._word, self._at)
        self._at = found.end() if found else self._at
        return found[0] if found else ""

    def until(self, end: str, depth: int) -> str:
        """Expand up to the character `end`. An empty one is the end of the word."""
        text = ""
        while (character := self._next()) != end:
            if not character or depth > _DEEPEST or max(len(text), len(self._word)) > _LONGEST:
                raise _Unknown
            if end == "'":
                text += character
            elif character == self._escape:
                text += self._next()
            elif character == "$":
                text += self._variable(depth + 1)
            elif character in "'\"" and end != '"':
                text += self.until(character, depth + 1)
            else:
                text += character
        return text

    def _value(self, name: str) -> str:
        if (value := self._variables.get(name, "")) is None or len(value) > _LONGEST:
            raise _Unknown
        return value

    def _variable(self, depth: int) -> str:
        if not self._word.startswith("{", self._at):
            return self._value(name) if (name := self._take(_NAME)) else "$"
        self._next()
        name, operator = self._take(_NAME), self._take(_OPERATOR)
        value, operand = self._value(name), self.until("}", depth)
        is_set = bool(value) if operator.startswith(":") else name in self._variables
        match operator.removeprefix(":"):
            case "-":
                return value if is_set else operand
            case "+":
                return operand if is_set else ""
            case "#" | "##" | "%" | "%%":
                return _trimmed(value, operator, operand)
            case "/" | "//" if not re.search(r"[*?]|^/", operand):
                return value.replace(*operand.partition("/")[::2], 1 if operator == "/" else -1)
            case "?" if is_set:
                return value
            case "" if name and not operand:
                return value
        raise _Unknown


def _trimmed(value: str, operator: str, pattern: str) -> str:
    """`#` takes a match off the front, and `%` off the back. Doubled, each takes the longest."""
    sizes = range(len(value) + 1)
    for size in sizes if len(operator) == 1 else reversed(sizes):
        at = size if operator[0] == "#" else len(value) - size
        taken, kept = (value[:at], value[at:]) if operator[0] == "#" else (value[at:], value[:at])
        if fnmatchcase(taken, pattern):
            return kept
    return value
