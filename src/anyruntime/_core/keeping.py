"""What users are told of a sandbox that is left running."""

from __future__ import annotations

import asyncio
from typing import TypeGuard

from .errors import SandboxGone
from .events import log

_INTERRUPTS = (asyncio.CancelledError, KeyboardInterrupt, SystemExit, GeneratorExit)


def is_worth_debugging(error: object) -> TypeGuard[BaseException]:
    """Whether `keep_on_error` applies to a block that has ended with this."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_worth_debugging, error.exceptions))
    return isinstance(error, BaseException) and not isinstance(error, _INTERRUPTS)


def tell_how_to_enter(name: str, backend: str | None, seconds: float, error: BaseException) -> None:
    """Say it in the traceback too, as a program need not show our log."""
    where = f"{name} --on {backend}" if backend else name
    text = (
        f"Sandbox {name} is kept for up to {seconds:g} s (`keep_on_error`). "
        f"Enter it with `runtime attach {where}`, or remove it with `runtime rm {where}`."
    )
    log.warning("%s", text)
    error.add_note(text)


def detached(name: str) -> SandboxGone:
    return SandboxGone(
        f"This runtime has let go of sandbox {name}. Use connect() to go on in it.", "stopped"
    )
