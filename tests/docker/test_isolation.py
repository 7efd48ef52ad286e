"""Sandboxes cannot reach one another, or the engine is refused, whatever its firewall's state."""

import asyncio
import json
import os
import re
import subprocess

import pytest

import anyruntime as ar
from anyruntime._engine import trials
from anyruntime.testing import CHECKS, CheckFailed

from ..support import leaks
from ..support.specs import DEBIAN, DOCKER
from ..support.waiting import until

pytestmark = pytest.mark.docker

CHECK = next(check for check in CHECKS if check.name == "sandboxes_cannot_reach_one_another")
LEAKS = "lets sandboxes reach one another"


@pytest.fixture(autouse=True)
def verdicts(monkeypatch):
    monkeypatch.setattr(trials, "_verdicts", forgettable := {})
    return forgettable


def throwaways(proxy):
    return [r for r in proxy.seen("POST /containers/create") if "inquiry" in r.query["name"]]


def project(folder, spec):
    service = {"image": DEBIAN, "command": "sleep 600"}
    (file := folder / "compose.yaml").write_text(json.dumps({"services": {"main": service}}))
    return ar.create(spec, image=None, compose=file).config


@pytest.mark.compose
async def test_an_engine_without_iptables_gives_no_open_network_beside_another(
    start_engine, tmp_path
):
    own = start_engine(daemon={"iptables": False, "ip6tables": False})
    plain = ar.create(DOCKER, docker_host=own.host).config
    async with ar.create(plain) as alone:
        for spec in (plain, project(tmp_path, plain)):
            with pytest.raises(ar.Unsupported, match=f'{LEAKS}.*"iptables": false'):
                await ar.create(spec).start()
            async with ar.create(spec, network=ar.Network(allow=["example.com"])) as rt:
                with pytest.raises(ar.Unsupported, match=LEAKS):
                    await rt.set_network("open")
                assert rt.network_policy != "open"
                assert not re.search(r"(?m)^\w+\t0{8}", await rt.read_text("/proc/net/route"))
        await leaks.removals()
        assert own.leftovers() == [alone.name]
    starts = [ar.create(plain) for _ in range(3)]
    outcomes = await asyncio.gather(*(rt.start() for rt in starts), return_exceptions=True)
    await asyncio.gather(*(rt.stop() for rt in starts))
    assert sum(isinstance(outcome, ar.Unsupported) for outcome in outcomes) >= 2


@pytest.mark.compose
async def test_a_firewall_that_is_overridden_is_noticed_and_so_is_its_repair(
    start_engine, verdicts, tmp_path
):
    def on_host(command):
        """In the engine's own network namespace."""
        subprocess.run([*own.enter, *command.split()], check=True, capture_output=True)

    async def starts(spec):
        try:
            async with ar.create(spec):
                return True
        except ar.Unsupported as error:
            assert LEAKS in str(error)
            return False

    own = start_engine()
    plain = ar.create(DOCKER, docker_host=own.host).config
    compose = project(tmp_path, plain)
    async with ar.create(plain):
        assert not verdicts  # Alone, it paid for no trial.
        on_host("sysctl net.bridge.bridge-nf-call-iptables=0")
        assert (await starts(plain), await starts(compose)) == (False, True)
        on_host("sysctl net.bridge.bridge-nf-call-iptables=1")
        on_host("iptables --insert DOCKER-USER --jump REJECT")
        assert await starts(plain)

        on_host("iptables --insert DOCKER-USER --jump ACCEPT")
        with pytest.raises(CheckFailed, match="one sandbox reached another"):
            await CHECK.run(plain)  # The backend still trusts its verdict. The probe does not.
        verdicts.clear()
        assert not await starts(plain)


async def test_one_trial_serves_many_starts_by_any_address_until_it_is_old(proxy, verdicts):
    async def episode(host):
        async with ar.create(DOCKER, docker_host=host):
            pass

    async with ar.create(DOCKER, network="none"):
        await asyncio.gather(*(episode(proxy.host) for _ in range(3)))
        await episode(await proxy.listen_on_loopback())
        assert len(throwaways(proxy)) == 2
        ((key, verdict),) = verdicts.items()
        verdicts[key] = verdict._replace(until=0)
        await episode(proxy.host)
        assert len(throwaways(proxy)) == 4


@pytest.mark.parametrize("step", ["POST /containers/create", "POST .*/connect", "DELETE .*"])
async def test_a_start_that_is_cancelled_in_its_trial_leaves_nothing(proxy, verdicts, step):
    release, held = asyncio.Event(), []

    async def hold(request):
        if throwaways(proxy):
            held.append(request)
            await release.wait()
        await request.forward()

    proxy.on(step, hold)
    async with ar.create(DOCKER, network="none"):
        starting = asyncio.create_task(ar.create(DOCKER, docker_host=proxy.host).start())
        await until(lambda: held)
        starting.cancel()
        release.set()
        await asyncio.wait([starting])
    assert (starting.cancelled(), verdicts) == (True, {})


async def test_a_trial_that_cannot_be_made_is_no_proof(proxy, verdicts):
    async def fail_throwaways(request):
        if "inquiry" in request.query["name"]:
            request.reply(500, {"message": "staged failure"})
        else:
            await request.forward()

    proxy.on("POST /containers/create", fail_throwaways)
    async with ar.create(DOCKER, network="none"):
        with pytest.raises(ar.StartFailed, match=r"could not be tried.*staged failure"):
            await ar.create(DOCKER, docker_host=proxy.host).start()
    assert verdicts == {}


async def test_a_trial_is_confined_needs_no_tag_and_spares_the_sandbox(proxy, verdicts, engine):
    engine.api.tag(DOCKER.image, name := f"anyruntime-derived:{os.urandom(6).hex()}")
    limits = {"memory_gb": 0.25, "pids_limit": 64, "read_only": True, "network": "none"}
    overlay = {"HostConfig": {"SecurityOpt": ["no-new-privileges"]}}
    options = {"image": name, "docker_host": proxy.host, "container_overlay": overlay, **limits}
    async with ar.create(DOCKER, network="none"), ar.create(DOCKER, **options) as rt:
        engine.api.remove_image(name)
        proxy.fail("POST /containers/create", 500, times=1)
        with pytest.raises(ar.Unsupported, match="could not be tried"):
            await rt.set_network("open")
        await rt.set_network("open")
        assert "eth0" in await rt.read_text("/proc/net/route")
    host = json.loads(throwaways(proxy)[-1].body)["HostConfig"]
    confined = [host[key] for key in ("Memory", "PidsLimit", "ReadonlyRootfs", "SecurityOpt")]
    assert confined == [2**28, 64, True, ["no-new-privileges"]]
