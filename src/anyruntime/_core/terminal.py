"""A program on a terminal whose screen can be read."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Protocol, Self

from .arguments import (
    Seconds,
    StrPath,
    check_argv,
    check_terminal_size,
    check_type,
    parse_duration,
    text_as_bytes,
)
from .errors import CommandTimeout, ConfigError, SandboxError, SessionEnded, Unsupported, WrongType
from .forks import import_between_forks
from .process import Process
from .results import Result
from .tasks import cancel_all, is_done_within, start_task, within
from .terminal_keys import key_sequence
from .terminal_parser import Parser
from .threads import in_thread
from .twins import is_inherited

if TYPE_CHECKING:
    from .terminal_screen import Screen

_SHELL = ("sh", "-c", "command -v bash >/dev/null && exec bash -i; exec sh -i")
# The screen is in the harness's memory, and is drawn and read on its event loop.
_LARGEST_SIDE = 1000
_SECONDS_PER_TURN = 0.002


class _Sandbox(Protocol):
    async def _spawn_on_terminal(
        self, argv: Sequence[StrPath], rows: int, columns: int
    ) -> Process: ...


class Terminal:
    """A program on a terminal with a screen. Make one with `Runtime.terminal`.

    If the sandbox ends under the program, each method but `close` raises the sandbox's error.
    """

    def __init__(self, process: Process, screen: Screen) -> None:
        self._process, self._screen = process, screen
        self._began = time.monotonic()
        self._changed = asyncio.Event()
        self._is_closed = False
        self._answering: asyncio.Task[None] | None = None
        self._reading = start_task(self._read())

    @property
    def returncode(self) -> int | None:
        """The program's exit code, or None until it has exited and all of its output is drawn."""
        return self._process.returncode if self._reading.done() else None

    async def send(self, text: str) -> None:
        """Type text as it is. A newline enters a line. Raises SessionEnded after the program."""
        check_type(text, str, "text", "Pass text, or use press() for a key.")
        data = text_as_bytes(text, "text")
        self._check_open("it takes no more input")
        try:
            await self._process.write(data)
        except BrokenPipeError:
            raise self._ended("it takes no more input") from None

    async def press(self, *keys: str) -> None:
        """Press keys in turn, such as "ctrl-c", "alt-b", "enter", "up", "f5" or "q".

        If one is unknown, this raises ConfigError and presses none.
        """
        if not keys:
            raise ConfigError("press() needs a key, such as 'enter' or 'ctrl-c'.")
        mode = self._screen.has_application_cursor
        await self.send("".join(key_sequence(key, mode) for key in keys))

    async def screen(self) -> str:
        """Return what the screen shows now, a line for each row, with no blanks at the ends.

        Once the program has exited or was closed, this is the last that it showed.
        """
        await asyncio.sleep(0)  # A loop of these calls must let the output in.
        self._check_sandbox()
        return self._screen.text()

    async def wait_for(self, pattern: str | re.Pattern[str], timeout: Seconds | None = 30) -> str:
        """Return the screen once a regular expression is found on it, which may be at once.

        In a pattern given as text, `^` and `$` match at each row. Raises SessionEnded if the
        program ends with no match. At the timeout the program runs on, and the CommandTimeout has
        the screen in `result.stdout`.
        """
        regex, seconds = _compiled(pattern), parse_duration(timeout, "timeout")
        shown = ""

        async def until_found() -> None:
            nonlocal shown
            while True:
                self._check_sandbox()
                began, shown = time.monotonic(), self._screen.text()
                # A prompt such as "Password: " is found with its blank or without.
                if regex.search(shown) or regex.search(self._screen.padded_to_cursor(shown)):
                    return
                self._check_open(f"{regex.pattern!r} will not appear")
                cost = time.monotonic() - began
                await self._changed.wait()
                if cost > _SECONDS_PER_TURN:  # Or a large screen would take most of the loop.
                    await asyncio.sleep(4 * cost)

        if seconds is None:
            await until_found()
        elif not await within(seconds, until_found):
            raise self._timed_out(f"The terminal did not show {regex.pattern!r} in {seconds:g} s")
        return shown

    async def wait(self, timeout: Seconds | None = None) -> int:
        """Return the exit code, once all of the program's output is on the screen.

        A timeout is as in `wait_for`.
        """
        seconds = parse_duration(timeout, "timeout")
        if not await is_done_within(seconds, self._reading):
            raise self._timed_out(f"The terminal's program still runs after {seconds:g} s")
        self._check_sandbox()
        return await self._process.wait()

    async def resize(self, rows: int, columns: int) -> None:
        """Change the size, to at most 1,000 of each. The program is told by SIGWINCH."""
        check_terminal_size(rows, columns, _LARGEST_SIDE)
        self._check_open("its size cannot change")
        self._screen.set_size(rows, columns)  # First, as the program will draw for the new size.
        self._announce_change()
        await self._process.resize(rows, columns)

    async def close(self) -> None:
        """Kill the program and all that it started. Safe to repeat."""
        self._is_closed = True
        try:
            await self._process.__aexit__()
        finally:
            self._announce_change()
            await cancel_all([task for task in (self._reading, self._answering) if task])

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if not is_inherited(self):
            await self.close()

    async def _read(self) -> None:
        """Draw the output in short turns. A program that writes faster is made to wait."""
        parser = Parser()
        try:
            async for chunk in self._process.stdout:
                turn_end = time.monotonic() + _SECONDS_PER_TURN
                for part in parser.parse(chunk):
                    self._screen.apply(part)
                    if time.monotonic() > turn_end:
                        await self._end_turn()
                        turn_end = time.monotonic() + _SECONDS_PER_TURN
                await self._end_turn()
            await self._process.wait()
        finally:
            self._announce_change()

    async def _end_turn(self) -> None:
        if self._screen.answers and (not self._answering or self._answering.done()):
            self._answering = start_task(self._answer())
        self._announce_change()
        await asyncio.sleep(0)

    async def _answer(self) -> None:
        """This is apart from `_read`, as a program may ask and never read the answers."""
        with suppress(BrokenPipeError, SandboxError):  # `_read` learns of the end too.
            while answers := bytes(self._screen.answers):
                self._screen.answers.clear()
                await self._process.write(answers)

    def _announce_change(self) -> None:
        self._changed.set()
        self._changed.clear()

    def _check_sandbox(self) -> None:
        if self._reading.done() and not self._is_closed:
            self._reading.result()

    def _check_open(self, consequence: str) -> None:
        self._check_sandbox()
        if self._is_closed or self._reading.done():
            raise self._ended(consequence)

    def _ended(self, consequence: str) -> SessionEnded:
        code = self._process.returncode
        how = "has let go of it" if code is None else f"exited with code {code}"
        what = "The terminal was closed" if self._is_closed else f"The terminal's program {how}"
        return SessionEnded(
            f"{what}, so {consequence}. screen() has the last that it showed. "
            "To go on, open another terminal."
        )

    def _timed_out(self, problem: str) -> CommandTimeout:
        result = Result(-1, self._screen.text().encode(), duration=time.monotonic() - self._began)
        return CommandTimeout(
            f"{problem}. Its screen is in .result.stdout. Wait again, or close() it.", result
        )


def _compiled(pattern: str | re.Pattern[str]) -> re.Pattern[str]:
    if not isinstance(pattern.pattern if isinstance(pattern, re.Pattern) else pattern, str):
        raise WrongType(f"pattern must be a regular expression for text, not {pattern!r}.")
    try:
        return re.compile(pattern, re.MULTILINE) if isinstance(pattern, str) else pattern
    except re.error as error:
        raise ConfigError(
            f"pattern is not a regular expression: {error}. For plain text, use re.escape()."
        ) from None


async def open_terminal(
    rt: _Sandbox, argv: Sequence[StrPath] | None, rows: int, columns: int
) -> Terminal:
    words = _SHELL if argv is None else check_argv(argv)
    check_terminal_size(rows, columns, _LARGEST_SIDE)
    try:
        module = await in_thread(import_between_forks, ".terminal_screen", __package__)
    except ImportError as error:
        raise Unsupported(
            "terminal() needs the package pyte: install anyruntime[terminal]. "
            "spawn(pty=True) works without it."
        ) from error
    screen = module.Screen(rows, columns)
    return Terminal(await rt._spawn_on_terminal(words, rows, columns), screen)
