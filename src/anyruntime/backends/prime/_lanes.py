"""The helper's wire format, free of I/O."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

Value = str | int | bool | Sequence[str] | None

# Never part of UTF-8, so that text is never held back as the possible start of a mark.
_MARK_BEGINS = b"\xf5"
_LONGEST_LINE = 4096


def assignments(arguments: Mapping[str, Value]) -> str:
    """Shell source that sets these variables. It is ASCII, and holds no word of a list in the
    clear, so that `pkill -f` does not take the helper for the command that it carries.
    """
    return " ".join(f"{name}={_literal(value)}" for name, value in arguments.items())


def size_limit(limit: int | None) -> int | None:
    """bash's numbers have 64 bits."""
    return limit if limit is not None and limit < 2**60 else None


def _literal(value: Value) -> str:
    if value is None or isinstance(value, bool):
        return "1" if value else ""
    if isinstance(value, str | int):
        return str(value) if re.fullmatch(r"[A-Za-z0-9+/=._-]*", str(value)) else _escaped(value)
    return f"({' '.join(map(_escaped, value))})"


def _escaped(text: object) -> str:
    digits = str(text).encode(errors="surrogateescape").hex(" ")
    return "$'\\x" + digits.replace(" ", "\\x") + "'" if digits else "''"


class Lane:
    """One of a reply's two streams: noise, a mark and a header, the payload, a mark and a trailer.

    bash itself may write the noise, as when it warns of a locale.
    """

    def __init__(self, token: str) -> None:
        self._mark = _MARK_BEGINS + token.encode()
        self._pending = b""
        self._released = 0
        self._is_in_line = False
        self.header: list[str] | None = None
        self.trailer: list[str] | None = None

    @property
    def is_holding(self) -> bool:
        return bool(self.header is not None and not self._is_in_line and self._unreleased())

    def feed(self, data: bytes) -> bytes:
        """Return the payload in `data`, less an end that may be the start of a mark."""
        self._pending += data
        payload = b""
        while self.trailer is None:
            if not self._is_in_line:
                payload += self._read_up_to_mark()
            if not self._is_in_line or not self._read_line():
                return payload
        self._pending = b""
        return payload

    def release(self) -> bytes:
        """Give up what is held back. The mark is still recognised if the rest of it comes."""
        held, self._released = self._unreleased(), len(self._pending)
        return held

    def _unreleased(self) -> bytes:
        return self._pending[self._released :]

    def _read_up_to_mark(self) -> bytes:
        pending, mark = self._pending, self._mark
        end = pending.find(mark)
        self._is_in_line = end >= 0
        if end < 0:
            end = pending.rfind(_MARK_BEGINS, -len(mark))
            end = end if end >= 0 and mark.startswith(pending[end:]) else len(pending)
        before = pending[self._released : end]
        self._pending = pending[end + (len(mark) if self._is_in_line else 0) :]
        self._released = 0 if self._is_in_line else max(0, self._released - end)
        return b"" if self.header is None else before

    def _read_line(self) -> bool:
        line, newline, rest = self._pending.partition(b"\n")
        if not newline and len(line) <= _LONGEST_LINE:
            return False
        words = line[:_LONGEST_LINE].decode(errors="replace").split()
        if self.header is None:
            self.header = words
        else:
            self.trailer = words
        self._pending, self._is_in_line = rest, False
        return True
