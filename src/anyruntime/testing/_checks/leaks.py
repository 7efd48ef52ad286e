"""No sandbox outlives its harness unseen: `ls` shows it, a SIGKILL ends it, and `gc` takes it.

The engine or account may hold other people's sandboxes. So `gc` is only ever asked for a dry run,
and a sandbox is removed only by the name of one that the check has started.
"""

from __future__ import annotations

import asyncio
import os
import sys
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from io import FileIO

from ..._channel.process_link import ProcessLink
from ..._core.config import RuntimeConfig
from ..._core.errors import CommandTimeout, Unsupported
from ..._core.events import log
from ..._core.inventory import gc, list_sandboxes, remove_sandbox
from ..._core.owner import NAME_LABEL, SandboxInfo, labelled_as_owned_by
from ..._core.provider import Provider
from ..._core.runtime import Runtime
from ..._core.tasks import on_failure, uninterrupted
from .._check import CheckFailed, Skipped, Subject, check, eventually, expect, same, until_false
from .._harness import Harness, cannot_run_in_a_child

# A backend has this many seconds to show a sandbox in its list, or to get rid of one.
_PATIENCE = 60.0
# The pauses between looks grow, as each may call a remote service.
_PAUSES = {"pause": 0.05, "growth": 1.5, "longest": 2}
# This outlasts the check, so it hides no leak. It bounds the bill for one that cannot be removed.
_LIFETIME = 600
# It holds a named pipe open for as long as it lives, and exits if the pipe is removed.
_HOLD_PIPE = """trap '' HUP; exec 3>"$1"; while [ -p "$1" ]; do sleep 0.05 || sleep 1; done"""


def lists_nothing(rt: Runtime) -> str | None:
    has_provider = rt.provider_class.list_sandboxes is not Provider.list_sandboxes
    if has_provider or type(rt)._list is not Runtime._list:
        return None
    return "it does not list its sandboxes, so what they leave behind cannot be seen"


@check(skip_if=lists_nothing)
async def a_sandbox_is_listed_until_it_stops(s: Subject) -> None:
    """Catches a sandbox that `ls` cannot attribute, and a `stop()` that leaves it behind."""
    labels = {**s.rt.config.labels, "anyruntime-check": "listed"}
    rt = s.fresh(labels=labels)
    async with removed_on_failure(rt.config, rt.name):
        async with rt:
            found = await _expect_listed(rt.config, rt.name)
            # A backend need not keep the config's labels, but must not change them.
            ours = {key: found.labels.get(key, labels.get(key)) for key in (*labels, NAME_LABEL)}
            same(ours, {**labels, NAME_LABEL: rt.name}, "the listed labels")
            same(found.owner, _as_owner(os.getpid()), "the listed owner")
            same(found.owner_state, "alive", "the state of the listed owner")
        await expect_unlisted(rt.config, rt.name, "a stopped sandbox is still listed")


@check("sleep", skip_if=cannot_run_in_a_child)
async def a_killed_harness_leaves_nothing(s: Subject) -> None:
    """Catches clean-up that rests on `finally`, on `atexit` or on a signal handler.

    The sandbox is watched in the backend's list. If it shares this machine's files, one of its
    processes is watched too. Where neither is possible, no harness is killed.
    """
    config = s.fresh(lifetime=_LIFETIME, idle_timeout=None).config
    is_listed = not lists_nothing(s.rt)
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        os.mkfifo(path := os.path.join(folder, "pipe"))
        pipe = stack.enter_context(FileIO(os.open(path, os.O_RDONLY | os.O_NONBLOCK)))
        is_local = await _can_write_to(s.rt, path) and bool(pipe.read(1))
        if not (is_listed or is_local):
            raise Skipped(lists_nothing(s.rt))
        job = ["sh", "-c", _HOLD_PIPE, "sh", path] if is_local else ["sleep", str(_LIFETIME)]

        async def job_runs() -> bool:
            return pipe.read(1) is None  # A pipe that nobody holds reads as ended.

        # A leftover is looked for only after the child has had its chance to stop it.
        after_the_child = await stack.enter_async_context(AsyncExitStack())
        # A backend that lists its sandboxes may keep their records in the temporary folder.
        harness = await Harness.spawn(tempfile.gettempdir() if is_listed else folder)
        stack.push_async_callback(lambda: uninterrupted(harness.stop()))
        name = await harness.start(config, job, key_folder=folder)
        await after_the_child.enter_async_context(removed_on_failure(config, name))
        await harness.wait_until_started()
        if is_local:
            await eventually(job_runs, "the sandbox's command never started")
        if is_listed:
            found = await _expect_listed(config, name)
            same(found.owner, _as_owner(harness.process.pid), "the listed owner")
        harness.process.kill()
        await harness.end()
        if is_local:
            await wait_while(job_runs, "a command outlived its killed harness")
        if is_listed:
            await expect_unlisted(config, name, "a sandbox outlived its killed harness")


@check(skip_if=lists_nothing)
async def gc_takes_a_sandbox_once_its_owner_is_dead(s: Subject) -> None:
    """Catches a wrong owner label, a list that hides orphans, and a removal that does nothing.

    A sound backend leaves no orphan to try `gc` on. So this process holds a sandbox that is
    labelled as an idle child's, and then ends that child.
    """
    rt = s.fresh(lifetime=_LIFETIME, idle_timeout=None)
    config, name = rt.config, rt.name
    async with removed_on_failure(config, name), AsyncExitStack() as stack:
        owner = await ProcessLink.open([sys.executable, "-I", "-c", "open(0).read()"])
        stack.push_async_callback(lambda: uninterrupted(owner.end()))
        with labelled_as_owned_by(owner.process.pid, name):
            await stack.enter_async_context(rt)
        if (await _expect_listed(config, name)).owner == _as_owner(os.getpid()):
            raise Skipped("its labels do not come from owner_labels(self.name) during the start")
        expect(not await find_orphan(config, name), "gc would take a living owner's sandbox")
        await owner.end()
        if not (orphan := await find_orphan(config, name)):
            failure = "gc would not take a dead owner's sandbox"
            expect(not await _find(config, name), failure)
            await wait_while(rt.alive, failure)
            raise Skipped("something else removed the dead owner's sandbox first")
        try:
            await remove_sandbox(config, orphan)
        except Unsupported as error:
            raise CheckFailed("it lists its sandboxes, but gc cannot remove them") from error
        await wait_while(rt.alive, "a sandbox that gc removed is still alive")
        await expect_unlisted(config, name, "a sandbox that gc removed is still listed")


def _as_owner(pid: int) -> str:
    return f"{pid}@{os.uname().nodename}"


async def _can_write_to(rt: Runtime, pipe: str) -> bool:
    with suppress(CommandTimeout):
        return (await rt.run(["sh", "-c", '[ -p "$1" ] && echo >"$1"', "sh", pipe], timeout=30)).ok
    return False


async def _find(config: RuntimeConfig, name: str) -> SandboxInfo | None:
    return next((found for found in await list_sandboxes(config) if found.name == name), None)


async def find_orphan(config: RuntimeConfig, name: str) -> SandboxInfo | None:
    return next((found for found in await gc(config, dry_run=True) if found.name == name), None)


async def wait_while(condition: Callable[[], Awaitable[object]], failure: str) -> None:
    await until_false(condition, failure, seconds=_PATIENCE, **_PAUSES)


async def _expect_listed(config: RuntimeConfig, name: str) -> SandboxInfo:
    failure = "a running sandbox is not listed"
    return await eventually(partial(_find, config, name), failure, seconds=_PATIENCE, **_PAUSES)


async def expect_unlisted(config: RuntimeConfig, name: str, failure: str) -> None:
    await wait_while(partial(_find, config, name), failure)


def removed_on_failure(config: RuntimeConfig, name: str) -> on_failure:
    """Remove the sandbox if the block fails. An error is logged, so that it hides no failure."""

    async def remove() -> None:
        try:
            async with asyncio.timeout(config.start_timeout):
                if found := await _find(config, name):
                    await remove_sandbox(config, found)
        except Exception as error:
            log.warning("A check may have left sandbox %s behind: %r", name, error)

    return on_failure(lambda: uninterrupted(remove()))
