"""Sessions and terminals."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress

from ..._core.capabilities import Capability
from ..._core.errors import CommandTimeout, MachineLacks, SessionEnded
from ..._core.process import Process
from ..._core.tasks import as_tasks, cancel_all, start_task
from .._check import CheckFailed, Subject, check, eventually, expect, may_be_refused, raises, same
from .killing import WAITER, await_start, expect_dead


@check("sh")
async def sessions_keep_their_state(s: Subject) -> None:
    await s.rt.write_text("sub/.keep", "")
    async with await s.rt.session() as session:
        await session.run("cd sub; word=kept; say() { echo $word; echo aside >&2; return 3; }")
        expect(not (await session.run("echo 'unclosed")).ok, "an unclosed quote was no failure")
        same((await session.run("read line")).exit_code, 1, "reading stdin")
        result = await session.run('echo "${PWD##*/}"; say')
        same((result.exit_code, result.stdout, result.stderr), (3, "sub\nkept\n", "aside\n"), "it")
        same((await session.run("exit 5")).exit_code, 5, "the code of exit")
        await raises(SessionEnded, session.run(":"), "a script after exit")


@check("sh")
async def a_restarted_session_keeps_its_folder_and_variables(s: Subject) -> None:
    await s.rt.write_text("a 'b/c/.keep", "")
    with may_be_refused(s.rt):
        session = await s.rt.session(restart=True, env={"DROPPED": "x"})
    async with session:
        await session.run("cd a*; export KEPT='one\n\"two'; unset DROPPED; local_one=x")
        ended = await session.run("cd c; export LATE=3; die() { exit 5; }; die")
        same((ended.exit_code, ended.stdout, ended.stderr), (5, "", ""), "the result of exit")
        same((await session.run("set -e; false; echo went on")).stdout, "", "a failure under -e")
        result = await session.run('false; echo "$PWD|$KEPT|$LATE|${DROPPED-}${local_one-}"')
        same(result.stdout, f"{s.folder}/a 'b/c|one\n\"two|3|\n", "the state after two restarts")


@check("sh")
async def set_e_holds_in_sessions_as_in_a_shell(s: Subject) -> None:
    async with await s.rt.session() as session:
        # The shift looks like the start of a here-document.
        result = await session.run("set -e\necho $((1<<3))\n[ -f nothing ] && echo found")
        same((result.exit_code, result.stdout), (1, "8\n"), "a failure that `set -e` lets pass")
        same(session.returncode, None, "the shell's exit code after that")
        result = await session.run("false; echo after")
        same((result.stdout, session.returncode), ("", 1), "a failure under `set -e`")


@check("sh dd")
async def a_script_does_not_inherit_non_blocking_output(s: Subject) -> None:
    """Node makes its stdout non-blocking, and then whoever shares it fails to write much."""
    async with await s.rt.session() as session:
        if not (await session.run("[ -p /proc/self/fd/1 ]")).ok:  # Nothing else can be reopened.
            return
        await session.run("dd oflag=nonblock count=0")  # Only GNU's dd can.
        result = await session.run("dd if=/dev/zero bs=1048576 count=2")
        same((result.exit_code, len(result.stdout_bytes)), (0, 2**21), "the code and the size")


@check("sh sleep")
async def a_session_tells_of_signals_and_ends_whole_jobs(s: Subject) -> None:
    await s.rt.write_text("waiter", WAITER)
    async with await s.rt.session(env={"LC_ALL": "C"}) as session:
        if session.shell == "bash" and not session._process._allows_job_control:
            return
        result = await session.run("sh -c 'kill -9 $$'; true")
        expect("Killed" in result.stderr, f"a killed program left {result.stderr!r} on stderr")
        if session.shell == "bash":
            same((await session.run("history")).stdout, "", "the history")
            await session.run("cd . && sh waiter job && : &\nsh waiter bystander &")
            await await_start(s.rt, "job")
            same((await session.run("kill %1")).exit_code, 0, "the code of `kill %1`")
            await expect_dead(s.rt, "job")


@check("sh sleep")
async def an_interrupt_spares_the_jobs_of_earlier_scripts(s: Subject) -> None:
    """Each program here resets its limits, as sudo does."""
    await s.rt.write_text("waiter", f"ulimit -S -m unlimited\n{WAITER}")
    async with await s.rt.session() as session:
        if type(session._process)._interrupt is Process._interrupt:  # The hook is optional.
            return
        await session.run("word=kept; sh waiter bystander &")
        await await_start(s.rt, "bystander")
        async with as_tasks(session.run("sh waiter script; : > script.late")):
            await await_start(s.rt, "script")
        error = await raises(CommandTimeout, session.run("sleep 600", timeout=0.1), "a timeout")
        expect("The script was killed" in str(error), f"the timeout said: {error}")
        same((await session.run("echo $word")).stdout, "kept\n", "the state after a timeout")
        await expect_dead(s.rt, "script")


class _Terminal:
    """Collects what a process shows, until it exits."""

    def __init__(self, process: Process) -> None:
        self._process, self.shown = process, b""
        self.exit = start_task(self._watch())

    async def _watch(self) -> int:
        async for chunk in self._process.stdout:
            self.shown = self.shown[-4096:] + chunk
        return await self._process.wait()

    async def press_enter_until(self, is_so: Callable[[], bool], failure: str) -> None:
        """A shell that gets a signal as it begins to read runs the trap only once it has a line."""

        async def is_over() -> bool:
            await asyncio.wait([self.exit], timeout=0.05)
            if is_so() or self.exit.done():
                return True
            with suppress(BrokenPipeError):
                await self._process.write("\r")
            return False

        with suppress(CheckFailed):
            await eventually(is_over, failure)
        if not is_so():
            ending = f", and the exit code was {self.exit.result()}" if self.exit.done() else ""
            raise CheckFailed(f"{failure}: it showed {self.shown.rstrip()[-200:]!r}{ending}")


@check("sh", needs=[Capability.PTY])
async def terminals_carry_keys_and_signals(s: Subject) -> None:
    script = """
        trap 'echo resized' WINCH; trap 'exit 7' INT
        [ -t 0 ] && [ -t 1 ] && [ -t 2 ] || exit
        while :; do read word && [ "$word" ] && echo "got $word" >&2; done
    """
    async with await s.rt.spawn(["sh", "-c", script], pty=True) as process:
        terminal = _Terminal(process)
        try:
            await process.write("keys\r")
            await terminal.press_enter_until(lambda: b"got keys" in terminal.shown, "no key came")
            await process.resize(40, 100)
            await terminal.press_enter_until(lambda: b"resized" in terminal.shown, "no resize came")
            await process.write("\x03")
            await terminal.press_enter_until(terminal.exit.done, "Ctrl-C did not end it")
            same(terminal.exit.result(), 7, "the exit code after Ctrl-C")
        finally:
            await cancel_all([terminal.exit])


@check("sh", needs=[Capability.PTY])
async def terminals_open_as_dev_tty(s: Subject) -> None:
    """Programs that ask for a password open it, in place of their stdin."""
    argv = ["sh", "-c", "echo opened > /dev/tty"]
    async with await s.rt.spawn(argv, pty=True, env={"LC_ALL": "C"}) as process:
        shown = b"".join([chunk async for chunk in process.stdout])
    # A process that has no controlling terminal gets another error: no such device.
    if b"Input/output error" in shown or b"I/O error" in shown:
        raise MachineLacks("the sandbox's kernel cannot open /dev/tty, as is the case on gVisor")
    same(shown, b"opened\r\n", "what the terminal showed")
