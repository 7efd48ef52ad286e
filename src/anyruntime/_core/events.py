"""The loggers, and a record for each lifecycle event and command.

Of a command only the program is named, and of an error only its type: the rest could hold secrets.
"""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Protocol, TypeVar

from .errors import printable
from .event_types import LifecycleEvent
from .listeners import Listeners, Source
from .results import Result
from .tasks import in_background

if TYPE_CHECKING:
    from .requests import CommandRequest

T = TypeVar("T", Result, int)

log = logging.getLogger("anyruntime")
progress = logging.getLogger("anyruntime.progress")
"""This logger tells of slow steps, such as a pull. The command line shows its latest record."""
_lifecycle = logging.getLogger("anyruntime.lifecycle")
_commands = logging.getLogger("anyruntime.commands")


class Named(Source, Protocol):
    """The part of a runtime that a log record shows, and who hears of its events."""

    _event_listeners: Listeners


def _emit(
    logger: logging.Logger, rt: Named, event: str, duration: float, fields: dict[str, object]
) -> None:
    fields = {"outcome": "ok", **fields}
    details = " ".join(f"{name}={value}" for name, value in fields.items())
    identity = {"sandbox_id": rt.id, "sandbox_name": rt.name, "backend": rt.config.type}
    extra = {"event": event, "duration": duration, **identity, **fields}
    level = logging.INFO if logger is _lifecycle else logging.DEBUG
    logger.log(level, "%s %s in %.4f s: %s", rt.id, event, duration, details, extra=extra)


@contextmanager
def _timed(
    logger: logging.Logger, rt: Named, event: str, fields: dict[str, object]
) -> Iterator[dict[str, object]]:
    began = time.monotonic()
    try:
        yield fields
    except BaseException as error:
        fields["outcome"] = type(error).__name__
        raise
    finally:
        _emit(logger, rt, event, time.monotonic() - began, fields)


@contextmanager
def lifecycle(rt: Named, event: str, **arguments: object) -> Iterator[dict[str, object]]:
    """Log when the block ends, with any field that it has added. That is the event's result."""
    began, failure = time.monotonic(), None
    try:
        with _timed(_lifecycle, rt, event, {}) as fields:
            yield fields
    except BaseException as error:
        failure = error
        raise
    finally:
        if rt._event_listeners:
            result = None if failure else next(iter(fields.values()), None)
            outcome = {"arguments": arguments, "result": result, "error": failure}
            rt._event_listeners.emit(LifecycleEvent, event, rt, time.monotonic() - began, **outcome)
        del failure  # Its traceback holds this frame.


def ended(rt: Named, reason: str, age: float) -> None:
    _emit(_lifecycle, rt, "end", age, {"reason": reason})
    if rt._event_listeners:
        rt._event_listeners.emit(LifecycleEvent, "end", rt, age, arguments={}, result=reason)


async def command(rt: Named, event: str, request: CommandRequest, work: Awaitable[T]) -> T:
    if not _commands.isEnabledFor(logging.DEBUG):
        return await work
    program = printable(re.split(r"[\s=]", request.argv[0], maxsplit=1)[0], 100)
    with _timed(_commands, rt, event, {"program": program, "exit_code": None}) as fields:
        outcome = await work
        fields["exit_code"] = outcome.exit_code if isinstance(outcome, Result) else outcome
        return outcome


def follow(
    rt: Named, event: str, request: CommandRequest, wait: Callable[[], Awaitable[T]]
) -> None:
    """Log a command that outlives its call, once it ends."""

    async def log_its_end() -> None:
        with suppress(Exception):  # Its owner hears of that.
            await command(rt, event, request, wait())

    if _commands.isEnabledFor(logging.DEBUG):
        in_background(log_its_end())
