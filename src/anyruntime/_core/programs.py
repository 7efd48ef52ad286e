"""Running a tool on the harness's machine, so that it never outlives its caller."""

from __future__ import annotations

import asyncio
import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from .errors import printable
from .forks import keep_from_forks
from .tasks import uninterrupted

_POLL, _TIME_TO_DIE = 0.02, 60.0
_PIECE = 64 * 1024
# The children of a program that has failed have this many seconds to pass its message on.
_LAST_WORDS = 0.5


class ProgramFailed(Exception):
    """The message is the end of its output. `exit_code` is None unless it ended by itself."""

    def __init__(self, message: str | None, exit_code: int | None = None) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class _Pipes:
    """Feeds a process its input, and collects its stdout and stderr."""

    def __init__(self, process: subprocess.Popen[bytes], data: bytes) -> None:
        assert process.stdin and process.stdout and process.stderr
        self._loop, self._unsent = asyncio.get_running_loop(), memoryview(data)
        self._stdin, self._ended = process.stdin, self._loop.create_future()
        self.outputs = {process.stdout: bytearray(), process.stderr: bytearray()}
        # Each open pipe has the undo of its guard, as macOS may give a later pipe the same inode.
        self._open = {}
        for pipe in (self._stdin, *self.outputs):
            os.set_blocking(pipe.fileno(), False)
            self._open[pipe] = keep_from_forks(pipe.fileno())
        self._loop.add_writer(self._stdin.fileno(), self._write)
        for pipe in self.outputs:
            self._loop.add_reader(pipe.fileno(), self._read, pipe)

    @property
    def have_ended(self) -> bool:
        return self._ended.done()

    async def wait(self, timeout: float) -> None:
        if not self.have_ended:
            await asyncio.wait([self._ended], timeout=timeout)

    def _write(self) -> None:
        with suppress(BrokenPipeError):  # It need not read all.
            self._unsent = self._unsent[self._stdin.write(self._unsent) or 0 :]
            if self._unsent:
                return
        self._close(self._stdin)

    def _read(self, pipe: IO[bytes]) -> None:
        if data := pipe.read(_PIECE):
            self.outputs[pipe] += data
        elif data is not None:
            self._close(pipe)
            if all(output.closed for output in self.outputs):
                self._ended.set_result(None)

    def _close(self, pipe: IO[bytes]) -> None:
        unwatch = self._loop.remove_writer if pipe is self._stdin else self._loop.remove_reader
        unwatch(pipe.fileno())
        self._open.pop(pipe)()
        pipe.close()

    def close(self) -> None:
        for pipe in list(self._open):
            self._close(pipe)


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
    # Every program would seem to succeed. It is still run, as a removal is judged by its effect.
    is_code_lost = signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN
    # asyncio's own subprocesses hang for ever if their event loop ends just as they start.
    pipe, parent, data = subprocess.PIPE, os.getpid(), input.encode()
    try:
        process = subprocess.Popen(
            argv, 0, stdin=pipe, stdout=pipe, stderr=pipe, env=env, cwd=cwd, start_new_session=True
        )
    except OSError as error:
        raise ProgramFailed(error.strerror) from None
    pipes = _Pipes(process, data)
    try:
        async with asyncio.timeout(timeout):
            while (code := process.poll()) is None or not (
                code or is_code_lost or pipes.have_ended
            ):
                if max_memory and _resident_bytes(process.pid) > max_memory:
                    raise ProgramFailed(f"it took more than {max_memory // 2**20} MiB of memory")
                await (wait_for_exit(process, _POLL) if pipes.have_ended else pipes.wait(_POLL))
            await pipes.wait(_LAST_WORDS)  # A child may hold them for good, as unshare's does.
    except TimeoutError:
        if not process.returncode:
            raise ProgramFailed(f"it took more than {timeout:g} s") from None
    finally:
        is_over = pipes.have_ended and process.returncode is not None
        pipes.close()
        if not is_over and os.getpid() == parent:  # A fork leaves it to its parent.
            await _kill(process)
    if is_code_lost:
        raise ProgramFailed("this process ignores SIGCHLD, which hides exit codes")
    stdout, stderr = (decode(bytes(output)) for output in pipes.outputs.values())
    if process.returncode:
        last_lines = "\n".join((stdout + stderr).strip().splitlines()[-20:])
        raise ProgramFailed(printable(last_lines, 4000).rstrip("."), process.returncode)
    return stdout, stderr


async def _kill(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS says so of a zombie.
        os.killpg(process.pid, signal.SIGKILL)
    try:
        await uninterrupted(wait_for_exit(process, _TIME_TO_DIE))
    finally:
        with suppress(subprocess.TimeoutExpired):  # A loop that ends cancels even that wait.
            process.wait(_LAST_WORDS)


async def wait_for_exit(process: subprocess.Popen[bytes], timeout: float) -> int | None:
    """Return the exit code, or None if the process still runs after `timeout` seconds."""
    # It is polled, as only Linux can wait for an exit without a thread.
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
