"""For tests of sandboxes that outlive their owner, which the usual check for leaks cannot see."""

import os
from contextlib import suppress
from pathlib import Path

import pytest

import anyruntime as ar

from . import leaks
from .specs import on_containers
from .waiting import until

# No test waits this long, so a sandbox that ends has another reason.
LONG = 600

on_reconnecting_backends = on_containers(needs=["reconnect"], with_prime=True)


@pytest.fixture
async def plain(spec, scratch_root):
    """`spec` with a label of this test's own. Whatever has that label is removed afterwards."""
    config = ar.create(spec, labels={"test": os.urandom(6).hex()}).config
    before = watchdogs(scratch_root)
    yield config
    await leaks.removals()
    for found in await listed(config):
        await ar.remove_sandbox(config, found)
    await until(lambda: watchdogs(scratch_root) <= before)


@pytest.fixture
def lingering(plain):
    return ar.create(plain, linger=LONG).config


def watchdogs(scratch_root):
    """Those of this worker and its harnesses. One that waits for a linger is nobody's child."""
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if b"watchdog_main.py" in (process / "cmdline").read_bytes():
                variables = (process / "environ").read_bytes().split(b"\0")
                found |= {process.name} if f"TMPDIR={scratch_root}".encode() in variables else set()
    return found


async def listed(config):
    """The sandboxes of this test, ended ones included."""
    everything = await ar.list_sandboxes(config)
    return [found for found in everything if found.labels.get("test") == config.labels["test"]]


async def until_none_is_left(config):
    async def is_empty():
        return not await listed(config)

    await until(is_empty)


async def until_ended(rt):
    """Return the reason."""

    async def has_ended():
        return not await rt.alive()

    await until(has_ended)
    with pytest.raises(ar.SandboxGone) as caught:
        await rt.run(["true"])
    return caught.value.reason


async def left_running(config, **options):
    """Start a sandbox, let go of it, and return its name."""
    async with ar.create(config, **options) as rt:
        await rt.detach()
    return rt.name


async def as_owner(config, name):
    """A guest may notice only later that its owner has gone."""

    async def attempt():
        rt = await ar.connect(config, name)
        return rt if rt.is_owner else await rt.stop()

    return await until(attempt)
