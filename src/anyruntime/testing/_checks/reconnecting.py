"""A sandbox with `linger` passes from one harness to the next, and ends if none comes.

Each check has one sandbox, as a start may be billed. None waits for a `linger` of any length.
"""

from __future__ import annotations

import os
import tempfile
from contextlib import AsyncExitStack

from ..._core.capabilities import Capability
from ..._core.config import RuntimeConfig
from ..._core.errors import SandboxGone, Unsupported
from ..._core.inventory import connect
from ..._core.runtime import Runtime
from ..._core.tasks import uninterrupted
from .._check import Subject, check, eventually, exists, expect, raises, same
from .._harness import Harness, cannot_run_in_a_child
from .leaks import expect_unlisted, find_orphan, lists_nothing, removed_on_failure, wait_while

_NEEDS = [Capability.RECONNECT]
# These outlast a check, and bound the bill if the probe itself is killed.
_LINGERING = {"linger": 180, "lifetime": 600, "idle_timeout": None}
# A guest may learn of its owner's death only from a silence.
_UNTIL_FREE = {"seconds": 120, "pause": 0.1, "growth": 2, "longest": 5}
# It writes its second file only once the first has appeared.
_ANSWER = 'until [ -e "$1.ask" ]; do sleep 0.1 || sleep 1; done; : > "$1.answer"'


def _scratch_path() -> str:
    """The workdir may be read-only, or a folder of the user's."""
    return f"/dev/shm/anyruntime-check-{os.urandom(4).hex()}"


@check(needs=_NEEDS)
async def a_detached_sandbox_passes_to_the_next_owner(s: Subject) -> None:
    """Catches a visitor that destroys, a `detach` that does, and options lost on the way."""
    env, path = {**s.rt.config.env, "ANYRUNTIME_CHECK": "kept"}, _scratch_path()
    first = s.fresh(**_LINGERING, env=env)
    config, name = s.rt.config, first.name
    async with removed_on_failure(config, name):
        async with first:
            await first.write_text(path, "the first's")
            async with await connect(config, first.id) as visitor:
                same(visitor.is_owner, False, "is_owner beside a living owner")
                same(await visitor.read_text(path), "the first's", "a file, to a visitor")
                await raises(Unsupported, visitor.set_lifetime(1), "a visitor's set_lifetime()")
            expect(await first.alive(), "a visitor's stop() ended the sandbox")
            await first.detach()
            await raises(SandboxGone, first.read_text(path), "a read after detach()")
        async with await connect(config, name) as second:
            same(second.is_owner, True, "is_owner after a detach()")
            same(await second.read_text(path), "the first's", "a file, to the next owner")
            same(second.workdir, first.workdir, "the workdir")
            same(second.network_policy, first.network_policy, "the network policy")
            expect(second.config.env == env, "the next owner has other variables")
            await second.set_lifetime(0.5)
            await wait_while(second.alive, "the sandbox outlived its new lifetime")
            error = await raises(SandboxGone, second.read_text(path), "a read past the lifetime")
            same(error.reason, "lifetime", "the reason")
        await expect_unlisted(config, name, "a sandbox is still listed after its lifetime")


@check(needs=_NEEDS)
async def an_unclaimed_sandbox_ends_with_its_linger(s: Subject) -> None:
    """Catches a sandbox that would wait for `gc`."""
    rt = s.fresh(**_LINGERING | {"linger": 1})
    async with removed_on_failure(rt.config, rt.name):
        async with rt:
            await rt.detach()
        await expect_unlisted(rt.config, rt.name, "a sandbox outlived its linger")
        await raises(SandboxGone, connect(rt.config, rt.name), "connect() after the linger")


@check("sleep", needs=_NEEDS, skip_if=cannot_run_in_a_child)
async def another_harness_carries_on_after_a_kill(s: Subject) -> None:
    """Catches a watchdog or a `gc` that takes a lingering sandbox, and jobs that die with it."""
    # Such a backend could neither find the killed harness's sandbox nor let us remove it.
    expect(not lists_nothing(s.rt), "it does not list its sandboxes, so connect() finds none")
    config, path = s.fresh(**_LINGERING).config, _scratch_path()
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        after_the_child = await stack.enter_async_context(AsyncExitStack())
        harness = await Harness.spawn(tempfile.gettempdir())
        stack.push_async_callback(lambda: uninterrupted(harness.stop()))
        name = await harness.start(config, ["sh", "-c", _ANSWER, "sh", path], key_folder=folder)
        await after_the_child.enter_async_context(removed_on_failure(config, name))
        await harness.wait_until_started()
        harness.process.kill()
        await harness.end()
        expect(not await find_orphan(config, name), "gc would take a sandbox that lingers")
        failure = "nobody could become the owner after the harness was killed"
        async with await eventually(lambda: _as_owner(config, name), failure, **_UNTIL_FREE) as rt:
            await rt.write_bytes(f"{path}.ask", b"")
            failure = "a job did not outlive its harness"
            await eventually(lambda: exists(rt, f"{path}.answer"), failure, pause=0.1, growth=1.5)
        await expect_unlisted(config, name, "a sandbox outlived its new owner's stop()")


async def _as_owner(config: RuntimeConfig, name: str) -> Runtime | None:
    rt = await connect(config, name)
    if rt.is_owner:
        return rt
    await rt.stop()
    return None
