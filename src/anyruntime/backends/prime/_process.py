"""`spawn`: a live process of the SDK's, in which the helper runs the command."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import asdict

from prime_sandboxes import AsyncSandboxProcess

from ..._core.process import BuiltInProcess
from .. import InterruptRequest
from ..errors import SandboxError, SandboxUnreachable
from ..utils import as_tasks, cancel_all, gather_or_cancel, start_task
from ._command import Command
from ._helper import STDIN_PIECE, os_error
from ._lanes import Lane, Value

# The SDK takes all output as it comes. So with this much unread, its copier is paused.
_PAUSE_AT = 4 * 1024 * 1024
# More than a round trip's worth: the sandbox is not pausing.
_GIVE_UP_AT = 256 * 1024 * 1024
_LONGEST_HOLD = 0.5
_WAIT_FOR_HELPER = 0.25


class _Output(AsyncIterator[bytes]):
    def __init__(self, process: PrimeProcess, token: str) -> None:
        self._process, self.lane = process, Lane(token)
        self.unread = bytearray()
        self.is_paused = False
        self._hold: asyncio.TimerHandle | None = None

    async def __anext__(self) -> bytes:
        process = self._process
        while not self.unread and not process._task.done():
            await process._next_change()
        if not self.unread:
            await process.wait()
            raise StopAsyncIteration
        data = bytes(self.unread)
        self.unread.clear()
        if self.is_paused:
            process._flow_changed.set()
        return data

    async def collect(self, chunks: AsyncIterator[bytes]) -> None:
        try:
            async for chunk in chunks:
                self._stop_holding()
                self._keep(self.lane.feed(chunk))
                if self.lane.trailer is not None:
                    return
                if len(self.unread) > _GIVE_UP_AT:
                    raise ValueError("it would not pause output that was not being read")
                if self.lane.is_holding:
                    self._hold = asyncio.get_running_loop().call_later(
                        _LONGEST_HOLD, lambda: self._keep(self.lane.release())
                    )
            raise ValueError("the supervisor of a process was killed")
        finally:
            self._stop_holding()

    def _stop_holding(self) -> None:
        if self._hold:
            self._hold.cancel()

    def _keep(self, data: bytes) -> None:
        self.unread += data
        self._process._changed.set()
        if self.wants_pause() != self.is_paused:
            self._process._flow_changed.set()

    def wants_pause(self) -> bool:
        return len(self.unread) >= _PAUSE_AT


class PrimeProcess(BuiltInProcess):
    _allows_job_control = True

    _live: AsyncSandboxProcess

    def __init__(self, command: Command) -> None:
        self._command, self._sandbox = command, command.sandbox
        self._outputs = (_Output(self, command.token), _Output(self, command.token))
        self.stdout, self.stderr = self._outputs
        self._changed, self._flow_changed = asyncio.Event(), asyncio.Event()
        self._writing = asyncio.Lock()
        self._stdin_open = True
        self._sending: asyncio.Task[None] | None = None

    async def launch(self) -> PrimeProcess:
        command, sandbox = self._command, self._sandbox
        helper, arguments = command.helper, command.arguments()
        try:
            with sandbox.activity():
                call = await helper.prepare(command.identity, "spawn", command.token, arguments)
                async with sandbox.calling(sandbox.config.response_timeout):
                    self._live = await helper.open(command.identity, call)
                    self._task = start_task(self._follow())
                    self._task.add_done_callback(lambda _: self._changed.set())
                    while not self._outputs[0].lane.header and not self._task.done():
                        await self._next_change()
        except BaseException:
            await command.abandon()
            await cancel_all([self._task] if hasattr(self, "_task") else [])
            helper.forget(command.identity, command.token)
            raise
        if not self._outputs[0].lane.header:
            await self.wait()
        return self

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def _follow(self) -> int:
        command, (stdout, stderr) = self._command, self._outputs
        try:
            with self._sandbox.activity():
                async with self._sandbox.calling():
                    await self._collect()
        except SandboxUnreachable:
            await command.abandon()
            raise
        finally:
            closing = self._sandbox.background.start(self._close())
            await asyncio.sleep(0)  # A task that is cancelled unstarted would close nothing.
            if self._sandbox.ended:
                await asyncio.wait([closing])
        status, code, *_ = [*(stdout.lane.trailer or []), "", ""]
        command.helper.check_user([status])
        if status == "os":
            raise os_error(bytes(stderr.unread), command.request.cwd)
        if status != "ok" or (exit_code := command.exit_code(code)) is None:
            raise self._sandbox.no_room("a command could not be started")
        return exit_code

    async def _collect(self) -> None:
        streams = zip(self._outputs, (self._live.stdout, self._live.stderr), strict=True)
        collecting = gather_or_cancel([o.collect(s) for o, s in streams])
        async with as_tasks(collecting, self._regulate()) as tasks:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            (tasks[0] if tasks[0] in done else done.pop()).result()

    async def _regulate(self) -> None:
        """Pause what goes unread. Asking now and then also shows up a stream that went silent."""
        command, strikes = self._command, 0
        while strikes < 2:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._sandbox.config.response_timeout):
                    await self._flow_changed.wait()
            is_silent = not self._flow_changed.is_set()
            self._flow_changed.clear()
            pids = [word for word in self._outputs[0].lane.header or () if word.isdecimal()]
            if len(pids) != 3:
                continue
            for output in self._outputs:
                output.is_paused = output.wants_pause()
            copiers = list(zip(pids[1:], self._outputs, strict=True))
            arguments = {
                "leader": pids[0],
                "pause": " ".join(pid for pid, output in copiers if output.is_paused),
                "resume": " ".join(pid for pid, output in copiers if not output.is_paused),
            }
            try:
                reply = await command.helper.ask(command.identity, "flow", arguments)
                strikes = strikes + 1 if is_silent and reply.word(0) != "running" else 0
            except SandboxUnreachable:
                strikes += 1
                self._flow_changed.set()
        raise TimeoutError

    async def _close(self) -> None:
        """The helper exits by itself, unless children of the command hold its pipes."""
        async with self._command.helper.closing(self._live):
            if not self._sandbox.ended:
                with suppress(Exception):
                    await asyncio.wait_for(self._live.wait(), _WAIT_FOR_HELPER)

    @property
    def returncode(self) -> int | None:
        task = self._task
        return (
            task.result() if task.done() and not task.cancelled() and not task.exception() else None
        )

    async def wait(self) -> int:
        await asyncio.wait([self._task])
        if self._task.cancelled():
            raise await self._sandbox.explain("its event loop ended")
        if error := self._task.exception():
            raise copy.copy(error)
        return self._task.result()

    async def _write(self, data: bytes) -> None:
        async with self._writing:
            for start in range(0, len(data), STDIN_PIECE):
                await self._send(data[start : start + STDIN_PIECE])
            if not data:
                await self._check_writable()

    async def close_stdin(self) -> None:
        async with self._writing:
            if self._stdin_open:
                with suppress(BrokenPipeError):
                    await self._send(b"")
                self._stdin_open = False

    async def _check_writable(self) -> None:
        if self._task.done():
            await self.wait()  # A dead sandbox is not a closed pipe.
        if self._task.done() or not self._stdin_open:
            raise BrokenPipeError("The stdin of the process is closed, so it takes no more input.")

    async def _send(self, piece: bytes) -> None:
        """A piece that has set out is not called back, and the next one waits for it."""
        await self._check_writable()
        if self._sending and not self._sending.done():
            await asyncio.wait([self._sending, self._task], return_when=asyncio.FIRST_COMPLETED)
            await self._check_writable()
        sending = self._sending = self._sandbox.background.start(self._write_stdin(piece))
        await asyncio.wait([sending, self._task], return_when=asyncio.FIRST_COMPLETED)
        if not sending.done() or sending.cancelled() or sending.exception():
            # The failure of a write may come just before the news of an exit.
            await asyncio.wait([self._task], timeout=1)
            await cancel_all([sending])
            if self._task.done():
                await self._check_writable()
            sending.result()

    async def _write_stdin(self, piece: bytes) -> None:
        try:
            async with self._sandbox.calling():  # The SDK gives up after three tries of 30 s.
                await self._live.write_stdin(b"%d\n%b" % (len(piece), piece))
        except SandboxError:
            self._stdin_open = False  # More input would follow a gap.
            raise

    async def terminate(self) -> None:
        await self._signal("terminate")

    async def kill(self) -> None:
        await self._signal("kill_command")
        await asyncio.wait([self._task], timeout=self._sandbox.config.response_timeout)
        if not self._task.done():
            raise await self._sandbox.explain("it did not end a command that was to be killed")
        await self.wait()

    async def _interrupt(self, request: InterruptRequest) -> None:
        leader = next(iter(self._outputs[0].lane.header or ()), "")
        if leader.isdecimal() and not self._task.done():
            await self._signal("interrupt", leader=leader, **asdict(request))

    async def _signal(self, verb: str, **more: Value) -> None:
        try:
            await self._command.signal(verb, **more)
        except SandboxError:
            if self.returncode is None:  # Otherwise it had exited, and nothing is left.
                raise
