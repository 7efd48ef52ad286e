"""Splitting a terminal's output into text, control characters and escape sequences.

The output is untrusted, so what is kept between two chunks has a fixed limit. The parser of pyte
has none, and shows as text the parts of any sequence whose form it does not know.
"""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from typing import NamedTuple

_LONGEST_SEQUENCE = 128
_TOKEN = re.compile(
    r"(?P<text>[^\x00-\x1f\x7f-\x9f]{1,128})"
    r"|(?P<string>\x1b[\]PX^_])"
    r"|\x1b(?:\[[ -?]*(?P<csi>[@-~])?|[ -/]*(?P<escape>[0-~])?)"
    r"|(?P<control>.)",
    re.DOTALL,
)
_STRING_END = re.compile(r"[\x07\x18\x1a\x1b]")
_CSI = re.compile(r"\x1b(\[[<-?]?)([0-9;]*)([ -/]*[@-~])")


class Control(NamedTuple):
    """A control character, or an escape sequence."""

    name: str
    """The character, or the sequence without its ESC and its numbers, such as "[?h"."""
    numbers: tuple[int, ...] = ()
    """One that was left out is 0."""


class Parser:
    """Strings, such as a window's title, are skipped as they come."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unfinished = ""
        self._is_in_string = False

    def parse(self, chunk: bytes) -> Iterator[str | Control]:
        """Yield the chunk in small parts. Take them all before passing another chunk."""
        data, self._unfinished = self._unfinished + self._decoder.decode(chunk), ""
        position = 0
        while True:
            if self._is_in_string:
                if not (end := _STRING_END.search(data, position)):
                    return
                position, self._is_in_string = end.start(), False
            if not (match := _TOKEN.match(data, position)):
                return
            position, token, kind = match.end(), match[0], match.lastgroup
            self._is_in_string = kind == "string"
            if kind is None and position == len(data):
                self._unfinished = token[:_LONGEST_SEQUENCE]  # With its end, it is then too long.
            else:
                yield token if kind == "text" else _control(token, kind)


def _control(token: str, kind: str | None) -> Control:
    """What is malformed gets no name. It is still yielded, so that a flood of it is in parts."""
    if kind == "control":
        return Control(token)
    if len(token) <= _LONGEST_SEQUENCE:
        if kind == "escape":
            return Control(token[1:])
        if match := _CSI.fullmatch(token):
            numbers = tuple(int(digits or 0) for digits in match[2].split(";"))
            return Control(match[1] + match[3], numbers)
    return Control("")
