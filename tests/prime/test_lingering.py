"""What the platform itself holds for a sandbox that outlives its harness."""

import pytest

import anyruntime as ar

from ..support.reconnecting import LONG, as_owner
from ..support.specs import PRIME, source_of
from ..support.waiting import until

pytestmark = pytest.mark.parametrize("spec", [PRIME], ids=["prime"])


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
