"""A restricted sandbox has no way out, whatever its programs ignore."""

import asyncio

import pytest

import anyruntime as ar
from anyruntime._engine import trials

from ..support.servers import connected, echo, serving
from ..support.specs import DOCKER, on_containers

pytestmark = [pytest.mark.network_policy]

RESTRICTED = ["none", ar.Network(allow=["good.test"]), ar.Network(block=["bad.test"])]
restricted = pytest.mark.parametrize("policy", RESTRICTED, ids=["none", "allow", "block"])


async def interfaces_with_routes(rt):
    """By IPv4 or IPv6."""
    script = "awk 'NR > 1 {print $1}' /proc/net/route; awk '{print $NF}' /proc/net/ipv6_route"
    return set((await rt.shell(script, check=True)).stdout.split()) - {"lo"}


@pytest.mark.docker
@restricted
async def test_open_then_tightened_then_open(policy, outside, internet):
    async with ar.create(DOCKER) as rt, ar.create(DOCKER) as other:
        for _ in range(2):
            assert await outside.reached_from(rt) == ["tcp", "udp"]
            assert (await rt.run(["getent", "hosts", other.name])).ok
            await rt.set_network(policy)
            assert await outside.reached_from(rt) == []
            assert not (await rt.run(["getent", "hosts", other.name])).ok
            assert await interfaces_with_routes(rt) == set()
            assert await outside.reached_from(other) == ["tcp", "udp"]
            await rt.set_network("open")
            assert (await rt.shell("env | grep -i _proxy")).stdout == ""


@pytest.mark.docker
@restricted
async def test_restricted_from_the_start(policy, outside):
    async with ar.create(DOCKER, network=policy, cap_add=["NET_ADMIN", "NET_RAW"]) as rt:
        assert await outside.reached_from(rt) == []
        assert await interfaces_with_routes(rt) == set()
        await rt.set_network("open")
        assert await outside.reached_from(rt) == ["tcp", "udp"]
        assert len(await interfaces_with_routes(rt)) == 1


@on_containers()
async def test_ports_and_their_connections_outlast_every_policy(spec):
    async with ar.create(spec, network="none") as rt, serving(echo) as port:
        endpoint = await rt.expose((await rt.reach_host(port)).port)
        async with connected(endpoint) as lasting:
            for policy in ("open", *RESTRICTED, "open"):
                await rt.set_network(policy)
                async with connected(endpoint) as fresh:
                    for reader, writer in (lasting, fresh):
                        writer.write(b"x")
                        assert await reader.read(1) == b"x"


@on_containers()
async def test_reach_host_opens_that_port_and_no_other(spec):
    dial = "import socket, sys; socket.create_connection(sys.argv[1:])"
    async with (
        ar.create(spec, network="none") as rt,
        serving(echo) as one,
        serving(echo) as other,
    ):
        inside = await rt.reach_host(one)
        assert (await rt.run(["python3", "-c", dial, inside.host, str(inside.port)])).ok
        assert not (await rt.run(["python3", "-c", dial, inside.host, str(other)])).ok


@pytest.mark.docker
async def test_changes_apply_in_order_even_when_cancelled(outside):
    async with ar.create(DOCKER) as rt:
        changes = [asyncio.create_task(rt.set_network(p)) for p in ("none", "open", "none")]
        await asyncio.sleep(0.01)
        changes[-1].cancel()
        await asyncio.wait(changes)
        assert await outside.reached_from(rt) == []


@pytest.mark.docker
async def test_a_sandbox_that_cannot_be_closed_is_destroyed(proxy):
    async with ar.create(DOCKER, docker_host=proxy.host) as rt:
        await rt.set_network("none")
        await rt.set_network("open")
        proxy.fail("POST .*/disconnect", 500)
        with pytest.raises(ar.SandboxGone, match="network could not be changed"):
            await rt.set_network("none")
        assert not await rt.alive()


@pytest.mark.docker
async def test_a_bad_policy_changes_nothing(outside):
    async with ar.create(DOCKER) as rt:
        for policy in ("closed", None, ["a.test"], {"allow": ["http://a.test"]}):
            with pytest.raises(ar.ConfigError):
                await rt.set_network(policy)
        assert await outside.reached_from(rt) == ["tcp", "udp"]


@pytest.mark.docker
async def test_a_runtime_with_its_own_kernel_is_not_reopened():
    async with ar.create(DOCKER, oci_runtime="io.containerd.runc.v2", network="none") as rt:
        with pytest.raises(ar.Unsupported, match="cannot be given a network"):
            await rt.set_network("open")
        assert await rt.alive()


@pytest.mark.docker
async def test_a_resolver_that_still_answers_is_noticed():
    resolver = (
        "import socket; s = socket.create_server(('127.0.0.11', 53)); print(flush=True)\n"
        "c = s.accept()[0]; c.recv(99); c.send(bytes.fromhex('000c 0001 8180') + bytes(8)); input()"
    )
    async with ar.create(DOCKER, network="none") as rt:
        assert not await trials.resolves_outside_names(rt)
        async with await rt.spawn(["python3", "-c", resolver]) as server:
            await anext(server.stdout)
            assert await trials.resolves_outside_names(rt)


@pytest.mark.docker
async def test_an_engine_whose_resolver_leaks_is_refused(proxy, monkeypatch):
    async def leaks(rt):
        return True

    monkeypatch.setattr(trials, "resolves_outside_names", leaks)
    monkeypatch.setattr(trials, "_FIRST_SEALED_API", (99,))
    async with ar.create(DOCKER, docker_host=proxy.host) as rt:
        with pytest.raises(ar.Unsupported, match="Engine 26"):
            await rt.set_network("none")


@pytest.mark.docker
async def test_a_failed_removal_of_a_throwaway_does_not_end_the_sandbox(proxy, monkeypatch, caplog):
    monkeypatch.setattr(trials, "_FIRST_SEALED_API", (99,))
    async with ar.create(DOCKER, docker_host=proxy.host) as rt:
        proxy.fail("DELETE /containers/.*", 500, times=1)
        await rt.set_network("none")
        assert await rt.alive()
    assert "could not be removed" in caplog.text
