"""What a finished command leaves behind."""

from __future__ import annotations

import io
from dataclasses import dataclass, field
from functools import cached_property

_SHOWN_AT_EACH_END = 100


@dataclass(frozen=True)
class Result:
    """The outcome of a command. Death by signal n is exit code 128 + n."""

    exit_code: int
    stdout_bytes: bytes = b""
    stderr_bytes: bytes = b""
    truncated: bool = False
    duration: float = 0.0
    # Equality leaves these out, as programs compare results with ones that they have made.
    stdout_omitted: int = field(default=0, kw_only=True, compare=False)
    """How many bytes `max_output` left out of stdout."""
    stderr_omitted: int = field(default=0, kw_only=True, compare=False)
    """How many bytes `max_output` left out of stderr."""
    out_of_memory: bool | None = field(default=None, kw_only=True, compare=False)
    """Whether the kernel killed a process of this command for memory. None is unknown."""
    _cuts: tuple[int, int] = field(default=(0, 0), kw_only=True, compare=False)
    """Where in each stream the omitted bytes were."""

    def __repr__(self) -> str:
        return (
            f"{type(self).__qualname__}(exit_code={self.exit_code!r}, "
            f"stdout_bytes={_shortened(self.stdout_bytes)}, "
            f"stderr_bytes={_shortened(self.stderr_bytes)}, "
            f"truncated={self.truncated!r}, duration={self.duration!r}"
            f"{', out_of_memory=True' if self.out_of_memory else ''})"
        )

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    @cached_property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @cached_property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")

    def text(self) -> str:
        """Stdout and then stderr, for a model to read. A line at each cut says what is missing."""
        pieces = [
            *_around_cut(self.stdout_bytes, self._cuts[0], self.stdout_omitted),
            *_around_cut(self.stderr_bytes, self._cuts[1], self.stderr_omitted),
        ]
        if self.truncated and not (self.stdout_omitted or self.stderr_omitted):
            pieces.append("[... some output was omitted ...]\n")  # Its backend did the cutting.
        *ended, last = [*filter(None, pieces)] or [""]
        return "".join([*(text if text[-1] == "\n" else f"{text}\n" for text in ended), last])


def _around_cut(output: bytes, cut: int, omitted: int) -> list[str]:
    if not omitted:
        return [output.decode(errors="replace")]
    line = f"[... {omitted} {'byte' if omitted == 1 else 'bytes'} omitted ...]\n"
    return [output[:cut].decode(errors="replace"), line, output[cut:].decode(errors="replace")]


def _shortened(output: bytes) -> str:
    if len(output) <= 2 * _SHOWN_AT_EACH_END:
        return repr(output)
    head, tail = output[:_SHOWN_AT_EACH_END], output[-_SHOWN_AT_EACH_END:]
    return f"<{len(output):,} bytes: {head!r} ... {tail!r}>"


class OutputBuffer:
    """Keeps the head and the tail of a stream, `limit` bytes in all."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._head = io.BytesIO()  # Its value takes no copy.
        self._tail = bytearray()
        self.truncated = False
        self.total = 0

    @property
    def cut(self) -> int:
        """Where in its value the head ends."""
        return len(head := self._head.getvalue()) - _unfinished(head) if self.truncated else 0

    def append(self, data: bytes | memoryview) -> None:
        self.total += len(data)
        if self._limit is None:
            self._head.write(data)
            return
        if not self.truncated:
            if self._head.tell() + len(data) <= self._limit:
                self._head.write(data)
                return
            self.truncated = True
            self._head.write(data)
            self._head.seek(self._limit // 2)
            data = self._head.read()
            self._head.truncate(self._limit // 2)
        self._tail += data
        del self._tail[: len(self._tail) - (self._limit - self._limit // 2)]

    def value(self) -> bytes:
        whole = self._head.getvalue()
        if not self.truncated:
            return whole
        head = memoryview(whole)[: self.cut]
        return b"".join((head, memoryview(self._tail)[_orphaned(self._tail) :]))


def _is_continuation(byte: int) -> bool:
    return byte & 0xC0 == 0x80


def _unfinished(data: bytes) -> int:
    """How many bytes at the end begin a UTF-8 character without completing it."""
    for count, byte in enumerate(reversed(data[-3:]), 1):
        if not _is_continuation(byte):
            length = 4 if byte >= 0xF0 else 3 if byte >= 0xE0 else 2 if byte >= 0xC0 else 1
            return count if length > count else 0
    return 0


def _orphaned(data: bytearray) -> int:
    """How many bytes at the start complete a UTF-8 character that was cut."""
    start = data[:3]
    return next((i for i, byte in enumerate(start) if not _is_continuation(byte)), len(start))
