"""What a harness learns of its commands: their output, their ends, their usage and events."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable

from ..._core.errors import CommandFailed, CommandTimeout, SandboxGone
from ..._core.event_types import CommandEvent, Event, FileEvent
from ..._core.results import Result
from ..._core.tasks import as_tasks
from .._check import CheckFailed, Subject, check, eventually, expect, may_be_refused, raises, same

_Run = Callable[..., Awaitable[Result]]

_TAKING_TURNS = "i=0; while [ $((i += 1)) -le 200 ]; do echo out $i; echo err $i >&2; done"
_UNTIL_GATE = "while [ ! -e gate ]; do sleep 0.05 || sleep 1; done"
# It takes a while to say its last words, and then would run on.
_STUBBORN = """
trap 'sleep 0.1; echo last words' INT
echo ready
while :; do sleep 0.05 || sleep 1; done 2>/dev/null
"""
# They grow, in case a busy machine was slow to start the script.
_TIMEOUTS = (1, 5, 25)


async def _by_shell_and_by_session(s: Subject, body: Callable[[_Run], Awaitable[None]]) -> None:
    await body(s.rt.shell)
    async with await s.rt.session() as session:
        await body(session.run)


@check("sh")
async def merged_output_keeps_its_order(s: Subject) -> None:
    async def body(run: _Run) -> None:
        result = await run(_TAKING_TURNS, merge_stderr=True)
        expected = "".join(f"out {n}\nerr {n}\n" for n in range(1, 201))
        same((result.stdout, result.stderr), (expected, ""), "merged output")
        result = await run("echo out; echo err >&2")
        same((result.stdout, result.stderr), ("out\n", "err\n"), "the next script's output")

    await _by_shell_and_by_session(s, body)


@check("sh sleep rm")
async def output_is_passed_on_as_it_comes(s: Subject) -> None:
    """The script ends only once the callback has been called."""

    async def body(run: _Run) -> None:
        seen = {"stdout": b"", "stderr": b""}

        async def on_output(stream: str, data: bytes) -> None:
            seen[stream] += data

        async def has_begun() -> bool:
            return seen["stdout"] == b"first\n"

        script = f"echo first; {_UNTIL_GATE}; rm gate; echo second >&2"

        async def running() -> Result:
            return await run(script, on_output=on_output)

        async with as_tasks(running()) as (task,):
            await eventually(has_begun, "on_output was not called while the command ran")
            await s.rt.write_text("gate", "")
            result = await task
        same(seen, {"stdout": b"first\n", "stderr": b"second\n"}, "what on_output got")
        same((result.stdout, result.stderr), ("first\n", "second\n"), "the result")

    await _by_shell_and_by_session(s, body)


@check("sh")
async def cut_output_says_what_is_missing(s: Subject) -> None:
    async def body(run: _Run) -> None:
        result = await run(f"printf {'a' * 50}{'z' * 50}; printf short >&2", max_output=10)
        if not (s.rt._has_guest or result.stdout_omitted):  # Its own `_run` cannot tell how much.
            expect("omitted" in result.text(), f"the text has no marker: {result.text()!r}")
            return
        same((result.stdout_omitted, result.stderr_omitted), (90, 0), "the omitted bytes")
        same(result.text(), "aaaaa\n[... 90 bytes omitted ...]\nzzzzz\nshort", "the text")

    await _by_shell_and_by_session(s, body)


@check("sh sleep")
async def a_late_command_gets_its_last_words(s: Subject) -> None:
    """The shell that starts the program dies of SIGINT before the program has spoken."""
    await s.rt.write_text("stubborn", _STUBBORN)

    async def body(run: _Run) -> None:
        for seconds in _TIMEOUTS:
            try:
                await run("sh stubborn; echo went on", timeout=seconds, timeout_grace=seconds)
            except CommandTimeout as late:
                if "last words" in (said := late.result.stdout):
                    same(said.split(), ["ready", "last", "words"], "the output")
                    same((await run("echo next")).stdout, "next\n", "the next script's output")
                    return
        raise CheckFailed("the CommandTimeout lacks what the program printed after SIGINT")

    with may_be_refused(s.rt):
        await _by_shell_and_by_session(s, body)


@check("sh")
async def a_plain_kill_is_not_blamed_on_memory(s: Subject) -> None:
    """A check must not fill memory, so it cannot show the other half."""

    async def body(run: _Run) -> None:
        result = await run("sh -c 'kill -9 $$'")
        same(result.exit_code, 137, "the exit code")
        expect(result.out_of_memory in (False, None), "`kill -9` was reported as out of memory")

    await _by_shell_and_by_session(s, body)


@check("sh")
async def usage_follows_what_runs(s: Subject) -> None:
    async with s.fresh() as rt:
        with may_be_refused(rt):
            before = await rt.usage()
        # It holds 8 MiB, and keeps a processor busy.
        script = f"x=12345678; {'x=$x$x; ' * 20}echo; while :; do :; done"
        async with await rt.spawn(["sh", "-c", script]) as process:
            await anext(process.stdout)
            during = await rt.usage()
            if before.processes is not None:
                expect((during.processes or 0) > before.processes, f"{during} has no new process")
            if before.memory_bytes is not None:
                expect((during.memory_bytes or 0) > 8 * 2**20, f"{during} lacks its 8 MiB")
            if during.peak_memory_bytes is not None:
                expect(during.peak_memory_bytes > 8 * 2**20, f"{during} has too low a peak")

            async def has_taken_time() -> bool:
                now = (await rt.usage()).cpu_seconds
                return during.cpu_seconds is None or (now or 0) > during.cpu_seconds + 0.05

            await eventually(has_taken_time, "cpu_seconds did not grow beside a busy loop")


@check("sh")
async def events_tell_of_each_call(s: Subject) -> None:
    events: list[Event] = []
    rt = s.fresh(labels={"check": "events"})
    rt.on_event(events.append)
    async with rt:
        await rt.shell("echo said")
        failed = await raises(CommandFailed, rt.run(["sh", "-c", "exit 3"], check=True), "a check")
        await raises(FileNotFoundError, rt.read_bytes("no such file"), "reading a missing file")
    # A backend may make calls of its own as it starts and stops.
    kinds = [event.kind for event in events]
    ours = events[kinds.index("start") : kinds.index("end") + 1]
    same([e.kind for e in ours], ["start", "shell", "run", "read_bytes", "end"], "the events")
    same(kinds[-1], "stop", "the last event")
    _, shell, run, read, _ = ours
    expect(isinstance(shell, CommandEvent) and isinstance(read, FileEvent), "the types are wrong")
    same((shell.arguments, shell.result.stdout), ({"script": "echo said"}, "said\n"), "an event")
    same((run.error, run.result.exit_code), (failed, 3), "the event of a failure")
    same({event.labels.get("check") for event in events}, {"events"}, "the labels")
    json.dumps([event.to_dict() for event in events])
    stopped = await raises(SandboxGone, rt.shell(":"), "a command after the stop")
    same((failed.retryable, stopped.retryable), (False, True), "which errors are retryable")
