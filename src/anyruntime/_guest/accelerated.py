"""The C halves of `json` and `signal`.

The Python halves import `re` and `enum`, which would double the time that the guest takes to start.
"""

from __future__ import annotations

import _json

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal as signal
    from typing import Any
else:
    import _signal as signal  # noqa: F401


class _Defaults:
    strict = True
    object_hook = object_pairs_hook = None
    parse_float = parse_constant = float
    parse_int = int


_scan = _json.make_scanner(_Defaults)  # type: ignore[arg-type]
_encode = _json.make_encoder(
    None, repr, _json.encode_basestring_ascii, None, ":", ",", False, False, True
)


def loads(text: str) -> Any:
    return _scan(text, 0)[0]


def dumps(value: object) -> str:
    return "".join(_encode(value, 0))
