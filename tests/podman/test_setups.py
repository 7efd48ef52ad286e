"""On Podmans that are set up otherwise: with the iptables driver, and rootless."""

import asyncio
from unittest import mock

import pytest

import anyruntime as ar
from anyruntime.testing import CHECKS, CheckFailed

from ..support import lingering

pytestmark = pytest.mark.podman

ISOLATION = next(check for check in CHECKS if check.name == "sandboxes_cannot_reach_one_another")


async def test_the_iptables_driver_gives_no_open_network_beside_another(start_podman):
    spec = start_podman("--iptables")
    async with ar.create(spec, network="none") as closed:
        # Each of these starts puts back the rule whose loss the trial must notice.
        starts = [ar.create(spec).start() for _ in range(4)]
        for outcome in await asyncio.gather(*starts, return_exceptions=True):
            assert isinstance(outcome, ar.Unsupported)
            assert 'firewall_driver = "nftables"' in str(outcome)
        await closed.set_network("open")
        assert [found.name for found in await ar.list_sandboxes(spec)] == [closed.name]
        async with ar.create(spec, network=ar.Network(allow=["example.com"])) as listed:
            with pytest.raises(ar.Unsupported, match="reach one another"):
                await listed.set_network("open")
            assert "eth" not in await listed.read_text("/proc/net/dev")

    with (
        mock.patch.object(ar.PodmanRuntime, "_check_isolation"),
        pytest.raises(CheckFailed, match="after a third had stopped"),
    ):
        await ISOLATION.run(spec)


async def test_rootless_keeps_sandboxes_apart_and_refuses_limits_and_unmapped_ids(start_podman):
    spec = start_podman("--rootless")
    await ISOLATION.run(spec)
    await lingering.check_the_route_holds(spec)
    memory = {"container_overlay": {"HostConfig": {"Memory": 2**27}}}
    for limit in ({"memory_gb": 0.125}, {"cpus": 1}, {"pids_limit": 100}, memory):
        with pytest.raises(ar.Unsupported, match=f"{next(iter(limit))}.*rootless on cgroup v1"):
            await ar.create(spec, **limit).start()
    for options in ({}, {"cap_drop": "ALL", "workdir": "/tmp"}):
        with pytest.raises(ar.Unsupported, match=r"100000'.* not mapped"):
            await ar.create(spec, user="100000", network="none", **options).start()
