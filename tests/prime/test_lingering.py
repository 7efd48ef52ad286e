"""What the platform itself holds for a sandbox that outlives its harness."""

from contextlib import asynccontextmanager

import pytest

import anyruntime as ar

from ..support.reconnecting import LONG, as_owner, left_running
from ..support.specs import PRIME, source_of
from ..support.waiting import allowing_for_load, until

pytestmark = [
    pytest.mark.parametrize("spec", [PRIME], ids=["prime"]),
    pytest.mark.usefixtures("prime"),
]


async def test_the_policy_stays_and_a_public_port_closes(prime, spec, lingering, harness):
    program = harness(f"""
        rt = ar.sync.create({source_of(lingering)}).start()
        rt.set_network(ar.Network(allow=["good.test"]))
        port = rt.expose(80, public=True)
        print(rt.name)
        input()
    """)
    name = await program.line()
    async with await ar.connect(spec, name) as visitor:
        with pytest.raises(ar.Unsupported, match="is a visitor"):
            await visitor.expose(81, public=True)
    assert len(prime.networks()) == 1
    await program.kill()
    await until(lambda: not prime.networks())
    assert prime.sandboxes()[0]["policy"]["allowlist"] == ["good.test"]
    async with await as_owner(spec, name) as rt:
        assert rt.network_policy == ar.Network(allow=["good.test"])
        assert prime.sandboxes()[0]["policy"]["allowlist"] == ["good.test"]
        await rt.set_network("none")
        assert prime.sandboxes()[0]["policy"]["allowlist"] == []


async def test_the_platform_ends_what_no_watchdog_is_left_for(prime, spec, plain, harness):
    config = ar.create(plain, linger=LONG, idle_timeout=60).config
    program = harness(f"""
        import anyruntime._kit.hosted
        anyruntime._kit.hosted._QUIET = 0.2
        rt = ar.sync.create({source_of(config)}).start()
        print(rt.name)
        input()
    """)
    await program.line()
    await until(lambda: not prime.sandboxes()[0]["streams"])
    await program.kill(helpers_too=True)
    prime.advance(LONG)
    assert (len(prime.sandboxes()), await ar.gc(spec)) == (1, [])
    prime.advance(200)
    assert prime.sandboxes() == []


async def test_a_new_lifetime_is_the_platforms_too(prime, spec):
    async with ar.create(spec, lifetime="10m") as rt:
        prime.advance(500)
        await rt.set_lifetime("1h")
        prime.advance(1000)
        assert (await rt.run(["true"])).ok
        prime.inject("set_timeout", 400)
        with pytest.raises(ar.BackendUnavailable, match="could not change the lifetime"):
            await rt.set_lifetime(0.01)
        assert (await rt.run(["sleep", "0.1"])).ok
        prime.advance(3600)
        with pytest.raises(ar.SandboxGone) as caught:
            await rt.run(["true"])
        assert caught.value.reason == "lifetime"


async def orphan_of(harness, config, script=":"):
    """Return the name of a sandbox whose harness and watchdog were killed after `script`."""
    program = harness(f"""
        rt = ar.sync.create({source_of(config)}).start()
        rt.shell({script!r}, check=True)
        print(rt.name)
        input()
    """)
    name = await program.line()
    await program.kill(helpers_too=True)
    return name


@pytest.mark.parametrize(
    ("option", "script"),
    [
        ("keep_on_error", ":"),
        ("linger", "rm -r /var/lib/.anyruntime"),
        ("linger", "rm -r /var/lib"),
    ],
    ids=["guest_ends", "no_way_in", "no_var_lib"],
)
async def test_gc_takes_one_that_prime_would_never_end(spec, plain, harness, option, script):
    config = ar.create(plain, **{option: "2d"}, idle_timeout=None).config
    name = await orphan_of(harness, config, script)
    assert [found.name for found in await ar.gc(spec)] == [name]


async def test_gc_takes_no_failure_for_the_end_of_a_guest(prime, spec, plain, harness, derive):
    config = ar.create(plain, image=derive("USER nobody"), workdir="/tmp", linger="2d").config
    async with await as_owner(spec, await orphan_of(harness, config)) as rt:
        prime.inject("start", 502, skip=1, times=3, match="anyruntime-survey")  # Those as root.
        assert await ar.gc(spec) == []
        assert sum(bool(request["fault"]) for request in prime.requests("start")) == 3
        # The loader then exits with 127, as it does when memory is short.
        await rt.shell("cd /var/lib/.anyruntime && mv bin hidden", user="root", check=True)
        assert await ar.gc(spec) == []


async def test_a_guest_that_began_without_root_is_found(prime, spec, plain, harness, derive):
    config = ar.create(plain, image=derive("USER nobody"), workdir="/tmp", linger="2d").config
    prime.inject("start", 502, times=3, match="anyruntime-root-guest")
    name = await orphan_of(harness, config)
    assert await ar.gc(spec) == []
    async with await as_owner(spec, name) as rt:
        assert "user_switching" not in rt.capabilities


async def test_a_guest_without_root_is_found_though_it_cannot_look(prime, spec, plain, derive):
    options = {"image": derive("USER nobody"), "workdir": "/tmp", "linger": "2d"}
    prime.inject("start", 502, times=3, match="anyruntime-root-guest")
    async with ar.create(plain, **options) as first:
        client = first._driver.sandbox.client
        closed = await client.execute_command(first.id, "chmod 700 /var/lib", user="root")
        assert closed.exit_code == 0
        await first.detach()
    prime.inject("start", 502, skip=1, times=3, match="anyruntime-root-guest")
    async with await ar.connect(spec, first.name) as rt:
        assert "user_switching" not in rt.capabilities


async def test_gc_takes_no_silence_of_bash_for_an_answer(prime, spec, plain, harness, monkeypatch):
    await orphan_of(harness, ar.create(plain, linger="2d").config)
    monkeypatch.setattr("anyruntime.backends.prime._driver.WHO", "exit 137")
    assert (await ar.gc(spec), len(prime.sandboxes())) == ([], 1)


@pytest.mark.parametrize("closed", ["/var/lib", "/var"])
async def test_a_root_guest_that_the_default_user_cannot_see_is_found(
    prime, spec, plain, derive, closed
):
    options = {"image": derive("USER nobody"), "workdir": "/tmp", "linger": "2d"}
    async with ar.create(plain, **options) as first:
        await first.run(["chmod", "700", closed], user="root", check=True)
        await first.detach()
    prime.inject("start", 502, skip=1, times=3, match="anyruntime-root-guest")
    with pytest.raises(ar.SandboxUnreachable, match="Bad Gateway"):
        await ar.connect(spec, first.name)
    async with await as_owner(spec, first.name) as rt:
        assert (await rt.run(["id", "-u"], user="root")).stdout == "0\n"


async def test_a_quiet_sandbox_with_no_way_back_is_not_let_go_of(lingering):
    async with ar.create(lingering, response_timeout=allowing_for_load(2)) as rt:
        await rt.shell("rm -r /var/lib/.anyruntime", check=True)
        await until(lambda: rt._link._is_parked)
        with pytest.raises(ar.Unsupported, match="Nobody could connect"):
            await rt.detach()


async def test_a_detach_from_a_quiet_sandbox_says_that_its_guest_has_ended(lingering):
    async with ar.create(lingering, response_timeout=allowing_for_load(2)) as rt:
        guest = int((await rt.shell("echo $PPID")).stdout)
        await until(lambda: rt._link._is_parked)
        script = f"kill -9 {guest}; while [ -e /proc/{guest} ]; do sleep 0.02; done"
        await rt._driver.sandbox.client.execute_command(rt.id, script)
        with pytest.raises(ar.SandboxGone, match="137"):
            await rt.detach()


async def test_a_sandbox_with_no_way_back_is_not_let_go_of(lingering):
    async with ar.create(lingering) as rt:
        await rt.shell("rm -r /var/lib/.anyruntime", check=True)
        with pytest.raises(ar.Unsupported, match="Nobody could connect"):
            await rt.detach()
        assert (await rt.run(["true"])).ok


async def test_gc_spares_one_that_is_paused(prime, spec, lingering, harness):
    name = await orphan_of(harness, lingering)
    prime.pause((await ar.list_sandboxes(spec))[0].id)
    assert (await ar.gc(spec), prime.sandboxes()[0]["status"]) == ([], "PAUSED")
    with pytest.raises(ar.SandboxUnreachable, match="is paused"):
        await ar.connect(spec, name)


async def test_a_connect_that_the_platform_fails_can_be_repeated(prime, spec, lingering):
    name = await left_running(lingering)
    prime.inject("set_egress", 500)
    with pytest.raises(ar.BackendUnavailable):
        await ar.connect(spec, name)
    async with await ar.connect(spec, name) as rt:
        assert rt.is_owner


async def test_a_stop_deletes_it_though_its_gateway_is_down(prime, spec, lingering):
    rt = await ar.create(lingering, response_timeout=allowing_for_load(2)).start()
    await until(lambda: not prime.sandboxes()[0]["streams"])
    prime.inject("start", 502, times=None)
    await rt.stop()
    assert prime.sandboxes() == []


async def test_beats_that_fail_do_not_cost_an_owner_its_place(prime, spec, lingering, monkeypatch):
    """Every time is a thirtieth of the real one, unless the machine is busy."""
    unit = allowing_for_load(1 / 30)
    times = {"_QUIET": 5, "_LONGEST_BETWEEN_BEATS": 60}
    for name, seconds in (times | {"_TIME_FOR_BEAT": 20, "_PAUSE_AFTER_FAILED_BEAT": 5}).items():
        monkeypatch.setattr(f"anyruntime._kit.hosted.{name}", seconds * unit)
    monkeypatch.setattr("anyruntime.backends.prime._vm.ORPHAN_TIMEOUT", 180 * unit)
    prime.inject("start", "stall", match="- beat")
    prime.inject("start", 502, times=2, match="- beat")
    async with ar.create(lingering) as rt:
        assert (await rt.run(["sleep", str(200 * unit)])).ok
    assert sum(bool(request["fault"]) for request in prime.requests("start")) == 3


CHANGES = {
    "set_egress": lambda rt: rt.set_network("open"),
    "set_timeout": lambda rt: rt.set_lifetime(1),
    "create_network": lambda rt: rt.expose(22, public=True),
    "checkpoint": lambda rt: rt.snapshot(),
}


@asynccontextmanager
async def replaced_owner(spec, lingering):
    async with ar.create(lingering, network="none", response_timeout=allowing_for_load(5)) as old:
        await until(lambda: old._link._is_parked)
        await old._run_python(old._farewell_args())  # So does a long suspension.
        async with await ar.connect(spec, old.name) as new:
            yield old
            await old.stop()
            assert (new.is_owner, (await new.run(["true"])).ok) == (True, True)


@pytest.mark.parametrize("route", CHANGES)
async def test_a_replaced_owner_changes_nothing_on_the_platform(prime, spec, lingering, route):
    async with replaced_owner(spec, lingering) as old:
        before = prime.requests(route)
        with pytest.raises(ar.SandboxUnreachable):
            await CHANGES[route](old)
        assert prime.requests(route) == before


async def test_a_replaced_owner_is_not_alive(spec, lingering):
    async with replaced_owner(spec, lingering) as old:
        assert not await old.alive()
