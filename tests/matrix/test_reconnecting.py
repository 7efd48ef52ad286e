"""A sandbox passes from owner to owner, and visitors come and go beside them."""

import asyncio
import dataclasses
import os
import signal

import pytest

import anyruntime as ar
from anyruntime._kit import keys
from anyruntime._kit.reconnecting import ReconnectingRuntime
from anyruntime.testing import CheckFailed
from anyruntime.testing._checks import leaks as leak_checks
from anyruntime.testing._checks import reconnecting as checks

from ..support.reconnecting import (
    LONG,
    as_owner,
    left_running,
    listed,
    on_reconnecting_backends,
    until_ended,
    until_none_is_left,
    watchdogs,
)
from ..support.specs import source_of
from ..support.waiting import (
    allowing_for_load,
    cancel_after,
    exists,
    growing_delays,
    have_ended,
    until,
)

pytestmark = on_reconnecting_backends

BUSY_HARNESS = """
rt = ar.sync.create({spec}, workdir="/tmp/work", user="nobody", env={{"A": "b"}}).start()
# It prints far more than a pipe holds, which nobody is there to read.
script = "until [ -e go ]; do sleep 0.05; done; head -c 5000000 /dev/zero && : > done"
job = rt.start_job(["sh", "-c", script])
print(rt.name)
input()
"""


async def is_orphan(config, name):
    return name in [found.name for found in await ar.gc(config, dry_run=True)]


async def test_another_process_carries_on_after_a_kill(spec, lingering, harness):
    program = harness(BUSY_HARNESS.format(spec=source_of(lingering)))
    name = await program.line()
    await program.kill()
    (found,) = await listed(lingering)
    assert (found.owner_state, found.lingers, await is_orphan(spec, name)) == ("dead", True, False)
    async with await as_owner(spec, name) as rt:
        assert (rt.name, rt.id, rt.config.linger) == (name, found.id, LONG)
        assert (await rt.shell("pwd; id -un; echo $A")).stdout == "/tmp/work\nnobody\nb\n"
        await rt.write_text("go", "")
        await until(lambda: exists(rt, "done"))
        assert not await is_orphan(spec, name)
    await until_none_is_left(lingering)


async def test_a_new_owner_outlasts_the_linger_and_the_first_watchdog(spec, plain, harness):
    """A sibling that nobody claims shows when the linger is over and the watchdog has acted."""
    config = ar.create(plain, linger=allowing_for_load(3)).config
    program = harness(f"""
        both = [ar.sync.create({source_of(config)}).start() for _ in range(2)]
        print(both[0].name)
        input()
    """)
    name = await program.line()
    await program.kill()

    async def only_ours_is_left():
        return [found.name for found in await listed(plain)] == [name]

    async with await as_owner(spec, name) as rt:
        await until(only_ours_is_left)
        assert (await rt.run(["true"])).ok
    await until_none_is_left(plain)


async def test_detach_fails_calls_in_flight_and_spares_their_commands(spec, lingering):
    async with ar.create(lingering) as first:
        waiting = asyncio.create_task(first.shell("echo $$ > a; mv a waiter; exec sleep 600"))
        reader = await first.spawn(["sh", "-c", "cat; : > saw-the-end"])
        terminal = await first.spawn(["sh", "-c", "echo $$; exec sleep 600"], pty=True)
        on_terminal = (await anext(terminal.stdout_text())).strip()
        await until(lambda: exists(first, "waiter"))
        await first.detach()
        await first.detach()
        for call in (waiting, reader.wait(), first.run(["true"])):
            with pytest.raises(ar.SandboxGone, match=r"Use connect\(\)"):
                await call
        assert not await first.alive()
    async with await ar.connect(spec, first.id) as second:
        await until(lambda: exists(second, "saw-the-end"))
        await until(lambda: have_ended(second, on_terminal))
        assert not await have_ended(second, (await second.read_text("waiter")).strip())


async def test_a_command_that_loses_its_input_to_a_leaving_gives_no_result(spec, lingering):
    async with ar.create(lingering) as owner:
        for rt in (await ar.connect(spec, owner.name), owner):
            waiting = [(await rt.spawn(["cat"])).wait() for _ in range(10)]
            outcomes = asyncio.gather(*waiting, return_exceptions=True)
            await rt.detach()
            assert {*map(type, await outcomes)} == {ar.SandboxGone}


async def test_a_record_of_another_version_destroys_nothing(spec, lingering, monkeypatch):
    name, unseal = await left_running(lingering), keys.Secret.unseal
    changes = {
        "of_the_future": lambda old: old | {"options": old["options"] | {"of_the_future": 1}},
        "another version": lambda old: old | {"new_field": 1},
    }
    for cause, change in changes.items():
        with monkeypatch.context() as patch, pytest.raises(ar.Unsupported, match=cause):
            patch.setattr(keys.Secret, "unseal", lambda *args, f=change: f(unseal(*args)))
            await ar.connect(spec, name)
    async with await ar.connect(spec, name) as rt:
        assert rt.is_owner


@pytest.mark.slow("prime")
async def test_one_watchdog_waits_however_many_harnesses_leave(spec, lingering, scratch_root):
    before, name = watchdogs(scratch_root), await left_running(lingering)
    for _ in range(3):
        await (await ar.connect(spec, name)).detach()
    await until(lambda: len(watchdogs(scratch_root) - before) == 1)
    assert "key" not in str([dataclasses.asdict(found) for found in await listed(lingering)])


async def test_without_the_options_a_sandbox_goes_with_its_owner(spec, plain, harness):
    async with ar.create(plain) as rt:
        with pytest.raises(ar.Unsupported, match="has no `linger`"):
            await rt.detach()
        assert await rt.alive()
    program = harness(f"rt = ar.sync.create({source_of(plain)}).start(); print(rt.name); input()")
    async with await ar.connect(spec, name := await program.line()) as visitor:
        assert [found.lingers for found in await listed(plain) if found.name == name] == [False]
        await program.kill()
        await until_ended(visitor)
    await until_none_is_left(plain)


async def test_a_visitor_works_and_leaves_but_decides_nothing(spec, plain):
    async with ar.create(plain, env={"A": "b"}) as owner:
        async with await ar.connect(spec, owner.name.upper()) as visitor:
            assert (owner.is_owner, visitor.is_owner) == (True, False)
            await visitor.shell("echo $A > seen", check=True)
            for call in (
                visitor.set_lifetime(1),
                visitor.set_network("none"),
                visitor.snapshot(),
                visitor.fork(1),
            ):
                with pytest.raises(ar.Unsupported, match="is a visitor"):
                    await call
        await (await ar.connect(spec, owner.name)).detach()
        assert await owner.read_text("seen") == "b\n"
        async with await ar.connect(spec, owner.name) as last:
            await owner.stop()
            await until_ended(last)


@pytest.mark.slow("prime", "docker")
async def test_a_stuck_visitor_does_not_stall_the_owner(spec, plain, harness):
    async with ar.create(plain) as owner:
        program = harness(f"""
            rt = ar.sync.connect({source_of(spec)}, {owner.name!r})
            flood = "until [ -e go ]; do sleep 0.05; done; : > began-$0; exec cat /dev/zero"
            jobs = [rt.start_job(["sh", "-c", flood, str(n)]) for n in range(8)]
            print("ready")
            input()
        """)
        await program.line()
        os.kill(program.pid, signal.SIGSTOP)
        await owner.write_text("go", "")
        await until(lambda: exists(owner, "began-7"))
        result = await owner.run(["head", "-c", "5000000", "/dev/zero"])
        assert len(result.stdout_bytes) == 5_000_000
        await program.kill()
        assert await owner.alive()


async def test_racing_connects_give_one_owner(spec, lingering):
    name = await left_running(lingering)
    everyone = await asyncio.gather(*(ar.connect(spec, name) for _ in range(3)))
    *visitors, owner = sorted(everyone, key=lambda rt: rt.is_owner)
    assert [rt.is_owner for rt in (*visitors, owner)] == [False, False, True]
    await asyncio.gather(*(rt.stop() for rt in visitors))
    assert await owner.alive()
    await owner.stop()
    await until_none_is_left(lingering)


@pytest.mark.slow("prime")
async def test_a_connect_that_is_cancelled_or_refused_destroys_nothing(spec, lingering):
    async with ar.create(lingering) as first:
        first.capabilities -= {ar.Capability.PTY}  # No one option narrows every backend.
        await first.detach()
    with pytest.raises(ar.Unsupported, match="pty"):
        await ar.connect(spec, name := first.name, require={"pty"})
    for delay in growing_delays(factor=1.8):
        if not (task := await cancel_after(delay, ar.connect(spec, name))).cancelled():
            break
    await task.result().detach()
    async with await as_owner(spec, name) as rt:
        assert await rt.alive()


@pytest.mark.slow("prime")
async def test_a_connect_that_is_cancelled_as_it_succeeds_destroys_nothing(
    spec, lingering, monkeypatch
):
    async def connect_and_cancel(self, connect=ReconnectingRuntime._start_or_connect):
        await connect(self)
        connecting.cancel()

    name = await left_running(lingering)
    with monkeypatch.context() as patch:
        patch.setattr(ReconnectingRuntime, "_start_or_connect", connect_and_cancel)
        await asyncio.wait([connecting := asyncio.create_task(ar.connect(spec, name))])
    assert connecting.cancelled()
    async with await as_owner(spec, name) as rt:
        assert await rt.alive()


async def test_an_unknown_name_and_another_version_are_told_why(spec, lingering, monkeypatch):
    with pytest.raises(ar.SandboxGone, match="No sandbox 'nothing' is running"):
        await ar.connect(spec, "nothing")
    with pytest.raises(ar.ConfigError, match="empty"):
        await ar.connect(spec, " ")
    async with ar.create(lingering) as rt:
        monkeypatch.setattr(keys, "guest_version", lambda: "00000000")
        with pytest.raises(ar.Unsupported, match="another version of anyruntime"):
            await ar.connect(spec, rt.name)
        assert await rt.alive()


@pytest.mark.slow("docker")
async def test_the_checks_catch_a_detach_that_destroys(spec, monkeypatch):
    async def forget_to_leave(self, linger):
        pass

    monkeypatch.setattr(ReconnectingRuntime, "_prepare_to_leave", forget_to_leave)
    with pytest.raises(ar.SandboxGone):
        await checks.a_detached_sandbox_passes_to_the_next_owner.run(spec)


@pytest.mark.slow("docker")
async def test_the_options_change_no_other_check(lingering, monkeypatch):
    config = ar.create(lingering, keep_on_error=LONG).config
    async with ar.create(config) as rt:
        await leak_checks.a_killed_harness_leaves_nothing._run_in(rt)
        await leak_checks.gc_takes_a_sandbox_once_its_owner_is_dead._run_in(rt)

    async def fail(*_):
        raise CheckFailed("on purpose")

    monkeypatch.setattr(leak_checks, "_expect_listed", fail)
    with pytest.raises(CheckFailed, match="on purpose"):
        await leak_checks.a_sandbox_is_listed_until_it_stops.run(config)
    await until_none_is_left(config)
