"""What users are told of a sandbox that is left running."""

from __future__ import annotations

import asyncio
import re
import shlex
from typing import TypeGuard

from .config import RuntimeConfig
from .errors import SandboxGone, printable
from .events import log

_INTERRUPTS = (asyncio.CancelledError, KeyboardInterrupt, SystemExit, GeneratorExit)
_PASSWORD = re.compile(r":[^/]*@")
_OF_ANY_BACKEND = RuntimeConfig._options_for("access")


def is_worth_debugging(error: object) -> TypeGuard[BaseException]:
    """Whether `keep_on_error` applies to a block that has ended with this."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_worth_debugging, error.exceptions))
    return isinstance(error, BaseException) and not isinstance(error, _INTERRUPTS)


def way_to(config: RuntimeConfig, billed: bool) -> list[str]:
    """Return the command line's options that lead to a sandbox of this config, with no secret."""
    fields, words = type(config).model_fields, []
    for name, value in sorted(config._given().items()):
        is_of_backend = name in config._options_for("access") and name not in _OF_ANY_BACKEND
        if is_of_backend and fields[name].repr and value != fields[name].default:
            words += ["--set", _PASSWORD.sub("@", f"{name}={value}")]
    return ["--on", config.type, *words] if billed or words else []


def tell_how_to_enter(name: str, way: list[str], seconds: float, error: BaseException) -> None:
    """Say it in the traceback too, as a program need not show our log."""
    where = printable(shlex.join([name, *way]), 1000)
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
