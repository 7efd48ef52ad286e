"""Checks of what callers pass, made before anything reaches a sandbox."""

from __future__ import annotations

import math
import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from types import UnionType

from .errors import ConfigError, WrongType

StrPath = str | os.PathLike[str]
Data = bytes | bytearray | memoryview
User = str | int
Seconds = float | str | timedelta

MAX_OUTPUT = 10 * 1024 * 1024
MAX_READ = 100 * 1024 * 1024
_MOST_PATTERNS = 10_000

# These are Linux's limits. They apply on every system, before anything is sent to the sandbox.
_MAX_ARGUMENT_BYTES = 128 * 1024 - 1
_MAX_COMMAND_BYTES = 2 * 1024 * 1024
_MAX_PATH_BYTES = 4095
_LONGEST_DURATION = 100 * 365 * 86400.0
_UNITS = {
    **dict.fromkeys(("ms", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
}
_NUMBER = r"\d+(?:\.\d*)?|\.\d+"
_TERM = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")


def encoded(value: object, what: str) -> bytes:
    """Return the bytes that the sandbox will see. The error never quotes the value."""
    if not isinstance(value, str):
        raise WrongType(f"{what} must be text, not {type(value).__name__}. Convert it with str().")
    if "\0" in value:
        raise _has_nul_byte(what)
    return text_as_bytes(value, what)


def _has_nul_byte(what: str) -> ConfigError:
    """A frame that raised its own variable would form a cycle, which keeps its callers alive."""
    error = ConfigError(f"{what} holds a NUL byte. Pass binary data as input or in a file.")
    error.has_nul_byte = True
    return error


def check_argv(argv: Sequence[StrPath]) -> tuple[str, ...]:
    if isinstance(argv, str | bytes) or not isinstance(argv, Sequence):
        raise WrongType(
            f"argv must be a list such as ['ls', '-l'], not {type(argv).__name__}. "
            "To run a command line, use shell()."
        )
    words = tuple([word if isinstance(word, str) else _as_text(word) for word in argv])
    for index, word in enumerate(words):
        if not (isinstance(word, str) and word.isascii()) or "\0" in word:
            encoded(word, f"argv[{index}]")
    if not words or not words[0]:
        raise ConfigError("argv names no program. Pass a list such as ['ls', '-l'].")
    return words


def _as_text(word: StrPath) -> str:
    return os.fspath(word) if isinstance(word, os.PathLike) else word


def check_shell(shell: str | Sequence[str]) -> tuple[str, ...]:
    try:
        words = shlex.split(shell) if isinstance(shell, str) else shell
    except ValueError as error:
        raise ConfigError(f'shell must be a command such as "bash -l": {error}.') from None
    return check_argv(words)


def text_as_bytes(text: str, what: str, encoding: str = "utf-8") -> bytes:
    try:
        return text.encode(encoding, "surrogateescape")
    except UnicodeEncodeError as error:
        raise ConfigError(
            f"{what} holds a character that {encoding} cannot encode, at position {error.start}. "
            "Remove it, or pass bytes."
        ) from None


def check_env(env: Mapping[str, str] | None) -> dict[str, str]:
    if env is None:
        return {}
    if not isinstance(env, Mapping):
        raise WrongType(f"env must map names to values, and cannot be a {type(env).__name__}.")
    for name, value in env.items():
        if not encoded(name, "A name in env") or "=" in name:
            shown = name.partition("=")[0]
            raise ConfigError(f"A name in env ({shown!r}) is empty or holds '='. Rename it.")
        encoded(value, f"env[{name!r}]")
    return dict(env)


def check_command_size(argv: Sequence[str], env: Mapping[str, str]) -> None:
    words = [*argv, *map("=".join, env.items())]
    if 4 * sum(map(len, words)) + 9 * len(words) < _MAX_ARGUMENT_BYTES:
        return  # It fits in any encoding.
    sizes = [len(word.encode(errors="surrogateescape")) for word in words]
    if max(sizes) > _MAX_ARGUMENT_BYTES or sum(sizes) + 9 * len(sizes) > _MAX_COMMAND_BYTES:
        raise command_too_long(argv, env)


def command_too_long(argv: Sequence[str], env: Mapping[str, str]) -> ConfigError:
    parts = [(f"argv[{index}]", word) for index, word in enumerate(argv)]
    parts += [(f"env[{name!r}]", value) for name, value in env.items()]
    size, what = max((len(encoded(value, what)), what) for what, value in parts)
    return ConfigError(
        "The arguments and variables are too long for the sandbox's kernel; the longest is "
        f"{what}, at {size} bytes. Linux takes 128 KiB each and about 2 MiB in all. "
        "Pass it as input or in a file."
    )


def check_user(user: str | int) -> str:
    text = str(user) if type(user) is int else user
    encoded(text, "user")
    assert isinstance(text, str)
    if not re.fullmatch(r"[^\s:-][^:]{0,255}(:[^:]{1,256})?", text := text.strip()):
        raise ConfigError(f"user must be a name or a uid, with an optional :group, not {user!r}.")
    return text


def check_path(path: StrPath, what: str) -> str:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    size = len(encoded(text, what))
    if not 0 < size <= _MAX_PATH_BYTES:
        raise ConfigError(f"{what} must be a path of 1 to {_MAX_PATH_BYTES} bytes, not {size}.")
    return text


def check_type(value: object, kind: type | UnionType, what: str, advice: str) -> None:
    if not isinstance(value, kind):
        raise WrongType(f"{what} cannot be {type(value).__name__}. {advice}")


def check_bytes(data: Data, what: str, advice: str) -> bytes:
    check_type(data, bytes | bytearray | memoryview, what, advice)
    return bytes(data)


def check_limit(limit: int | None, what: str) -> int | None:
    if limit is not None and (type(limit) is not int or limit < 0):
        raise ConfigError(f"{what} must be a whole number of bytes or None, not {limit!r}.")
    return limit


def check_switch(value: bool, what: str) -> bool:
    if not isinstance(value, bool):
        raise WrongType(f"{what} must be True or False, not {value!r}.")
    return value


def check_patterns(exclude: str | Iterable[str] | None) -> list[str]:
    """Return the lines of gitignore patterns. Each item may be the text of a whole file."""
    items = () if exclude is None else [exclude] if isinstance(exclude, str) else exclude
    advice = "Pass gitignore patterns, such as ['*.pyc', '.git/']."
    check_type(items, Iterable, "exclude", advice)
    lines: list[str] = []
    for item in items:
        encoded(item, "A pattern in exclude")
        lines += filter(None, re.split(r"\r?\n|\r\Z", item.removeprefix("\ufeff")))
        if len(lines) > _MOST_PATTERNS:
            break
    if len(lines) > _MOST_PATTERNS or any(len(line) > _MAX_PATH_BYTES for line in lines):
        raise ConfigError(
            f"exclude takes up to {_MOST_PATTERNS:,} patterns of up to {_MAX_PATH_BYTES:,} "
            "characters each. Use fewer or shorter ones."
        )
    return lines


def check_port(port: int) -> int:
    if type(port) is not int or not 0 < port < 65536:
        raise ConfigError(f"port must be a whole number from 1 to 65535, not {port!r}.")
    return port


def check_terminal_size(rows: int, columns: int, largest: int = 65535) -> None:
    if not all(type(count) is int and 0 < count <= largest for count in (rows, columns)):
        raise ConfigError(
            f"rows and columns must be whole numbers from 1 to {largest}, "
            f"not {rows!r} and {columns!r}."
        )


def check_mode(mode: int | None) -> int | None:
    if mode is not None and (type(mode) is not int or not 0 <= mode <= 0o7777):
        raise ConfigError(f"mode must be permission bits such as 0o755, not {mode!r}.")
    return mode


def parse_duration(value: object, what: str) -> float | None:
    """Convert a number, a timedelta or text such as "1h30m" to seconds. None means no limit."""
    seconds = math.nan
    if value is None:
        return None
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    elif isinstance(value, str) and len(value) <= 100:
        text = value.strip().lower()
        terms = _TERM.findall(text)
        if text == "none":
            return None
        if re.fullmatch(_NUMBER, text):
            seconds = float(text)
        elif terms and not _TERM.sub("", text):
            seconds = sum(float(count) * _UNITS.get(unit, math.nan) for count, unit in terms)
    if not seconds >= 0:
        raise ConfigError(f'{what} must be seconds from 0 up, or text like "10m", not {value!r}.')
    return None if seconds > _LONGEST_DURATION else float(seconds)
