"""What `Runtime.on_event` passes to its callbacks."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from datetime import timedelta
from typing import Any

from .errors import CommandFailed, CommandTimeout
from .results import Result

_OF_RESULTS = (
    *("exit_code", "stdout", "stderr", "stdout_omitted", "stderr_omitted"),
    *("truncated", "out_of_memory", "duration"),
)


@dataclass(frozen=True, kw_only=True)
class Event:
    """What has happened to a sandbox. It may hold secrets, which its `repr` leaves out."""

    kind: str
    """What happened, such as "run", "write_bytes" or "start"."""
    sandbox: str
    """The sandbox's name."""
    sandbox_id: str
    backend: str
    labels: Mapping[str, str] = field(hash=False)
    """The config's labels, and those that a pool's `acquire` has added."""
    time: float
    """When it began, in seconds since the epoch."""
    duration: float
    """How many seconds it took."""
    arguments: Mapping[str, Any] = field(repr=False, hash=False)
    """What the caller passed, by name, with the `user` and the `cwd` of a view."""
    result: Any = field(default=None, repr=False, hash=False)
    """What the call returned."""
    error: BaseException | None = field(default=None, repr=False)
    """What the call raised, if anything."""

    def to_dict(self) -> dict[str, Any]:
        """Return it as values for `json.dumps`. Bytes become text, with bad ones replaced."""
        return {item.name: _plain(getattr(self, item.name)) for item in fields(self)}


@dataclass(frozen=True, kw_only=True)
class CommandEvent(Event):
    """A command has ended. Its `kind` is "run", "shell", "session", "job" or "spawn"."""

    result: Result | None = field(default=None, repr=False, hash=False)
    """It is there after a timeout and a failed `check` too. A spawned process's has no output."""


@dataclass(frozen=True, kw_only=True)
class FileEvent(Event):
    """A file call has ended. Its `kind` is the method's name."""


@dataclass(frozen=True, kw_only=True)
class LifecycleEvent(Event):
    """Its `kind` is "start", "set_network", "snapshot", "detach", "end" or "stop"."""


def result_in(error: BaseException | None) -> Result | None:
    return error.result if isinstance(error, CommandTimeout | CommandFailed) else None


def _plain(value: Any) -> Any:
    match value:
        case None | bool() | int() | str():
            return value
        case float():
            return value if math.isfinite(value) else str(value)
        case bytes() | bytearray() | memoryview():
            return str(value, errors="replace")
        case os.PathLike():
            return _plain(os.fspath(value))
        case timedelta():
            return value.total_seconds()
        case Result():
            return {name: getattr(value, name) for name in _OF_RESULTS}
        case BaseException():
            retryable = getattr(value, "retryable", False)
            return {"type": type(value).__name__, "message": str(value), "retryable": retryable}
        case Mapping():
            return {str(key): _plain(item) for key, item in value.items()}
        case list() | tuple() | set() | frozenset():
            return [*map(_plain, value)]
    if is_dataclass(value):
        return {item.name: _plain(getattr(value, item.name)) for item in fields(value)}
    return _plain(value.model_dump()) if hasattr(value, "model_dump") else str(value)
