"""Handles on commands that outlive the call that started them."""

from __future__ import annotations

import asyncio
import codecs
import math
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Self

from .arguments import (
    Data,
    Seconds,
    check_bytes,
    check_switch,
    check_terminal_size,
    parse_duration,
    text_as_bytes,
)
from .errors import (
    CommandFailed,
    CommandTimeout,
    ConfigError,
    SandboxGone,
    SandboxUnreachable,
    Unsupported,
    printable,
)
from .excerpts import last_lines
from .requests import CommandRequest, InterruptRequest, ScriptRequest, ScriptVerdict, Stream
from .results import OutputBuffer, Result
from .tasks import gather_all, is_done_within, start_task, uninterrupted
from .twins import is_inherited


class Process(ABC):
    """A live command. Its output ends when it exits, and it waits while output goes unread."""

    stdout: AsyncIterator[bytes]
    stderr: AsyncIterator[bytes]

    _allows_job_control = False
    """Whether `kill` and `_interrupt` reach other process groups, as a session's jobs then are."""
    _notes_fd: int | None = None
    """The descriptor on which a session's shell can write to a guest, for `_watch_script`."""
    _out_of_memory: bool | None = None
    """It is set by `wait`."""

    @property
    @abstractmethod
    def returncode(self) -> int | None:
        """The exit code, or None while the command runs."""

    @abstractmethod
    async def _write(self, data: bytes) -> None: ...

    @abstractmethod
    async def close_stdin(self) -> None: ...

    @abstractmethod
    async def wait(self) -> int:
        """Return the exit code."""

    @abstractmethod
    async def terminate(self) -> None:
        """Send SIGTERM to all that the command started."""

    @abstractmethod
    async def kill(self) -> None:
        """Kill all that the command started, and wait for it to exit."""

    async def write(self, data: Data | str) -> None:
        """Send to stdin, waiting while it is full. Raises BrokenPipeError once it is closed."""
        await self._write(input_bytes(data))

    async def resize(self, rows: int, columns: int) -> None:
        """Change the size of its terminal, which starts at 24 rows and 80 columns."""
        check_terminal_size(rows, columns)
        await self._resize(rows, columns)

    async def _resize(self, rows: int, columns: int) -> None:
        raise Unsupported("Only a process spawned with pty=True has a size to change.")

    def _watch_script(self, request: ScriptRequest) -> asyncio.Future[ScriptVerdict] | None:
        """A session's script follows. A guest notes which processes are there already, and keeps
        the deadline. There is a future if the shell tells the guest how far the script has got.
        """
        return None

    async def _begin_grace(self) -> None:
        """Have a guest act as at the deadline of a command that has `timeout_grace`."""
        raise Unsupported("timeout_grace cannot be used, as this backend cannot send SIGINT.")

    async def _last_notes(self) -> bytes:
        """For a session's shell that has exited: the end of what it wrote to the guest."""
        return b""

    async def _interrupt(self, request: InterruptRequest) -> None:
        """For a session: signal its shell, and kill the rest but for those spared and their
        descendants, as one step. Without this hook, a timeout ends the session.
        """
        raise Unsupported("This backend cannot interrupt a script.")

    async def _end_interrupt(self) -> bool:
        """The shell is back at its prompt, so let go of anything that `_interrupt` holds.

        Returns whether more of the script's processes had to be killed.
        """
        return False

    def stdout_text(self) -> AsyncIterator[str]:
        """`stdout` as UTF-8, with no character split between two chunks."""
        return _decoded(self.stdout)

    def stderr_text(self) -> AsyncIterator[str]:
        return _decoded(self.stderr)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if is_inherited(self):
            return
        with suppress(SandboxGone, SandboxUnreachable):  # The process went with its sandbox.
            await uninterrupted(self.kill())


def input_bytes(data: Data | str) -> bytes:
    if isinstance(data, str):
        return text_as_bytes(data, "input")
    return check_bytes(data, "input", "Pass bytes or text.")


async def _decoded(chunks: AsyncIterator[bytes]) -> AsyncIterator[str]:
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    async for chunk in chunks:
        if text := decoder.decode(chunk):
            yield text
    if text := decoder.decode(b"", final=True):
        yield text


async def split_lines(
    chunks: AsyncIterator[bytes], longest: float = math.inf
) -> AsyncIterator[bytes]:
    """Split a stream into lines. Raises OverflowError if one grows beyond `longest`."""
    pending = bytearray()
    async for chunk in chunks:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            yield bytes(pending + end)
            pending.clear()
        pending += rest
        if len(pending) > longest:
            raise OverflowError
    if pending:
        yield bytes(pending)


class Capture:
    """Builds a command's Result as its output arrives."""

    def __init__(self, request: CommandRequest) -> None:
        self._request = request
        self._began = time.monotonic()
        self.stdout = OutputBuffer(request.max_output)
        self.stderr = OutputBuffer(request.max_output)
        self.out_of_memory: bool | None = None

    def sink(self, stream: Stream) -> Callable[[bytes | memoryview], None]:
        """Return the function that takes the command's output on this stream."""
        stream = "stdout" if self._request._merges_stderr else stream
        buffer = self.stdout if stream == "stdout" else self.stderr
        if (on_output := self._request._on_output) is None:
            return buffer.append

        def keep_and_pass_on(data: bytes | memoryview) -> None:
            buffer.append(data)
            on_output(stream, data)

        return keep_and_pass_on

    def result(self, exit_code: int) -> Result:
        stdout, stderr = self.stdout.value(), self.stderr.value()
        return Result(
            exit_code,
            stdout,
            stderr,
            self.stdout.truncated or self.stderr.truncated,
            time.monotonic() - self._began,
            stdout_omitted=self.stdout.total - len(stdout),
            stderr_omitted=self.stderr.total - len(stderr),
            out_of_memory=self.out_of_memory,
            _cuts=(self.stdout.cut, self.stderr.cut),
        )

    def timed_out(self, exit_code: int, what: str = "", outcome: str = "") -> CommandTimeout:
        """`what` was killed, by default the program. `outcome` is a sentence on what is left."""
        how = "interrupted" if self._request._grace else "killed"
        return CommandTimeout(
            f"{what or printable(self._request.argv[0], 100)} was {how} at its timeout of "
            f"{self._request.timeout:g} s. {outcome and outcome + ' '}Its output so far is in "
            ".result; raise `timeout` if it needs longer.",
            self.result(exit_code),
        )


def with_options(
    request: CommandRequest, merge_stderr: bool, timeout_grace: Seconds | None
) -> CommandRequest:
    """A grace means nothing without a timeout, so a harness may always pass one."""
    if merge_stderr is False and timeout_grace is None:
        return request
    grace = parse_duration(timeout_grace, "timeout_grace")
    if grace is None and timeout_grace is not None:
        raise ConfigError("timeout_grace must have an end. Pass seconds, or leave it out.")
    return replace(
        request,
        _merges_stderr=check_switch(merge_stderr, "merge_stderr"),
        _grace=None if request.timeout is None else grace,
    )


def checked(result: Result, request: CommandRequest, check: bool) -> Result:
    if check and not result.ok:
        ending = last_lines(result, request)
        raise CommandFailed(
            f"{printable(request.argv[0], 100)} exited with code {result.exit_code}"
            f"{' after a kill for lack of memory' if result.out_of_memory else ''}. "
            "Its output is in .result.stdout and .result.stderr."
            + (
                ending
                and f" Its {'output' if request._merges_stderr else 'stderr'} ends:\n{ending}"
            ),
            result,
        )
    return result


class Job:
    """A command in the background, whose output is collected for later."""

    def __init__(self, process: Process, request: CommandRequest) -> None:
        self._process = process
        self._capture = Capture(request)
        self._task = start_task(self._collect(request.input))

    async def poll(self) -> Result | None:
        """The result, or None while the job runs."""
        await asyncio.sleep(0)  # A loop of polls must let the job advance.
        return self._task.result() if self._task.done() else None

    async def wait(self, timeout: Seconds | None = None) -> Result:
        """Return the result. On a timeout, raises CommandTimeout and leaves the job running."""
        seconds = parse_duration(timeout, "timeout")
        if not await is_done_within(seconds, self._task):
            raise CommandTimeout(
                f"The job is still running after {seconds:g} s. Wait again, or kill() it.",
                self._capture.result(-1),
            )
        return self._task.result()

    async def kill(self) -> None:
        """Kill all that the job started. Its result is then ready."""
        await self._process.kill()
        await asyncio.wait([self._task])

    async def _collect(self, data: bytes | None) -> Result:
        async def feed() -> None:
            with suppress(BrokenPipeError):
                if data:
                    await self._process.write(data)
                await self._process.close_stdin()

        async def drain(chunks: AsyncIterator[bytes], sink: Callable[[bytes], None]) -> None:
            async for chunk in chunks:
                sink(chunk)

        stdout = drain(self._process.stdout, self._capture.sink("stdout"))
        stderr = drain(self._process.stderr, self._capture.sink("stderr"))
        await gather_all([feed(), stdout, stderr])
        exit_code = await self._process.wait()
        self._capture.out_of_memory = self._process._out_of_memory
        return self._capture.result(exit_code)


async def run_to_completion(process: Process, request: CommandRequest) -> Result:
    """`run`, for a backend that only knows how to spawn."""
    job = Job(process, request)
    try:
        with suppress(CommandTimeout):
            return await job.wait(request.timeout)
        if request._grace:
            await process._begin_grace()
            await is_done_within(request._grace, job._task)
    except (asyncio.CancelledError, Unsupported):
        with suppress(SandboxGone, SandboxUnreachable):
            await uninterrupted(job.kill())
        raise
    await uninterrupted(job.kill())
    raise job._capture.timed_out((await job.wait()).exit_code)
