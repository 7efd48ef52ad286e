"""One shell of a session: feeding it scripts, and bringing it back from those that are late."""

from __future__ import annotations

import asyncio
import copy
import os
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

from . import session_script
from .errors import SandboxFull, SessionEnded, Unsupported, needs_guest, printable
from .lifecycle import Managed
from .process import Capture, Process
from .requests import CommandRequest, InterruptRequest, ScriptRequest, ScriptVerdict, Stream
from .results import Result
from .session_script import BEGUN, ENDED, KILLED, MarkScanner
from .session_state import State, last_state
from .tasks import (
    cancel_all,
    gather_or_cancel,
    is_done_within,
    mark_retrieved,
    on_failure,
    uninterrupted,
    within,
)

_INTERRUPTS, _WAIT_AFTER_INTERRUPT = 7, 0.25
_WAIT_FOR_VERDICT = 1.0
_STREAMS: tuple[Stream, ...] = ("stdout", "stderr")
_KEPT = "So was all that it had started. The session keeps its state and its earlier jobs."
_LOST = "Its shell could not be interrupted, so the session was closed, with all of its jobs."
_REPLACED = "Its shell could not be interrupted, so it was killed, with all of its jobs."


class SessionShell:
    """It runs one script at a time."""

    def __init__(self, runtime: Managed, process: Process, request: CommandRequest) -> None:
        self._runtime, self._process, self._request = runtime, process, request
        self._token = os.urandom(12).hex()
        self._dialect = session_script.dialect(self._token, "")
        self._changed = asyncio.Event()
        self._is_closed = False
        self._turn = self._last_code = 0
        self._sending: asyncio.Task[None] | None = None
        # The words of this turn's marks: the one at its beginning, and each stream's at its end.
        self._begun: str | None = None
        self._endings: dict[str, str] = {}
        self._capture: Capture | None = Capture(replace(request, max_output=2000))
        self._reading = asyncio.create_task(self._read())
        self._follow(self._reading)

    @property
    def name(self) -> str:
        return self._dialect.name

    @property
    def has_gone(self) -> bool:
        return self._is_closed or self._reading.done()

    async def close(self) -> None:
        """Kill the shell and all that it started. Safe to repeat."""
        self._is_closed = True
        try:
            await self._process.__aexit__()
        finally:
            await cancel_all([task for task in (self._reading, self._sending) if task])

    async def open(self) -> Self:
        capture, seconds = self._capture, self._runtime.config.start_timeout
        assert capture
        async with on_failure(self.close):
            greeting = session_script.greeting(
                self._token,
                job_control=self._process._allows_job_control,
                notes_fd=self._process._notes_fd,
                saves_state=self._request._keeps_notes,
            )
            self._send(greeting)
            await self._within(seconds, self._has_ended)
            if not self._has_ended():
                cause = f"exit code {self._exit_code()}" if self._reading.done() else "no answer"
                raise Unsupported(
                    f"A session takes a working sh, and sandbox {self._runtime.name} has none "
                    f"({cause}: {printable(capture.result(0).stderr, 300)}). "
                    "Check PATH and `ulimits`, or use run()."
                )
        self._dialect = session_script.dialect(
            self._token, self._endings["stdout"], self._request._keeps_notes
        )
        self._capture = None
        return self

    async def last_state(self, earlier: State) -> State:
        """Return what a shell that has gone saved last. Its jobs run on."""
        await self._process.wait()
        return last_state(self._token, await self._process._last_notes(), earlier)

    def check_open(self) -> None:
        self._runtime._lifecycle.check_running()
        if self.has_gone:
            how = "was closed" if self._is_closed else f"exited with code {self._exit_code()}"
            raise SessionEnded(
                f"The session's shell {how}, and its state is gone. "
                "The sandbox still runs: open another session."
            )

    def _exit_code(self) -> int:
        if self._reading.cancelled():
            return KILLED
        if error := self._reading.exception():
            raise copy.copy(error)
        return self._reading.result()

    async def run(self, script: bytes, request: CommandRequest) -> Result:
        if request._grace and not self._dialect.sends_notes:
            raise needs_guest(self._runtime.config.type, "timeout_grace", "Leave it out")
        self._capture = capture = Capture(request)
        self._begun = None
        turn, timeout = self._next_turn(), request.timeout
        verdict = self._announce(turn, request)
        self._send(
            self._dialect.turn(
                turn, script, self._last_code, timeout is not None, request._merges_stderr
            )
        )
        try:
            try:
                is_late = await self._is_late(request, verdict)
            except asyncio.CancelledError:
                with suppress(Exception):
                    await uninterrupted(self._interrupt(turn))
                raise
            except Exception:  # How much of the script arrived is unknown.
                await self.close()
                raise
            if verdict and verdict.done() and not verdict.exception():
                capture.out_of_memory = verdict.result().out_of_memory
            if is_late:
                await uninterrupted(self._interrupt(turn))
                lost = _REPLACED if self._request._keeps_notes else _LOST
                raise capture.timed_out(KILLED, "The script", lost if self._is_closed else _KEPT)
        finally:
            self._capture = None
        return capture.result(await self._code_of_script())

    def _announce(self, turn: int, command: CommandRequest) -> asyncio.Future[ScriptVerdict] | None:
        """Tell a guest of the script. If it keeps the deadline, return its verdict."""
        request = ScriptRequest(
            is_noted=self._dialect.sends_notes,
            timeout=command.timeout,
            grace=command._grace,
            begun=self._dialect.note(turn, f"{BEGUN}\n"),
            ended=self._dialect.note(turn, f"{ENDED} "),
            interrupt=self._interrupt_request(turn),
        )
        if verdict := self._process._watch_script(request):
            self._follow(verdict)
        return verdict

    async def _is_late(
        self, request: CommandRequest, verdict: asyncio.Future[ScriptVerdict] | None
    ) -> bool:
        """Wait for the end of the script or for its deadline, and say which came first."""
        if (timeout := request.timeout) is None:
            await self._until(self._has_ended)
            if verdict and not verdict.done():  # The guest has sent it ahead of the marks.
                await is_done_within(_WAIT_FOR_VERDICT, verdict)
            return False
        patience = self._runtime.config.response_timeout
        if not await self._within(timeout + patience, self._has_begun):
            return True
        if verdict is None:
            return not await self._within(timeout, self._has_ended)
        if not await self._within(timeout + (request._grace or 0) + patience, verdict.done):
            return True
        if verdict.done() and verdict.result().timed_out:
            return True
        return not await self._within(patience, self._has_ended)

    async def _code_of_script(self) -> int:
        code = self._endings.get("stdout", "")
        if self._has_ended() and self._begun is None:
            raise SandboxFull(
                f"The session's shell in sandbox {self._runtime.name} could not start the script, "
                "which did not run. It may be out of file descriptors or disk space: free some "
                "with run(), or open another session."
            )
        if self._has_ended() and code.isdecimal() and code.isascii() and int(code) <= 255:
            self._last_code = int(code)
            return self._last_code
        if self._is_closed or self._has_ended():
            await self.close()
            self.check_open()
        return self._exit_code()

    def _interrupt_request(self, turn: int) -> InterruptRequest:
        last_pid = (self._begun or "").rpartition(" ")[2]
        return InterruptRequest(
            signal=self._dialect.interrupt,
            spared_below=session_script.turn_limit(turn),
            spared_from=session_script.turn_limit(0),
            last_pid=int(last_pid[:9]) if last_pid.isdecimal() else 0,
        )

    async def _interrupt(self, turn: int) -> None:
        """Bring the shell back to its prompt. One that will not come is closed."""
        self._last_code, patience = KILLED, self._runtime.config.response_timeout
        try:
            if await self._within(patience, self._has_begun):
                request = self._interrupt_request(turn)
                # A shell can miss a signal. But another one makes sh forget the lines that it
                # was about to run, so each try gets longer than the one before.
                for tries in range(_INTERRUPTS):
                    await self._process._interrupt(request)
                    if await self._recover(_WAIT_AFTER_INTERRUPT * 2**tries):
                        # The shell must hear of any later kill too, or it tells the next script.
                        if await self._process._end_interrupt() and not await self._recover(
                            patience
                        ):
                            break
                        return
                    if self._reading.done():
                        break
        except Unsupported:
            pass
        except Exception:
            await self.close()
            raise
        if self._reading.done():
            self._exit_code()  # A dead sandbox is no timeout.
        await self.close()

    async def _recover(self, seconds: float) -> bool:
        """Have the shell tidy up after an interrupt, and say whether it did so in time."""
        self._send(self._dialect.recovery(self._next_turn()))
        return await self._within(seconds, self._has_ended) and self._has_ended()

    def _next_turn(self) -> int:
        self._turn += 1
        self._endings = {}
        return self._turn

    def _has_begun(self) -> bool:
        return self._begun is not None or self._has_ended()

    def _has_ended(self) -> bool:
        return len(self._endings) == len(_STREAMS)

    def _send(self, lines: bytes) -> None:
        """This is never called back, as half a script would leave the shell inside a quote."""

        async def write(after: asyncio.Task[None] | None) -> None:
            if after:
                await after
            with suppress(BrokenPipeError):  # The end of its output reports that.
                await self._process.write(lines)

        self._sending = asyncio.create_task(write(self._sending))
        self._follow(self._sending)

    def _follow(self, future: asyncio.Future[Any]) -> None:
        future.add_done_callback(mark_retrieved)
        future.add_done_callback(lambda _: self._changed.set())

    async def _until(self, condition: Callable[[], bool]) -> None:
        """Wait until the condition holds or the shell has gone. Raises if a write has failed."""
        while not condition() and not self._reading.done():
            if self._sending and self._sending.done() and not self._sending.cancelled():
                self._sending.result()
            self._changed.clear()
            await self._changed.wait()

    async def _within(self, seconds: float, condition: Callable[[], bool]) -> bool:
        """Like `_until`, but return False once the time is up."""
        return await within(seconds, lambda: self._until(condition)) or condition()

    async def _read(self) -> int:
        """Also between turns, so that no job in the background waits on a full pipe."""
        await gather_or_cancel(self._scan(name, getattr(self._process, name)) for name in _STREAMS)
        return await self._process.wait()

    async def _scan(self, stream: Stream, chunks: AsyncIterator[bytes]) -> None:
        scanner = MarkScanner(self._token)
        async for chunk in chunks:
            for piece in scanner.feed(chunk):
                if isinstance(piece, bytes):
                    self._keep(stream, piece)
                elif piece[1].startswith(BEGUN):
                    self._begun = piece[1]
                    self._changed.set()
                elif piece[0] == str(self._turn):
                    self._endings[stream] = piece[1]
                    self._changed.set()
        self._keep(stream, scanner.release())

    def _keep(self, stream: Stream, output: bytes) -> None:
        if output and self._capture and stream not in self._endings:
            self._capture.sink(stream)(output)
