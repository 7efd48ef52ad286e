"""The image's own program, beside the guest."""

from __future__ import annotations

import asyncio
import logging
from contextlib import suppress
from typing import TYPE_CHECKING

from ..._channel import commands
from ..._core.errors import SandboxError, StartFailed, printable
from ..._core.process import Job
from ..._core.requests import CommandRequest

if TYPE_CHECKING:
    from ._runtime import DockerRuntime

_log = logging.getLogger("anyruntime")

_CANNOT_RUN = (126, 127)


async def start_entrypoint(rt: DockerRuntime) -> asyncio.Task[None]:
    """Returns the task that drains it, which ends with the sandbox."""
    image, config = rt._image, rt.config
    arguments = config.command or image.config.get("Cmd") or ()
    argv = (*(image.config.get("Entrypoint") or ()), *arguments)
    if not argv:
        raise StartFailed(f"The image {image.name} has no ENTRYPOINT or CMD. Fill in `command`.")
    request = CommandRequest(
        argv=argv,
        cwd=image.workdir or "/",
        env={**await rt._networking.variables(rt._channel), **config.env},
        user=(image.user or "0") if config._can_switch_users() else None,
        max_output=0,
    )
    program = printable(argv[0], 100)
    try:
        process = await commands.spawn(rt._channel, request, True)
    except OSError as error:
        raise StartFailed(f"{program} could not be started: {error}. Mend the image.") from None
    job = Job(process, request)
    if process.returncode in _CANNOT_RUN:
        await job.wait()
        raise StartFailed(
            f"{program} cannot be found or run in {image.name}. Check `command` and the image."
        )

    async def report_failure() -> None:
        with suppress(SandboxError):
            if code := (await job.wait()).exit_code:
                _log.warning("The entrypoint of sandbox %s exited with code %d", rt.name, code)

    return asyncio.create_task(report_failure())
