"""What dies with a command, and what does not.

Each process writes one file when it starts and another once a gate opens. A bystander waits at
the same gate, which shows both that it was spared and that a survivor would have been noticed.
"""

from __future__ import annotations

import asyncio
from functools import partial

from ..._core.errors import CommandTimeout
from ..._core.runtime import Runtime
from .._check import CheckFailed, Subject, check, eventually, exists, expect, raises, same

_WAITER = """
trap '' "${2:-HUP}"
: > "$1.started"
n=0
while [ ! -e gate ] && [ $((n += 1)) -lt 2000 ]; do sleep 0.05 || sleep 1; done
echo written late; echo written late >&2
: > "$1.late"
"""
_FAMILY = ("main", "child", "orphan", "daemon")
_TREE = """
echo before
sh waiter child "$1" &
(sh waiter orphan "$1" &)
detach=$(command -v setsid)
( [ "$detach" ] || set -m; $detach sh waiter daemon "$1" >/dev/null 2>&1 & )
sh waiter main "$1"
"""


def _tree(ignoring: str = "TERM") -> list[str]:
    return ["sh", "-c", _TREE, "sh", ignoring]


async def _prepare(rt: Runtime) -> None:
    await rt.write_text("waiter", _WAITER)
    await rt.shell("(sh waiter bystander &)", check=True)


async def _all_started(rt: Runtime) -> bool:
    return all([await exists(rt, f"{name}.started") for name in _FAMILY])


async def _await_start(rt: Runtime) -> None:
    await eventually(partial(_all_started, rt), "the command's processes never started")


async def _expect_all_dead(rt: Runtime) -> None:
    await rt.write_text("gate", "")
    await eventually(partial(exists, rt, "bystander.late"), "another command's process was killed")
    await asyncio.sleep(0.5)
    same([name for name in _FAMILY if await exists(rt, f"{name}.late")], [], "the survivors")


@check("sleep")
async def timeout_kills_children(s: Subject) -> None:
    await _prepare(s.rt)
    for timeout in (0.5, 3, 20):  # Longer, until the whole tree has had time to start.
        error = await raises(CommandTimeout, s.rt.run(_tree(), timeout=timeout), "a timeout")
        if await _all_started(s.rt):
            break
    else:
        raise CheckFailed("the command's processes never started")
    same(error.result.stdout, "before\n", "the output that came with the timeout")
    await _expect_all_dead(s.rt)


@check("sleep")
async def cancellation_kills_children(s: Subject) -> None:
    await _prepare(s.rt)
    running = asyncio.create_task(s.rt.run(_tree()))
    try:
        await _await_start(s.rt)
    finally:
        running.cancel()
        await asyncio.wait([running])
    expect(running.cancelled(), "the cancellation did not reach the caller")
    await _expect_all_dead(s.rt)


@check("sleep")
async def leaving_a_process_kills_its_children(s: Subject) -> None:
    await _prepare(s.rt)
    async with await s.rt.spawn(_tree()) as process:
        await _await_start(s.rt)
        same(process.returncode, None, "returncode while running")
    same(process.returncode, 137, "returncode after the kill")
    await _expect_all_dead(s.rt)


@check("sleep")
async def terminate_reaches_children(s: Subject) -> None:
    await _prepare(s.rt)
    async with await s.rt.spawn(_tree(ignoring="HUP")) as process:
        await _await_start(s.rt)
        await process.terminate()
        same(await process.wait(), 143, "the exit code after SIGTERM")
        await _expect_all_dead(s.rt)


@check("sleep")
async def killing_a_job_kills_its_children(s: Subject) -> None:
    await _prepare(s.rt)
    job = await s.rt.start_job(_tree())
    try:
        await _await_start(s.rt)
    finally:
        await job.kill()
    same((await job.wait()).exit_code, 137, "the exit code of a killed job")
    await _expect_all_dead(s.rt)


@check("sleep")
async def run_returns_while_background_lives_on(s: Subject) -> None:
    await s.rt.write_text("waiter", _WAITER)
    result = await s.rt.shell("sh waiter background & echo hi", timeout=30)
    same(result.stdout, "hi\n", "the output")
    await s.rt.write_text("gate", "")
    failure = "a background process did not survive writing to its output"
    await eventually(partial(exists, s.rt, "background.late"), failure)
