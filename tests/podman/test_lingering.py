"""Sandboxes that outlive their harness. A network that stayed would be listed as a sandbox."""

import pytest

import anyruntime as ar

from ..support import lingering
from .test_sandboxes import BARE, PODMAN, leaves_nothing_in_podman  # noqa: F401

pytestmark = pytest.mark.podman


@pytest.mark.parametrize("spec", [PODMAN, BARE], ids=["debian", "busybox"])
async def test_another_process_carries_on(harness, spec):
    await lingering.check_another_process_carries_on(harness, spec)


async def test_unclaimed_ones_go_with_their_networks(harness):
    await lingering.check_unclaimed_ones_go(harness, PODMAN)


async def test_the_policy_holds(tmp_path):
    await lingering.check_a_list_of_hosts_holds(PODMAN, tmp_path)
    await lingering.check_the_route_holds(PODMAN)


async def test_the_command_line_debugs_a_failure(tmp_path):
    await lingering.check_the_command_line_debugs_a_failure(PODMAN, tmp_path)


async def test_an_ordinary_user_cannot_reach_the_door():
    async with ar.create(PODMAN, linger=600, user="1234") as rt:
        await lingering.check_the_door_is_roots(rt)


@pytest.mark.slow
async def test_all_of_it_holds_rootless(harness, start_podman):
    spec = start_podman("--rootless")
    await lingering.check_another_process_carries_on(harness, spec)
    await lingering.check_unclaimed_ones_go(harness, spec)
    await lingering.check_the_route_holds(spec)
    assert await ar.list_sandboxes(spec) == []
