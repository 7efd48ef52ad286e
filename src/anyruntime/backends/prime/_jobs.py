"""`run` and `start_job`: a background job of the SDK's, in which the helper runs the command."""

from __future__ import annotations

import asyncio
import copy
import io
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from prime_sandboxes import APIError, BackgroundJob

from ..._core.arguments import Seconds
from ..._core.process import Capture
from ..._core.results import OutputBuffer
from .. import Job, Result
from ..errors import CommandTimeout, SandboxError, SandboxUnreachable
from ..utils import as_tasks, cancel_all, gather_or_cancel, on_failure, retrying, start_task
from ._command import Command
from ._helper import OutputLost, Reply, os_error
from ._lanes import Value, size_limit

# Arguments are escaped and quoted into the SDK's command line, which is one argument itself.
_LONGEST_INLINE = 32 * 1024
_LONGEST_UNSEEN = 60.0
_LONGEST_PAUSE = 15.0
_NEVER = float("inf")
# How many times a patient helper looks for a result. That takes 5 s.
_PATIENT_ROUNDS = 48


class PrimeJob(Job):
    def __init__(self, command: Command) -> None:
        self._command, self._sandbox, self._request = command, command.sandbox, command.request
        self._capture = Capture(command.request)
        self._now = asyncio.get_running_loop().time
        self._is_late = self._had_news = False
        self._job: BackgroundJob | None = None
        self._killed = asyncio.Event()

    async def launch(self) -> PrimeJob:
        arguments = self._command.arguments()
        async with on_failure(self._abandon):
            with self._sandbox.activity():
                await self._launch(await self._stage(arguments))
        self._began = self._now()
        self._task = start_task(self._follow())
        return self

    async def _stage(self, arguments: Mapping[str, Value]) -> str:
        command, request = self._command, self._request
        helper, identity, token = command.helper, command.identity, command.token
        parts = {"input": request.input, "script": request.script}
        arguments = {
            **arguments,
            **{f"has_{part}": bool(data) for part, data in parts.items()},
            "limit": size_limit(request.max_output),
            "timeout": None if request.timeout is None else f"{request.timeout:.3f}",
        }
        longest = 0 if request.env else _LONGEST_INLINE  # A command line is no place for a secret.
        call, *_ = await gather_or_cancel(
            [
                helper.prepare(identity, "job", token, arguments, longest),
                *(helper.put(identity, token, p, io.BytesIO(d)) for p, d in parts.items() if d),
            ]
        )
        return str(call)

    async def _launch(self, call: str) -> None:
        command, sandbox = self._command, self._sandbox
        helper, identity = command.helper, command.identity
        # With a prefix, the SDK's launch would have root run programs from the image's PATH.
        if not identity.prefix:
            line = f"ANYRUNTIME_CALL={shlex.quote(call)} {helper.command_line(identity, call)}"
            async with sandbox.calling(sandbox.config.response_timeout):
                try:
                    self._job = await sandbox.client.start_background_job(
                        sandbox.id, line, working_dir="/", user=identity.account
                    )
                    return
                except APIError as error:
                    # It needs room in /tmp, which is small. Nothing ran.
                    if not str(error).startswith("Failed to launch background job"):
                        raise
        await helper.ask(identity, "detach_job", {"job_call": call})

    async def finish(self) -> Result:
        """For `run`: the job does not outlive this call."""
        try:
            await asyncio.wait([self._task])
        except asyncio.CancelledError:
            await cancel_all([self._task])
            await self._abandon()
            raise
        return self._task.result()

    async def _abandon(self) -> None:
        await self._command.abandon()
        self._forget()

    def _forget(self) -> None:
        job_id = self._job.job_id if self._job else ""
        self._command.helper.forget(self._command.identity, self._command.token, job_id)

    async def wait(self, timeout: Seconds | None = None) -> Result:
        try:
            return await super().wait(timeout)
        except CommandTimeout as error:
            if not self._task.done():
                with suppress(SandboxUnreachable):
                    error.result = (await self._look(with_output=True))[1].result(-1)
            raise

    async def kill(self) -> None:
        try:
            await self._command.signal("kill_command")
        except SandboxError:
            if not self._task.done() or self._task.exception():
                raise
        self._killed.set()
        await asyncio.wait([self._task])

    async def _follow(self) -> Result:
        command = self._command
        try:
            with self._sandbox.activity():
                async with self._sandbox.while_running():
                    reply, capture = await self._await_end()
        except SandboxError:
            await self._abandon()
            raise
        self._forget()
        if reply.word(0) == "refused":
            raise os_error(capture.stderr.value(), self._request.cwd)
        code = command.exit_code(reply.word(1))
        if code is None or not reply.is_whole or reply.word(0) == "starved":
            raise self._sandbox.no_room("some of the input or output of a command was lost")
        if self._request.timeout is not None and (self._is_late or reply.word(3) == "late"):
            raise capture.timed_out(code)
        result, hundredths = capture.result(code), reply.word(2)[:12]
        # Our own clock would add the wait for a poll.
        return replace(result, duration=int(hundredths) / 100) if hundredths.isdecimal() else result

    async def _await_end(self) -> tuple[Reply, Capture]:
        """The platform's word is only a hint, as a command can forge or remove the SDK's files."""
        config, timeout = self._sandbox.config, self._request.timeout
        deadline = _NEVER if timeout is None else self._began + timeout
        # A look is activity, which a poll may not be. It also finds a job that died unseen.
        unseen = min(_LONGEST_UNSEEN, (config.idle_timeout or _NEVER) / 3)
        pause, give_up_at = 0.0, _NEVER
        while True:
            self._had_news = False
            completed = await self._poll(pause, min(self._now() + unseen, deadline))
            if not completed and self._now() >= deadline:
                self._is_late = (await self._command.signal("time_out")).word(0) == "late"
                self._killed.set()
                deadline = _NEVER
            try:
                reply, capture = await self._look(patient=self._killed.is_set() or not self._job)
            except SandboxUnreachable:
                if completed is None and self._had_news and not self._killed.is_set():
                    continue  # The platform says that it runs.
                raise
            state = reply.word(0)
            if state in ("exited", "refused", "starved"):
                if reply.word(3) == "late" and not self._killed.is_set():
                    await self._command.signal("time_out")  # Root reaches further than its user.
                return reply, capture
            is_due = self._killed.is_set() or state == "unlaunched"
            give_up_at = (
                min(give_up_at, self._now() + config.response_timeout) if is_due else _NEVER
            )
            if state == "unlaunched" and completed:
                raise self._sandbox.no_room("a command could not be started")
            if state not in ("running", "unlaunched") or self._now() >= give_up_at:
                raise await self._sandbox.explain(
                    "a command left no result, as happens when its supervisor is killed or the "
                    "disk is full"
                )
            pause = 0.0 if completed is None else max(1.0, (self._now() - self._began) / 4)

    async def _poll(self, pause: float, until: float) -> bool | None:
        """What the poller says. None if `until` comes first, or a kill."""
        sandbox, job = self._sandbox, self._job
        if self._killed.is_set() or not job:
            return None

        async def poll() -> bool:
            await asyncio.sleep(min(pause, _LONGEST_PAUSE))
            patience = sandbox.config.response_timeout
            return await sandbox.account.poller.wait(job, self._began, patience, self._note_news)

        async with as_tasks(poll(), self._killed.wait()) as (polling, killed):
            await asyncio.wait(
                [polling, killed], timeout=until - self._now(), return_when=asyncio.FIRST_COMPLETED
            )
            return polling.result() if polling.done() else None

    def _note_news(self) -> None:
        self._had_news = True

    @retrying(OutputLost, attempts=3).wraps
    async def _look(
        self, with_output: bool = False, patient: bool = False
    ) -> tuple[Reply, Capture]:
        """It changes nothing, so it may be repeated."""
        command, capture = self._command, copy.copy(self._capture)
        capture.stdout, capture.stderr = (OutputBuffer(self._request.max_output) for _ in range(2))
        arguments = {
            "tag": command.tag,
            "limit": size_limit(self._request.max_output),
            "with_output": with_output,
            "patience": _PATIENT_ROUNDS if patient else 0,
        }
        reply = await command.helper.ask(
            command.identity,
            "look",
            arguments,
            token=command.token,
            secret=command.helper.secret(command.identity),
            sinks=(capture.stdout.append, capture.stderr.append),
            extra_seconds=10 if patient else 0,
        )
        return reply, capture
