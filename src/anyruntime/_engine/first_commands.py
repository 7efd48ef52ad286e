"""The commands that finish a container's start: two checks, and the image's own program."""

from __future__ import annotations

import asyncio
import errno
import logging
import os
import re
from collections.abc import Sequence
from contextlib import suppress

from .._channel import commands
from .._core.errors import MachineLacks, SandboxError, StartFailed, printable
from .._core.process import Job
from .._core.requests import CommandRequest
from .._core.results import Result
from .sandbox import ContainerSandbox

_log = logging.getLogger("anyruntime")

_CANNOT_EXECUTE, _NOT_FOUND = 126, 127


async def _run(rt: ContainerSandbox, *argv: str) -> Result:
    """The runtime's own methods would wait for the start to end."""
    request = CommandRequest(argv=argv, cwd="/", env={}, user=None, timeout=60, max_output=4096)
    return await commands.run(rt._channel, request)


async def check_programs_run(rt: ContainerSandbox) -> None:
    """A copy of Python starts in an image of any platform. Every command might then fail."""
    image, result = rt._image, await _run(rt, "/bin/sh", "-c", ":")
    if result.exit_code == _CANNOT_EXECUTE and os.strerror(errno.ENOEXEC) in result.stderr:
        raise MachineLacks(
            f"This engine cannot run the programs of {image.name}, which is for {image.platform}. "
            "Install QEMU's binfmt handlers on its machine, or set `platform` to the engine's own.",
            "platform",
        )


async def check_gpus(rt: ContainerSandbox, model: str) -> None:
    """The engine hands out GPUs by count, so their model can only be checked afterwards."""
    result = await _run(rt, "nvidia-smi", "--query-gpu=name", "--format=csv,noheader")
    names = result.stdout.splitlines() if result.ok else []
    if not gpus_match(model, names):
        found = printable(", ".join(names)) or "GPUs that nvidia-smi does not name"
        raise StartFailed(
            f"The engine gave sandbox {rt.name} {found}, not {model}. "
            "Use an engine that has them, or set `gpu` to a plain count."
        )


def gpus_match(model: str, names: Sequence[str]) -> bool:
    """Whether every GPU that nvidia-smi names is of the model, so that "A10" is not an A100."""

    def words(text: str) -> set[str]:
        return set(re.findall(r"[a-z0-9]+", text.lower()))

    return bool(names) and all(words(model) <= words(name) for name in names)


async def start_entrypoint(rt: ContainerSandbox) -> asyncio.Task[None]:
    """Start the image's program, and return the task that drains it until the sandbox ends."""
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
    if process.returncode in (_CANNOT_EXECUTE, _NOT_FOUND):
        await job.wait()
        raise StartFailed(
            f"{program} cannot be found or run in {image.name}. Check `command` and the image."
        )

    async def report_failure() -> None:
        with suppress(SandboxError):
            if code := (await job.wait()).exit_code:
                _log.warning("The entrypoint of sandbox %s exited with code %d", rt.name, code)

    return asyncio.create_task(report_failure())
