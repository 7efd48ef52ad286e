"""The part of a command's stderr that is fit for an error message, and so for a log."""

from __future__ import annotations

import re
from collections.abc import Iterable

from .errors import printable
from .requests import CommandRequest
from .results import Result

_LINES, _CHARACTERS = 10, 1000
_MASK = "<env>"
# Masking a shorter value, such as the 1 of DEBUG=1, would hide ordinary text and no secret.
_SHORTEST_SECRET = 4
# A cut at `max_output` moves by this many bytes at most on each side, to spare a character.
_CUT_SLACK = 3


def last_lines(result: Result, request: CommandRequest) -> str:
    """The end of stderr, escaped, with the values of the command's `env` masked."""
    data = result.stdout_bytes if request._merges_stderr else result.stderr_bytes
    limit = request.max_output or 0
    is_cut = result.truncated and len(data) >= limit - 2 * _CUT_SLACK
    lines = data[limit // 2 if is_cut else 0 :].rstrip().rsplit(b"\n", _LINES)
    text = b"\n".join(lines[-_LINES:]).decode(errors="replace")
    return masked_end(text, request.env.values(), _CHARACTERS, is_cut and len(lines) <= _LINES)


def masked_end(text: str, values: Iterable[str], characters: int, is_cut: bool) -> str:
    """The last characters of untrusted text, escaped, with these values masked.

    If the text `is_cut`, it may begin with the end of a value, which no mask would match.
    """
    # Each line of a value is masked by itself, as the text may begin in the middle of one.
    stripped = (line.strip() for value in values for line in value.splitlines())
    lines = {line for line in stripped if len(line) >= _SHORTEST_SECRET}
    longest = max(map(len, lines), default=0)
    window = text[-(2 * characters + longest) :]
    start = 0
    if is_cut or len(window) < len(text):
        start = min(longest, len(window.partition("\n")[0]))
    pieces: list[str] = []
    for begin, end in sorted(span for line in lines for span in _spans(line, window)):
        if end > start:
            pieces += [window[start:begin], _MASK if begin >= start or not pieces else ""]
            start = end
    return printable("".join([*pieces, window[start:]]), characters)


def _spans(value: str, text: str) -> Iterable[tuple[int, int]]:
    """Where the value stands, also where it overlaps itself."""
    if value not in text:
        return ()
    return (found.span(1) for found in re.finditer(f"(?=({re.escape(value)}))", text))
