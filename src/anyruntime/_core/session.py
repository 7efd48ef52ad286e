"""A shell that keeps its state from one script to the next."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from typing import Protocol, Self

from . import arguments, events
from .arguments import MAX_OUTPUT, Seconds
from .callbacks import LiveOutput
from .event_types import CommandEvent
from .lifecycle import Managed
from .listeners import Audience, reported
from .process import Process, checked, with_options
from .requests import CommandRequest, OnOutput
from .results import Result
from .session_shell import SessionShell
from .session_state import LIST_EXPORTS, State, restoring
from .tasks import gather_all, on_failure, uninterrupted
from .twins import is_inherited


class _Sandbox(Managed, Protocol):
    async def _spawn(self, request: CommandRequest) -> Process: ...
    def _report_to(self) -> Audience | None: ...


class Session:
    """Make one with `Runtime.session`. Scripts take turns, in the order of the calls."""

    def __init__(self, runtime: _Sandbox, shell: SessionShell, request: CommandRequest) -> None:
        self._runtime, self._shell, self._request = runtime, shell, request
        self._in_turn = asyncio.Lock()
        self._is_closed = False
        self._state = State()
        # The jobs of shells that have ended run on until the session is closed.
        self._earlier: list[Process] = []

    @classmethod
    async def _open(cls, runtime: _Sandbox, request: CommandRequest) -> Self:
        return cls(runtime, await _start_shell(runtime, request), request)

    @property
    def shell(self) -> str:
        """Which it is: bash where the sandbox has it, else sh."""
        return self._shell.name

    @property
    def returncode(self) -> int | None:
        """The shell's exit code, or None while it runs."""
        return self._process.returncode

    @property
    def _process(self) -> Process:
        return self._shell._process

    @reported(CommandEvent, "session")
    async def run(
        self,
        script: str,
        *,
        timeout: Seconds | None = None,
        max_output: int | None = MAX_OUTPUT,
        check: bool = False,
        merge_stderr: bool = False,
        on_output: OnOutput | None = None,
        timeout_grace: Seconds | None = None,
    ) -> Result:
        """Run a script in the shell. A timeout or a cancellation kills what that script started.

        The options are those of `Runtime.run`. If the script ends the shell, the result has the
        shell's exit code and `returncode` is set. Later calls raise SessionEnded, unless the
        session has `restart`.
        """
        text = arguments.encoded(script, "script")
        request = replace(
            self._request,
            argv=(self.shell,),
            timeout=arguments.parse_duration(timeout, "timeout"),
            max_output=arguments.check_limit(max_output, "max_output"),
        )
        request = with_options(request, merge_stderr, timeout_grace)

        async def run(request: CommandRequest) -> Result:
            self._runtime._lifecycle.check_running()
            async with self._in_turn:
                if self._shell.has_gone and self._request._keeps_notes and not self._is_closed:
                    await self._restart()
                self._shell.check_open()
                running = self._shell.run(text, request)
                return await events.command(self._runtime, "session", request, running)

        work = run(request) if on_output is None else LiveOutput(on_output).during(run, request)
        return checked(await work, request, check)

    async def close(self) -> None:
        """Kill the shell and all that it started. Safe to repeat."""
        self._is_closed, earlier, self._earlier = True, self._earlier, []
        if earlier:
            closing = [self._shell.close(), *(process.__aexit__() for process in earlier)]
            await uninterrupted(gather_all(closing))
        else:
            await self._shell.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if not is_inherited(self):
            await self.close()

    def _report_to(self) -> Audience | None:
        audience, user = self._runtime._report_to(), self._request.user
        return audience and (*audience[:2], {"user": user} if user else {})

    async def _restart(self) -> None:
        """If this fails or is cancelled, the next script tries again."""
        self._runtime._lifecycle.check_running()
        self._state = await self._shell.last_state(self._state)
        shell = await self._shell_with(self._state)
        if shell.has_gone:  # Some variables, such as SHELLOPTS, can end it.
            await shell.close()
            shell = await self._shell_with(State(self._state.folder))
        if self._is_closed:
            await shell.close()
        else:
            self._earlier.append(self._process)
            self._shell = shell

    async def _shell_with(self, state: State) -> SessionShell:
        # The folder that the session began in may be gone, and so may the last one.
        shell = await _start_shell(self._runtime, replace(self._request, cwd="/"))
        async with on_failure(shell.close):
            patience = self._runtime.config.start_timeout
            request = replace(self._request, argv=(shell.name,), timeout=patience, max_output=None)
            exported = (await shell.run(LIST_EXPORTS, request)).stdout_bytes
            await shell.run(restoring(state, exported, self._request.cwd), request)
        return shell


async def _start_shell(runtime: _Sandbox, request: CommandRequest) -> SessionShell:
    return await SessionShell(runtime, await runtime._spawn(request), request).open()
