"""Waiting for events. On a busy machine, any fixed time is sometimes too short."""

import asyncio
import inspect
import os
import time
from contextlib import asynccontextmanager
from unittest import mock

import pytest

import anyruntime as ar


async def until(condition, seconds=90):
    """Return the first true value of `condition()`, which may be a coroutine."""
    give_up_at = time.monotonic() + seconds
    while True:
        value = condition()
        if value := (await value if inspect.isawaitable(value) else value):
            return value
        assert time.monotonic() < give_up_at, f"still not so after {seconds} s"
        await asyncio.sleep(0.02)


async def exists(rt, path):
    return (await rt.run(["test", "-e", path])).ok


async def have_ended(rt, *pids):
    """Whether none of these processes runs in the sandbox. It needs no more than sh."""
    assert pids
    if not await exists(rt, "/proc/self"):
        states = await rt.run(["ps", "-o", "stat=", "-p", ",".join(pids)])
    else:
        script = "for pid; do read a b state c < /proc/$pid/stat && echo $state; done"
        states = await rt.run(["sh", "-c", script, "sh", *pids])
    return all(state.startswith("Z") for state in states.stdout.split())


async def started(rt, script):
    """A task that runs the script, returned once the script is running."""
    task = asyncio.create_task(rt.shell(f": > running; {script}"))
    await until(lambda: exists(rt, "running"))
    return task


def allowing_for_load(seconds):
    """For a test of a deadline or a promised time, which can be kept only by getting a core.

    `seconds` must be enough with two busy processes for each core, as the tests themselves cause.
    """
    return seconds * max(1, os.getloadavg()[0] / (2 * os.cpu_count()))


def growing_deadlines(first):
    """For a deadline that must pass only after the work has begun: try each until it has."""
    yield from (first * 3**power for power in range(5))
    pytest.fail("the work never began before its deadline")


async def timed_out_after_output(call, first=0.3):
    """The CommandTimeout of `call(seconds)`, from a try in which the command had time to print."""
    for seconds in growing_deadlines(first):
        with pytest.raises(ar.CommandTimeout) as caught:
            await call(seconds)
        if caught.value.result.stdout:
            break
    return caught.value


def growing_delays(factor=1.3):
    """Moments at which to cancel some work, from 0 on. Go on until the work ends before one.

    So all of the work is covered however long it takes, with the most tries at its beginning,
    where its steps are closest together.
    """
    delay = 0
    while True:
        yield delay
        delay = max(delay + 0.002, delay * factor)


async def cancel_after(delay, work, repeatedly=False):
    """Returns the task of `work` once it is done. It is not cancelled if it ended in time."""
    task = asyncio.create_task(work)
    await asyncio.wait([task], timeout=delay)
    while task.cancel() and repeatedly:
        await asyncio.sleep(0.002)
    await asyncio.wait([task])
    return task


@asynccontextmanager
async def impatient(rt, seconds):
    """Shortens the guest's `response_timeout` for a block, so that its start is not hurried."""
    project = getattr(rt, "_compose_project", None)
    channel = await (rt._compose_main if project else rt)._current_channel()
    with mock.patch.object(channel, "response_timeout", seconds):
        if channel._tick_handle:
            channel._tick_handle.cancel()
            channel._schedule_tick()
        yield
