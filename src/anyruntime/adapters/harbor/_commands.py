"""A command, with the result that Harbor's own Docker provider would give."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from harbor.environments.base import ExecResult

import anyruntime as ar

from ..._core.events import log
from ..._core.tasks import as_tasks, is_done_within

OutputCallback = Callable[[str, str], Awaitable[None]]

_MAX_OUTPUT = 100 * 1024**2


async def execute(
    view: ar.Runtime, shell: str, command: str, timeout: int | None, emit: OutputCallback | None
) -> ExecResult:
    """Return stdout and stderr as one text, since agents look for errors in stdout."""
    try:
        if emit:
            # A syntax error on the first line still goes to stderr.
            argv = [shell, "-c", f"exec 2>&1; {command}"]
            return await _stream_in_time(view, argv, timeout or None, emit)
        result = await view.shell(
            command, shell=shell, timeout=timeout or None, max_output=_MAX_OUTPUT, merge_stderr=True
        )
    except TimeoutError:
        # Harbor would take a TimeoutError for the deadline of the whole phase.
        raise RuntimeError(f"Command timed out after {timeout} seconds") from None
    if result.truncated:
        log.warning("A command in %s wrote over 100 MiB. The middle is left out.", view.name)
    return ExecResult(stdout=result.text(), return_code=result.exit_code)


async def _stream_in_time(
    view: ar.Runtime, argv: list[str], timeout: int | None, emit: OutputCallback
) -> ExecResult:
    async with as_tasks(_stream(view, argv, emit)) as (streaming,):
        if not await is_done_within(timeout, streaming):
            raise TimeoutError
    return streaming.result()


async def _stream(view: ar.Runtime, argv: list[str], emit: OutputCallback) -> ExecResult:
    """Harbor's callback gets all output however slow it is, and its error ends the command.

    `on_output` promises the opposite, so the process is read here.
    """
    kept, size = [], 0
    process = await view.spawn(argv)
    try:
        await process.close_stdin()
        for stream in (process.stdout_text(), process.stderr_text()):
            async for text in stream:
                if (size := size + len(text)) <= _MAX_OUTPUT:
                    kept.append(text)
                await emit(text, "stdout")
        code = await process.wait()
    except BaseException:
        # Leaving the block kills it. After a normal exit, what it left running must live on.
        async with process:
            raise
    if size > _MAX_OUTPUT:
        log.warning("A command in %s wrote over 100 MiB. The end is left out.", view.name)
    return ExecResult(stdout="".join(kept), return_code=code)
