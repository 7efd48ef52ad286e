"""Parsing TOML at a bounded cost, into values that are safe to walk and to print."""

from __future__ import annotations

import re
import tomllib
from typing import Any

_MAX_DEPTH = 50
_TOO_DEEP = f"it is nested more than {_MAX_DEPTH} levels deep"
_TOO_LARGE = "it has a whole number that does not fit in 64 bits"

# Each alternative matches even if it is never closed, so no text is searched twice.
_STRINGS_AND_COMMENTS = re.compile(
    r'"""(?:[^"\\]++|\\.|"(?!""))*+"{0,5}'
    r"|'''(?:[^']++|'(?!''))*+'{0,5}"
    r'|"(?:[^"\\\n]++|\\.)*+"?'
    r"|'[^'\n]*+'?"
    r"|#[^\n]*+",
    re.DOTALL,
)
_LONG_KEY = re.compile(rf"(?:\.[^.,=\n]*+){{{_MAX_DEPTH}}}")


def parse_toml(text: str, max_values: int | None = None) -> dict[str, Any]:
    """Return the document's table, or raise a ValueError that says what is wrong with it."""
    # The parser needs memory by the square of a dotted key's length, so this check comes first.
    syntax = _STRINGS_AND_COMMENTS.sub("", text)
    if _LONG_KEY.search(syntax):
        raise ValueError(_TOO_DEEP)
    if max_values is not None and sum(map(syntax.count, ".,=[")) > max_values:
        raise ValueError(f"it has more than {max_values:,} keys and values")
    try:
        table = tomllib.loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except tomllib.TOMLDecodeError:
        raise
    except ValueError:  # Python converts only so many digits.
        raise ValueError(_TOO_LARGE) from None
    _check(table, 0)
    return table


def _check(value: object, depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    # TOML's own range is signed, but limits of the kernel are unsigned.
    if isinstance(value, int) and value.bit_length() > 64:
        raise ValueError(_TOO_LARGE)
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check(item, depth + 1)
