"""A sandbox that has ended says so, and why."""

from __future__ import annotations

import asyncio
from contextlib import suppress

from ..._core.errors import ConfigError, SandboxGone, Unsupported
from ..._core.inventory import list_sandboxes, remove_sandbox
from ..._core.runtime import Runtime
from .._check import Subject, check, expect, raises, same, until_false


async def _expect_gone(rt: Runtime, reason: str) -> None:
    await until_false(rt.alive, "the sandbox is still alive")
    error = await raises(SandboxGone, rt.run(["true"]), "a command in an ended sandbox")
    same(error.reason, reason, "the reason")
    await raises(SandboxGone, rt.read_bytes("f"), "a read in an ended sandbox")
    await rt.stop()


@check()
async def stop_is_final_and_repeatable(s: Subject) -> None:
    rt = s.fresh()
    same(await rt.alive(), False, "alive() before start")
    async with rt:
        same(await rt.alive(), True, "alive() while running")
    await _expect_gone(rt, "stopped")


@check("sleep")
async def stop_fails_commands_in_flight(s: Subject) -> None:
    async with s.fresh() as rt:
        process = await rt.spawn(["sleep", "60"])
        job = await rt.start_job(["sleep", "60"])
    for waiting in (process.wait, job.wait, job.poll):
        error = await raises(SandboxGone, waiting(), "waiting for a command in a stopped sandbox")
        same(error.reason, "stopped", "the reason")


@check()
async def a_shared_start_outlives_one_caller_but_not_a_removal(s: Subject) -> None:
    """One sandbox serves both cases, as a start may be billed."""
    rt = s.fresh()
    quitter = asyncio.create_task(rt.start())
    asyncio.get_running_loop().call_soon(quitter.cancel)
    async with rt:
        await asyncio.wait([quitter])
        expect(quitter.cancelled(), "a start that was cancelled returned")
        same(await rt.alive(), True, "alive() after another caller's start was cancelled")
        with suppress(Unsupported):  # A backend need not list or remove its sandboxes.
            for found in await list_sandboxes(rt.config):
                if found.name == rt.name:
                    await remove_sandbox(rt.config, found)
                    await until_false(rt.alive, "a removed sandbox is still alive")


@check("rm")
async def mistakes_of_an_agent_spare_the_sandbox(s: Subject) -> None:
    """A scorer tells these from faults of the host by their types."""
    await raises(ConfigError, s.rt.shell("echo \0"), "a script with a NUL")
    await s.rt.write_bytes("work/f", b"")
    await s.rt.run(["rm", "-r", "work"], check=True)
    await raises(FileNotFoundError, s.rt.shell("true", cwd="work"), "a command in a deleted folder")
    expect((await s.rt.shell("true")).ok, "the next command failed")


@check("sleep")
async def lifetime_ends_a_busy_sandbox(s: Subject) -> None:
    async with s.fresh(lifetime=1, idle_timeout=None) as rt:
        error = await raises(SandboxGone, rt.run(["sleep", "60"]), "outliving the lifetime")
        same(error.reason, "lifetime", "the reason")
        await _expect_gone(rt, "lifetime")


@check("sleep")
async def idle_timeout_spares_commands_and_jobs(s: Subject) -> None:
    async with s.fresh(idle_timeout=1.5) as rt:
        job = await rt.start_job(["sleep", "2"])
        await asyncio.sleep(1.8)
        expect((await job.wait()).ok, "a job longer than the idle timeout failed")
        expect((await rt.run(["sleep", "2"])).ok, "a command longer than the idle timeout failed")
        await _expect_gone(rt, "idle")


@check()
async def equal_names_do_not_clash(s: Subject) -> None:
    async with s.fresh(name="Org/task_") as first, s.fresh(name="Org/task_") as second:
        expect(first.id != second.id, "two sandboxes have one id")
        expect(await first.alive() and await second.alive(), "one of the two is not alive")
