"""What dies with a command, what does not, and when."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial

from ..._core.errors import CommandTimeout
from ..._core.results import Result
from ..._core.runtime import Runtime
from ..._core.tasks import as_tasks
from .._check import CheckFailed, Subject, check, eventually, exists, expect, raises, same

# It writes one file when it starts, and another once a gate opens.
WAITER = """
: > "$1.started"
n=0
while [ ! -e gate ] && [ $((n += 1)) -lt 4000 ]; do sleep 0.05 || sleep 1; done
echo written late; echo written late >&2
: > "$1.late"
"""
_DEAF_WAITER = f"""trap '' "${{2:-HUP}}"{WAITER}"""
_FAMILY = ("main", "child", "orphan", "daemon")
_TREE = """
echo before
sh waiter child "$1" &
(sh waiter orphan "$1" &)
detach=$(command -v setsid)
( [ "$detach" ] || set -m; $detach sh waiter daemon "$1" >/dev/null 2>&1 & )
sh waiter main "$1"
"""
_Run = Callable[..., Coroutine[object, object, Result]]

# They grow, in case a busy machine did make a script late, or a slow link hid its start.
_TIMEOUTS = (1, 5, 25)


async def _prepare_tree(rt: Runtime, ignoring: str = "TERM") -> list[str]:
    """Start the bystander, and return the command that starts the family."""
    await rt.write_text("waiter", _DEAF_WAITER)
    await rt.shell("(sh waiter bystander &)", check=True)
    return ["sh", "-c", _TREE, "sh", ignoring]


async def _all_started(rt: Runtime, *names: str) -> bool:
    return all([await exists(rt, f"{name}.started") for name in names])


async def await_start(rt: Runtime, *names: str) -> None:
    await eventually(partial(_all_started, rt, *names), "the command's processes never started")


async def expect_dead(rt: Runtime, *names: str) -> None:
    """Open the gate. Only the bystander, which another command started, may then go through."""
    await rt.write_text("gate", "")
    await eventually(partial(exists, rt, "bystander.late"), "another command's process was killed")
    await asyncio.sleep(0.5)
    same([name for name in names if await exists(rt, f"{name}.late")], [], "the survivors")


@check("sleep")
async def timeout_kills_children(s: Subject) -> None:
    tree = await _prepare_tree(s.rt)
    for timeout in (0.5, 3, 20):  # Longer, until the whole tree has had time to start.
        error = await raises(CommandTimeout, s.rt.run(tree, timeout=timeout), "a timeout")
        if await _all_started(s.rt, *_FAMILY):
            break
    else:
        raise CheckFailed("the command's processes never started")
    same(error.result.stdout, "before\n", "the output that came with the timeout")
    await expect_dead(s.rt, *_FAMILY)


@check("sleep")
async def cancellation_kills_children(s: Subject) -> None:
    async with as_tasks(s.rt.run(await _prepare_tree(s.rt))) as (running,):
        await await_start(s.rt, *_FAMILY)
    expect(running.cancelled(), "the cancellation did not reach the caller")
    await expect_dead(s.rt, *_FAMILY)


@check("sleep")
async def leaving_a_process_kills_its_children(s: Subject) -> None:
    async with await s.rt.spawn(await _prepare_tree(s.rt)) as process:
        await await_start(s.rt, *_FAMILY)
        same(process.returncode, None, "returncode while running")
    same(process.returncode, 137, "returncode after the kill")
    await expect_dead(s.rt, *_FAMILY)


@check("sleep")
async def terminate_reaches_children(s: Subject) -> None:
    async with await s.rt.spawn(await _prepare_tree(s.rt, ignoring="HUP")) as process:
        await await_start(s.rt, *_FAMILY)
        await process.terminate()
        same(await process.wait(), 143, "the exit code after SIGTERM")
        await expect_dead(s.rt, *_FAMILY)


@check("sleep")
async def killing_a_job_kills_its_children(s: Subject) -> None:
    job = await s.rt.start_job(await _prepare_tree(s.rt))
    try:
        await await_start(s.rt, *_FAMILY)
    finally:
        await job.kill()
    same((await job.wait()).exit_code, 137, "the exit code of a killed job")
    await expect_dead(s.rt, *_FAMILY)


@check("sleep")
async def run_returns_while_background_lives_on(s: Subject) -> None:
    await s.rt.write_text("waiter", _DEAF_WAITER)
    result = await s.rt.shell("sh waiter background & echo hi", timeout=30)
    same(result.stdout, "hi\n", "the output")
    await s.rt.write_text("gate", "")
    failure = "a background process did not survive writing to its output"
    await eventually(partial(exists, s.rt, "background.late"), failure)


@check("sh sleep", blocks_loop=True)
async def a_blocked_harness_makes_no_command_late(s: Subject) -> None:
    await _ends_in_time(s, s.rt.shell, "command")
    async with await s.rt.session() as session:
        await _ends_in_time(s, session.run, "script")


async def _ends_in_time(s: Subject, run: _Run, what: str) -> None:
    for timeout in _TIMEOUTS:
        with suppress(CommandTimeout):
            was_blocked = await _run_while_blocked(s, run, f"{what}{timeout}", timeout)
            if was_blocked or timeout == _TIMEOUTS[-1]:
                return
    raise CheckFailed(f"a {what} that ended in time was reported as timed out")


async def _run_while_blocked(s: Subject, run: _Run, marker: str, timeout: int) -> bool:
    """Whether the loop could be blocked from when a script ran until after its deadline."""
    script = f": > {marker}; sleep {timeout / 2} || sleep {timeout // 2}; echo ok"

    async def has_begun() -> bool:
        return running.done() or (await s.rt.shell(f"[ -e {marker} ]")).ok

    async with as_tasks(run(script, timeout=timeout)) as (running,):
        await eventually(has_begun, "the script did not begin")
        if can_block := not running.done():
            time.sleep(timeout + 0.2)
        same((await running).stdout, "ok\n", "the output")
    return can_block
