"""When a sandbox that has no owner ends: `linger`, `keep_on_error` and the lifetime."""

import asyncio
import gc

import pytest

import anyruntime as ar
from anyruntime._cli.options import configure, parse_overrides
from anyruntime._core.keeping import is_worth_debugging, way_to

from ..support.reconnecting import (
    LONG,
    as_owner,
    left_running,
    listed,
    on_reconnecting_backends,
    until_ended,
    until_none_is_left,
)
from ..support.specs import source_of
from ..support.waiting import allowing_for_load


@on_reconnecting_backends
@pytest.mark.parametrize("option", [{"linger": 0.5}, {"keep_on_error": LONG}], ids=str)
async def test_what_a_killed_harness_leaves_goes_with_no_gc(plain, harness, option):
    config = ar.create(plain, **option).config
    program = harness(f"rt = ar.sync.create({source_of(config)}).start(); print(rt.name); input()")
    assert [await program.line()] == [found.name for found in await listed(plain)]
    await program.kill()
    await until_none_is_left(plain)


@on_reconnecting_backends
async def test_a_detached_sandbox_goes_while_its_starter_lives_and_a_visitor_stays(spec, plain):
    async with ar.create(plain, linger=0.5) as rt, await ar.connect(spec, rt.name) as visitor:
        await visitor.start_job(["sleep", "600"])
        await rt.detach()
        await until_ended(visitor)
    await until_none_is_left(plain)


@on_reconnecting_backends
async def test_the_lifetime_ends_a_lingering_sandbox(lingering):
    async with ar.create(lingering) as rt:
        await rt.set_lifetime(allowing_for_load(1))
        await rt.detach()
    await until_none_is_left(lingering)


@on_reconnecting_backends
async def test_the_idle_timeout_counts_only_under_an_owner(spec, lingering):
    seconds = allowing_for_load(1)
    name = await left_running(lingering, idle_timeout=seconds)
    await asyncio.sleep(seconds + 0.3)
    async with await ar.connect(spec, name) as rt:
        assert await until_ended(rt) == "idle"


@on_reconnecting_backends
async def test_a_lifetime_is_made_longer_and_shorter(plain, monkeypatch):
    monkeypatch.setattr("anyruntime._channel.runtime._LIFETIME_GRACE", 0.1)
    seconds = allowing_for_load(1)
    async with ar.create(plain, lifetime=seconds) as rt:
        await rt.set_lifetime("1h")
        await asyncio.sleep(seconds + 0.3)
        for bad in (0, None, -1, "soon"):
            with pytest.raises(ar.ConfigError):
                await rt.set_lifetime(bad)
        assert await rt.alive()
        await rt.set_lifetime("100ms")
        assert await until_ended(rt) == "lifetime"


@on_reconnecting_backends
async def test_a_dropped_runtime_lingers(spec, lingering):
    rt = await ar.create(lingering).start()
    name = rt.name
    with pytest.warns(ResourceWarning, match="left to linger"):
        del rt
        gc.collect()
        await asyncio.sleep(0)
    async with await as_owner(spec, name) as rt:
        assert await rt.alive()


@on_reconnecting_backends
@pytest.mark.slow("prime")
async def test_the_end_of_a_loop_destroys_nothing_under_the_next_owner(spec, lingering, harness):
    program = harness(f"""
        async def use(rt):
            async with rt:
                await asyncio.sleep(600)
        async def main():
            global task
            both = [await ar.create({source_of(lingering)}).start() for _ in range(2)]
            task = asyncio.create_task(use(both[1]))
            await asyncio.sleep(0)
            return both
        async def take_back(name):
            async with await ar.connect({source_of(spec)}, name) as rt:
                return rt.is_owner
        rt, used = asyncio.run(main())
        print(asyncio.run(take_back(used.name)))
        print(rt.name)
        input()
        asyncio.run(rt.stop())
    """)
    assert await program.line() == "True"
    async with await as_owner(spec, await program.line()) as rt:
        program.process.stdin.write("\n")
        program.process.stdin.flush()
        assert await program.wait() == 0
        assert (await rt.run(["true"])).ok, "the former owner has destroyed it"
    await until_none_is_left(lingering)


@on_reconnecting_backends
@pytest.mark.parametrize("is_group", [False, True], ids=["error", "group"])
@pytest.mark.slow("prime")
async def test_a_failed_block_keeps_its_sandbox_and_says_how_to_enter(
    spec, plain, caplog, is_group
):
    error = ExceptionGroup("several", [KeyError()]) if is_group else KeyError()
    with pytest.raises(type(error)) as caught:
        async with ar.create(plain, keep_on_error="10m") as rt:
            await rt.write_text("evidence", "here")
            raise error
    (note,) = caught.value.__notes__
    assert (
        f"kept for up to 600 s (`keep_on_error`). Enter it with `runtime attach {rt.name}" in note
    )
    assert note in caplog.messages
    await (await ar.connect(spec, rt.name)).detach()
    async with await ar.connect(spec, rt.name) as again:
        assert (again.is_owner, await again.read_text("evidence")) == (True, "here")
    await until_none_is_left(plain)


@pytest.mark.parametrize(
    ("config", "billed", "words"),
    [
        (ar.DockerConfig(start_timeout=5, docker_host=None), False, ""),
        (
            ar.DockerConfig(docker_host="ssh://a:pw@b:2"),
            False,
            "--on docker --set docker_host=ssh://a@b:2",
        ),
        (ar.PrimeConfig(api_key="secret", team_id="t"), True, "--on prime --set team_id=t"),
        (ar.DockerConfig(docker_host="a:pw@b:2"), False, "--on docker --set docker_host=a@b:2"),
    ],
    ids=["local", "remote", "billed", "no_scheme"],
)
def test_the_way_to_a_kept_sandbox_is_whole_and_holds_no_secret(config, billed, words):
    assert way_to(config, billed) == words.split()


@pytest.mark.parametrize(
    "config",
    [
        ar.DockerConfig(docker_host="unix:///run/a:b@c/docker.sock"),
        *(ar.KubernetesConfig(context=name) for name in ("oidc:al@prod", "[prod] é", '"a\\b')),
    ],
)
def test_the_command_line_reads_the_way_to_a_kept_sandbox_back(config):
    _, backend, _, setting = way_to(config, billed=True)
    assert configure(backend, parse_overrides(None, [setting])) == config


@on_reconnecting_backends
@pytest.mark.slow("prime", "docker")
async def test_a_heartbeat_does_not_shorten_how_long_a_failed_block_is_kept(spec, plain):
    async def beat():
        while True:
            await rt.set_lifetime(LONG)

    with pytest.raises(KeyError):
        async with ar.create(plain, linger=LONG / 2, keep_on_error=LONG) as rt:
            beats = asyncio.gather(*(beat() for _ in range(4)), return_exceptions=True)
            await rt.run(["true"])
            raise KeyError
    assert {*map(type, await beats)} == {ar.SandboxGone}
    async with await ar.connect(spec, rt.name) as kept:
        assert kept.config.linger == LONG


@on_reconnecting_backends
@pytest.mark.slow("prime", "docker")
async def test_a_cancelled_block_keeps_nothing(plain):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as deadline, ar.create(plain, keep_on_error=LONG) as rt:
            assert [found.name for found in await listed(plain)] == [rt.name]
            deadline.reschedule(0)
            await rt.run(["sleep", "600"])
    await until_none_is_left(plain)


@on_reconnecting_backends
@pytest.mark.slow("prime", "docker")
async def test_the_blocking_api_keeps_after_an_error_and_not_after_an_interrupt(spec, plain):
    def fail_twice():
        with pytest.raises(KeyError), ar.sync.create(plain, keep_on_error=LONG) as rt:
            raise KeyError
        with pytest.raises(KeyboardInterrupt), ar.sync.connect(spec, rt.name) as again:
            assert again.is_owner
            again.set_lifetime("1h")
            raise KeyboardInterrupt

    await asyncio.to_thread(fail_twice)
    await until_none_is_left(plain)


@on_reconnecting_backends
async def test_a_kept_sandbox_ends_by_itself(plain):
    with pytest.raises(KeyError) as caught:
        async with ar.create(plain, keep_on_error=0.5):
            raise KeyError
    assert "is kept" in caught.value.__notes__[0]
    await until_none_is_left(plain)


def test_only_a_group_with_a_real_error_is_worth_debugging():
    interrupts = [asyncio.CancelledError(), KeyboardInterrupt(), SystemExit(1)]
    assert not any(map(is_worth_debugging, [None, *interrupts, BaseExceptionGroup("", interrupts)]))
    assert is_worth_debugging(BaseExceptionGroup("", [*interrupts, KeyError()]))
