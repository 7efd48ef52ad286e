"""Running a tool on the harness's machine, so that it never outlives its caller."""

from __future__ import annotations

import asyncio
import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from .errors import printable
from .tasks import uninterrupted

_POLL = 0.02
# The children of a program that has failed have this many seconds to pass its message on.
_LAST_WORDS = 0.5


class ProgramFailed(Exception):
    """The message is the end of its output. `exit_code` is None unless it ended by itself."""

    def __init__(self, message: str | None, exit_code: int | None = None) -> None:
        super().__init__(message)
        self.exit_code = exit_code


async def run_program(
    argv: Sequence[str | Path],
    env: Mapping[str, str],
    timeout: float | None = None,
    input: str = "",
    cwd: Path = Path("/"),
    max_memory: int | None = None,
    decode: Callable[[bytes], str] = lambda data: data.decode(errors="replace"),
) -> tuple[str, str]:
    """Run a program to its end, and return its stdout and stderr. Raises ProgramFailed.

    If the harness dies, the program dies at its next write. On Linux, it is also killed once it is
    seen to hold more than `max_memory` bytes. If it fails, its children are not waited for long.
    """
    pipe, parent = asyncio.subprocess.PIPE, os.getpid()
    try:
        process = await asyncio.create_subprocess_exec(
            *argv,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            env=dict(env),  # uvloop takes no other mapping.
            cwd=cwd,
            start_new_session=True,
        )
    except OSError as error:
        raise ProgramFailed(error.strerror) from None
    output = asyncio.ensure_future(process.communicate(input.encode()))
    try:
        async with asyncio.timeout(timeout):
            while not (output.done() or process.returncode):
                if max_memory and _resident_bytes(process.pid) > max_memory:
                    raise ProgramFailed(f"it took more than {max_memory // 2**20} MiB of memory")
                await asyncio.wait([output], timeout=_POLL)
            if not output.done():  # A child may hold the pipes for good, as that of unshare does.
                await asyncio.wait([output], timeout=_LAST_WORDS)
    except TimeoutError:
        if not (output.done() or process.returncode):
            raise ProgramFailed(f"it took more than {timeout:g} s") from None
    finally:
        if not output.done() and os.getpid() == parent:  # A fork leaves it to its parent.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            # A child that has left the group could keep the pipes open, and us waiting.
            process._transport.close()  # type: ignore[attr-defined]
            await uninterrupted(output)
    stdout, stderr = map(decode, output.result())
    if process.returncode:
        last_lines = "\n".join((stdout + stderr).strip().splitlines()[-20:])
        raise ProgramFailed(printable(last_lines, 4000).rstrip("."), process.returncode)
    return stdout, stderr


async def wait_for_exit(process: subprocess.Popen[bytes], timeout: float) -> int | None:
    """Return the exit code, or None if the process still runs after `timeout` seconds."""
    # It is polled, because asyncio's subprocesses cost a thread each on Python 3.11.
    delay = 0.0005
    while process.poll() is None and timeout > 0:
        await asyncio.sleep(delay)
        timeout -= delay
        delay = min(delay * 1.3, 0.05)
    return process.returncode


def _resident_bytes(pid: int) -> int:
    """An rlimit would count what a Go program only reserves, which grows with the host's cores."""
    try:
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return 0
