"""What users are told of a sandbox that is left running."""

from __future__ import annotations

import asyncio
import json
import re
import shlex
from typing import TYPE_CHECKING, TypeGuard

from .errors import SandboxGone, printable
from .events import log

if TYPE_CHECKING:
    from .config import RuntimeConfig

_INTERRUPTS = (asyncio.CancelledError, KeyboardInterrupt, SystemExit, GeneratorExit)


def is_worth_debugging(error: object) -> TypeGuard[BaseException]:
    """Whether `keep_on_error` applies to a block that has ended with this."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_worth_debugging, error.exceptions))
    return isinstance(error, BaseException) and not isinstance(error, _INTERRUPTS)


def way_to(config: RuntimeConfig, billed: bool) -> list[str]:
    """Return the command line's options that lead to a sandbox of this config, with no secret."""
    from .config import RuntimeConfig  # `import anyruntime` must not load pydantic.

    of_backend = {*config._options_for("access")} - {*RuntimeConfig._options_for("access")}
    fields, words = type(config).model_fields, []
    for name, value in sorted(config._given().items()):
        if name in of_backend and fields[name].repr and value != fields[name].default:
            words += ["--set", _setting(name, str(value))]
    return ["--on", config.type, *words] if billed or words else []


def _setting(name: str, text: str) -> str:
    """Leave out a URL's password. An engine's address is a URL that may lack its scheme."""
    scheme = r"(?:[\w+]+://)" + ("?" if name.endswith("_host") else "")
    text = re.sub(rf"^(\s*{scheme}[^/:]*):[^/]*@", r"\1@", text)
    is_read_as_toml = text.lstrip().startswith(("[", "{", '"'))
    return f"{name}={json.dumps(text, ensure_ascii=False) if is_read_as_toml else text}"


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
