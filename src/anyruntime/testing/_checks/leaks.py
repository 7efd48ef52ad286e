"""No sandbox outlives its harness unseen: `ls` shows it, a SIGKILL ends it, and `gc` takes it.

The engine or account may hold other people's sandboxes. So `gc` is only ever asked for a dry run,
and a sandbox is removed only by the name of one that the check has started.
"""

from __future__ import annotations

import asyncio
import logging
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import TypeVar

from ..._core.config import RuntimeConfig
from ..._core.errors import CommandTimeout, Unsupported
from ..._core.inventory import gc, list_sandboxes, remove_sandbox
from ..._core.owner import SandboxInfo
from ..._core.provider import Provider
from ..._core.runtime import Runtime
from ..._core.tasks import uninterrupted
from .._check import CheckFailed, Skipped, Subject, check, eventually, expect, same
from .._harness import Harness, cannot_run_in_a_child, child_harness

T = TypeVar("T")

_log = logging.getLogger("anyruntime")

# How long a backend has to show a sandbox in its list, or to get rid of one.
_PATIENCE = 60.0
# This outlasts the check, so it hides no leak. It bounds the bill for one that cannot be removed.
_LIFETIME = 600
# It holds a named pipe open for as long as it lives, and exits if the pipe is removed.
_HOLD_PIPE = """trap '' HUP; exec 3>"$1"; while [ -p "$1" ]; do sleep 0.05 || sleep 1; done"""


def _lists_sandboxes(rt: Runtime) -> bool:
    """Return whether the backend has a way to list its sandboxes."""
    has_provider = rt.provider_class.list_sandboxes is not Provider.list_sandboxes
    return has_provider or type(rt)._list is not Runtime._list


def _lists_nothing(rt: Runtime) -> str | None:
    if _lists_sandboxes(rt):
        return None
    return "it does not list its sandboxes, so what they leave behind cannot be seen"


@check(skip_if=[_lists_nothing])
async def a_sandbox_is_listed_until_it_stops(s: Subject) -> None:
    """Catches a sandbox that `ls` cannot attribute, and a `stop()` that leaves it behind."""
    labels = {**s.rt.config.labels, "anyruntime-check": "listed"}
    rt = s.fresh(labels=labels)
    try:
        async with rt:
            found = await _wait_until_listed(rt.config, rt.name)
            same({key: found.labels.get(key) for key in labels}, labels, "the listed labels")
            same(found.owner, f"{os.getpid()}@{os.uname().nodename}", "the listed owner")
            same(found.owner_state, "alive", "the state of the listed owner")
        await _expect_unlisted(rt.config, rt.name, "a stopped sandbox is still listed")
    except BaseException:
        await uninterrupted(_remove_leftover(rt.config, rt.name))
        raise


@check("sleep", skip_if=[cannot_run_in_a_child])
async def a_killed_harness_leaves_nothing(s: Subject) -> None:
    """Catches clean-up that rests on `finally`, on `atexit` or on a signal handler.

    The sandbox is watched in the backend's list. If it shares this machine's files, one of its
    processes is watched too. Where neither is possible, no harness is killed.
    """
    config = s.fresh(lifetime=_LIFETIME, idle_timeout=None).config
    is_listed = _lists_sandboxes(s.rt)
    with _named_pipe() as pipe:
        is_local = await pipe.is_reachable_from(s.rt)
        if not (is_listed or is_local):
            raise Skipped(_lists_nothing(s.rt))
        job = ["sh", "-c", _HOLD_PIPE, "sh", pipe.path] if is_local else ["sleep", str(_LIFETIME)]
        async with _second_harness(config, is_listed) as harness:
            await harness.start(config, job)
            if is_local:
                await eventually(pipe.is_held, "the sandbox's command never started")
            if is_listed:
                await _wait_until_listed(config, harness.sandbox_name)
            await harness.kill()
            if is_local:
                await _wait_until(pipe.is_free, "a command outlived its killed harness")
            if is_listed:
                failure = "a sandbox outlived its killed harness"
                await _expect_unlisted(config, harness.sandbox_name, failure)


@check(skip_if=[_lists_nothing, cannot_run_in_a_child])
async def gc_takes_a_sandbox_once_its_owner_is_dead(s: Subject) -> None:
    """Catches a wrong owner label, a list that hides orphans, and a removal that does nothing.

    A sound backend leaves no orphan to try `gc` on. So one child process holds a sandbox that is
    labelled as another's, and that other is killed.
    """
    config = s.fresh(lifetime=_LIFETIME, idle_timeout=None).config
    async with child_harness() as owner, _second_harness(config, is_listed=True) as holder:
        await holder.start(config, owner_label=await owner.owner_label())
        name = holder.sandbox_name
        await _wait_until_listed(config, name)
        expect(not await _find_orphan(config, name), "gc would take a living owner's sandbox")
        await owner.kill()
        is_dead = partial(_is_dead, holder)
        if not (orphan := await _find_orphan(config, name)):
            failure = "gc would not take a dead owner's sandbox"
            expect(not await _find(config, name), failure)
            await _wait_until(is_dead, failure)
            raise Skipped("something else removed the dead owner's sandbox first")
        try:
            await remove_sandbox(config, orphan)
        except Unsupported as error:
            raise CheckFailed("it lists its sandboxes, but gc cannot remove them") from error
        await _wait_until(is_dead, "a sandbox that gc removed is still alive")
        await _expect_unlisted(config, name, "a sandbox that gc removed is still listed")


async def _is_dead(harness: Harness) -> bool:
    return not await harness.sandbox_is_alive()


async def _find(config: RuntimeConfig, name: str | None) -> SandboxInfo | None:
    return next((found for found in await list_sandboxes(config) if found.name == name), None)


async def _find_orphan(config: RuntimeConfig, name: str | None) -> SandboxInfo | None:
    return next((found for found in await gc(config, dry_run=True) if found.name == name), None)


async def _wait_until(condition: Callable[[], Awaitable[T | None]], failure: str) -> T:
    """Return the condition's first true value. The pauses grow, as it may call a remote service."""
    clock = asyncio.get_running_loop().time
    give_up_at, pause = clock() + _PATIENCE, 0.05
    while not (value := await condition()):
        expect(clock() < give_up_at, failure)
        await asyncio.sleep(pause)
        pause = min(pause * 1.5, 2.0)
    return value


async def _wait_until_listed(config: RuntimeConfig, name: str | None) -> SandboxInfo:
    return await _wait_until(partial(_find, config, name), "a running sandbox is not listed")


async def _expect_unlisted(config: RuntimeConfig, name: str | None, failure: str) -> None:
    async def is_unlisted() -> bool:
        return not await _find(config, name)

    await _wait_until(is_unlisted, failure)


async def _remove_leftover(config: RuntimeConfig, name: str | None) -> None:
    """Remove what a failed check has left. An error is logged, so that it hides no failure."""
    try:
        async with asyncio.timeout(config.start_timeout):
            if name and (found := await _find(config, name)):
                await remove_sandbox(config, found)
    except Exception as error:
        _log.warning("A check may have left sandbox %s behind: %r", name, error)


@asynccontextmanager
async def _second_harness(config: RuntimeConfig, is_listed: bool) -> AsyncIterator[Harness]:
    """Run a child process for the block, and remove its sandbox if the block fails."""
    harness = None
    try:
        async with child_harness(own_temp_folder=not is_listed) as harness:
            yield harness
    except BaseException:
        if harness:
            await uninterrupted(_remove_leftover(config, harness.sandbox_name))
        raise


class _NamedPipe:
    """The reading end of a named pipe, which tells whether any process has it open to write."""

    def __init__(self, path: str, descriptor: int) -> None:
        self.path, self._descriptor = path, descriptor

    async def is_reachable_from(self, rt: Runtime) -> bool:
        with suppress(CommandTimeout, BlockingIOError):
            await rt.run(["sh", "-c", '[ -p "$1" ] && echo >"$1"', "sh", self.path], timeout=30)
            return bool(os.read(self._descriptor, 1))
        return False

    async def is_held(self) -> bool:
        try:
            os.read(self._descriptor, 1)
        except BlockingIOError:
            return True
        return False

    async def is_free(self) -> bool:
        return not await self.is_held()


@contextmanager
def _named_pipe() -> Iterator[_NamedPipe]:
    with tempfile.TemporaryDirectory() as folder:
        os.mkfifo(path := os.path.join(folder, "pipe"))
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            yield _NamedPipe(path, descriptor)
        finally:
            os.close(descriptor)
