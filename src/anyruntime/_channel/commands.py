"""Commands over the channel."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from .._core.errors import SandboxError
from .._core.process import Capture, Process
from .._core.requests import CommandRequest, InterruptRequest, ScriptRequest, ScriptVerdict
from .._core.results import Result
from .._core.session_script import Bash
from .._core.tasks import uninterrupted
from .._core.twins import HeldStream
from .._guest.framing import SCRIPT, SCRIPT_FD, STDERR, STDIN, STDOUT, ProtocolError
from .call import Call, Receiver, Refused
from .channel import Channel
from .failures import translate


def _open(
    channel: Channel,
    request: CommandRequest,
    receivers: Mapping[int, Receiver],
    inputs: list[int],
    announce: bool,
    is_service: bool = False,
) -> Call:
    message: dict[str, object] = {
        "op": "command",
        "argv": request.argv,
        "cwd": request.cwd,
        "env": request.env,
        "user": request.user,
        "timeout": request.timeout,
        "inputs": inputs,
        "announce": announce,
        "pty": request.pty,
    }
    if request._merges_stderr or request._grace:
        message |= {"merges": request._merges_stderr, "grace": request._grace}
    if announce:
        message |= {"is_service": is_service, "is_session": request.is_session}
        message |= {"size": request._terminal_size, "keeps_notes": request._keeps_notes}
    return channel.open(message, receivers, is_activity=not is_service)


def _exit_code(channel: Channel, answer: dict[str, Any]) -> int:
    code = answer.get("exit_code")
    if type(code) is not int or not 0 <= code <= 255:
        raise channel.reject(ProtocolError("an impossible exit code"))
    return code


def _out_of_memory(answer: dict[str, Any]) -> bool | None:
    return verdict if type(verdict := answer.get("out_of_memory")) is bool else None


def _translate(refused: Refused, channel: Channel, request: CommandRequest) -> Exception:
    return translate(refused, channel, path=request.cwd, user=request.user, command=request)


async def _abandon(channel: Channel, call: Call) -> None:
    """Kill the command of a cancelled caller. It may have exited and left children."""
    with suppress(SandboxError):
        signal = channel.open({"op": "signal", "command": call.stream, "force": True})
        channel.flush()
        await uninterrupted(asyncio.gather(signal.settle(), call.settle()))


async def run(channel: Channel, request: CommandRequest) -> Result:
    capture = Capture(request)
    receivers = {STDOUT: Receiver(capture.sink("stdout")), STDERR: Receiver(capture.sink("stderr"))}
    given = ((STDIN, request.input), (SCRIPT, request.script))
    inputs = {substream: data for substream, data in given if data}
    call = _open(channel, request, receivers, list(inputs), announce=False)
    overdue = None
    if request.timeout is not None:
        overdue = asyncio.create_task(
            _give_up_after(channel, request.timeout + (request._grace or 0))
        )
    try:
        if len(inputs) == 1:
            await call.send(*inputs.popitem(), end=True)
        elif inputs:
            await asyncio.gather(*(call.send(*item, end=True) for item in inputs.items()))
        answer = await call.result()
    except Refused as refused:
        raise _translate(refused, channel, request) from None
    except asyncio.CancelledError:
        await _abandon(channel, call)
        raise
    finally:
        if overdue:
            overdue.cancel()
    exit_code, capture.out_of_memory = _exit_code(channel, answer), _out_of_memory(answer)
    if answer.get("timed_out") and request.timeout is not None:
        raise capture.timed_out(exit_code)
    result, seconds = capture.result(exit_code), answer.get("seconds")
    is_plausible = type(seconds) is float and 0 <= seconds < result.duration
    return replace(result, duration=answer["seconds"]) if is_plausible else result


async def _give_up_after(channel: Channel, timeout: float) -> None:
    """The guest keeps the deadline. This is for one that answers pings but never the call."""
    await asyncio.sleep(timeout)
    channel.ping()
    await channel.wait_out_response_timeout()  # Counted afresh, in case our loop stalled.
    channel.give_up("it did not end a command that was to be killed")


async def spawn(channel: Channel, request: CommandRequest, is_service: bool = False) -> Process:
    """A service does not keep the sandbox from idling out."""
    receivers = {STDOUT: Receiver(), STDERR: Receiver()}
    if request._keeps_notes:
        receivers[SCRIPT] = Receiver()
    call = _open(channel, request, receivers, [STDIN], announce=True, is_service=is_service)
    try:
        await call.wait_until_started()
    except Refused as refused:
        raise _translate(refused, channel, request) from None
    except asyncio.CancelledError:
        await _abandon(channel, call)
        raise
    return _ChannelProcess(channel, call, request)


class _Output(AsyncIterator[bytes]):
    def __init__(self, process: _ChannelProcess, substream: int) -> None:
        self._process, self._substream = process, substream

    async def __anext__(self) -> bytes:
        with suppress(Refused):  # wait() translates it.
            if data := await self._process._call.read(self._substream):
                return data
        await self._process.wait()
        raise StopAsyncIteration


class _ChannelProcess(Process):
    """The user gets its twin, which lives for as long as one of its streams is held."""

    _allows_job_control = True
    _notes_fd = SCRIPT_FD
    if not TYPE_CHECKING:
        stdout, stderr = HeldStream(), HeldStream()

    def __init__(self, channel: Channel, call: Call, request: CommandRequest) -> None:
        self._channel, self._call, self._request = channel, call, request
        self._writing = asyncio.Lock()
        self._stdin_open = True
        self.stdout, self.stderr = _Output(self, STDOUT), _Output(self, STDERR)

    @property
    def returncode(self) -> int | None:
        answer = self._call.answer
        return None if answer is None else _exit_code(self._channel, answer)

    async def _write(self, data: bytes) -> None:
        async with self._writing:
            if self._stdin_open and await self._call.send(STDIN, data):
                return
        if self._call.done:
            await self.wait()  # A dead sandbox is not a closed pipe.
        raise BrokenPipeError("The stdin of the process is closed, so it takes no more input.")

    async def close_stdin(self) -> None:
        async with self._writing:
            if self._stdin_open:
                self._stdin_open = False
                await self._call.send(STDIN, b"", end=True)

    async def wait(self) -> int:
        answer = await self._result_of(self._call)
        self._out_of_memory = _out_of_memory(answer)
        return _exit_code(self._channel, answer)

    async def _result_of(self, call: Call) -> dict[str, Any]:
        try:
            return await call.result()
        except Refused as refused:
            raise _translate(refused, self._channel, self._request) from None

    async def terminate(self) -> None:
        await self._control("signal", force=False)

    async def kill(self) -> None:
        await self._control("signal", force=True)
        overdue = asyncio.create_task(_give_up_after(self._channel, 0))
        try:
            await self.wait()
        finally:
            overdue.cancel()

    async def _resize(self, rows: int, columns: int) -> None:
        if not self._request.pty:
            await super()._resize(rows, columns)
        await self._control("resize", rows=rows, columns=columns)

    def _watch_script(self, request: ScriptRequest) -> asyncio.Future[ScriptVerdict] | None:
        message = {
            "op": "script",
            "command": self._call.stream,
            "is_noted": request.is_noted,
            "timeout": request.timeout,
            "grace": request.grace,
            "begun": request.begun,
            "ended": request.ended,
            "signal": request.interrupt.signal,
            "earlier_limits": [request.interrupt.spared_from, request.interrupt.spared_below],
            # Any other sh takes its signal only once the pipe that it reads has ended.
            "hold_pipes": request.interrupt.signal == Bash.interrupt,
        }
        call = self._channel.open(message)  # It leaves together with the script.

        async def verdict() -> ScriptVerdict:
            answer = await self._result_of(call)
            return ScriptVerdict(answer.get("timed_out") is True, _out_of_memory(answer))

        return asyncio.create_task(verdict()) if request.is_noted else None

    async def _begin_grace(self) -> None:
        await self._control("begin_grace")

    async def _last_notes(self) -> bytes:
        return await self._call.read(SCRIPT)

    async def _interrupt(self, request: InterruptRequest) -> None:
        await self._control("interrupt")

    async def _end_interrupt(self) -> bool:
        return (await self._control("end_interrupt")).get("has_killed") is True

    async def _control(self, operation: str, **arguments: object) -> dict[str, Any]:
        message = {"op": operation, "command": self._call.stream, **arguments}
        try:
            return await self._result_of(self._channel.open(message))
        except SandboxError:
            if self._call.answer is None:  # Otherwise it had exited, and nothing is left.
                raise
            return {}
