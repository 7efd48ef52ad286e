"""An install's progress, and the deadline that covers all of it."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar

from .._core.arguments import Seconds, parse_duration
from .._core.errors import InstallFailed, printable
from .._core.events import progress

_step: ContextVar[str] = ContextVar("step")


def step(doing: str) -> None:
    _step.set(doing := printable(doing, 300))
    progress.info("Install: %s", doing)


@asynccontextmanager
async def installing(label: str, timeout: Seconds | None) -> AsyncIterator[None]:
    seconds = parse_duration(timeout, "timeout")
    token = _step.set("asking the sandbox, or waiting for another caller's build")
    try:
        async with asyncio.timeout(seconds) as deadline:
            yield
    except OSError as error:
        if deadline.expired():
            raise InstallFailed(
                f"Installing {label} took more than {seconds:g} s; its last step was "
                f"{_step.get()}. Try again, with a longer timeout if needed."
            ) from None
        raise InstallFailed(
            f"Installing {label} failed: {printable(str(error), 500)}. "
            "Check that path and the free space, on the harness and in the sandbox."
        ) from None
    finally:
        _step.reset(token)
