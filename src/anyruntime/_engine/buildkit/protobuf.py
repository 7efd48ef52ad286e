"""The wire format of Protocol Buffers, for the few small messages of a build.

A library would need code that is generated from BuildKit's schemas.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

_VARINT, _SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def encode(fields: Mapping[int, int | bytes]) -> bytes:
    """The keys are the numbers of the fields."""
    parts = []
    for number, value in fields.items():
        if isinstance(value, int):
            parts += [_varint(number << 3 | _VARINT), _varint(value % 2**64)]
        else:
            parts += [_varint(number << 3 | _SIZED), _varint(len(value)), value]
    return b"".join(parts)


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


class Message:
    """A decoded message, whose fields are asked for by number. Raises ValueError for bad bytes."""

    def __init__(self, data: bytes) -> None:
        self._numbers: dict[int, int] = {}
        self._sized: defaultdict[int, list[bytes]] = defaultdict(list)
        at = 0
        while at < len(data):
            key, at = _read_varint(data, at)
            number, kind = key >> 3, key & 7
            if kind == _VARINT:
                self._numbers[number], at = _read_varint(data, at)
            elif kind == _SIZED:
                size, at = _read_varint(data, at)
                self._sized[number].append(data[at : at + size])
                at += size
            elif kind in _FIXED_SIZES:
                at += _FIXED_SIZES[kind]
            else:
                raise ValueError(f"a field is of the unknown kind {kind}")
        if at > len(data):
            raise ValueError("a field is cut short")

    def integer(self, number: int) -> int:
        return self._numbers.get(number, 0)

    def data(self, number: int) -> bytes:
        return next(reversed(self._sized[number]), b"")

    def text(self, number: int) -> str:
        return self.data(number).decode(errors="replace")

    def messages(self, number: int) -> list[Message]:
        return [Message(data) for data in self._sized[number]]


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise ValueError("a number is cut short, or too long")
