"""A sandbox under gVisor outlives its harness as any other does."""

import pytest

import anyruntime as ar

from ..support import lingering
from ..support.specs import BUSYBOX, GVISOR

pytestmark = [pytest.mark.docker, pytest.mark.usefixtures("main_engine")]


async def test_another_process_carries_on(harness):
    await lingering.check_another_process_carries_on(harness, GVISOR)


async def test_unclaimed_ones_go(harness):
    await lingering.check_unclaimed_ones_go(harness, ar.create(GVISOR, image=BUSYBOX).config)


async def test_the_policy_holds(tmp_path):
    await lingering.check_a_list_of_hosts_holds(GVISOR, tmp_path)


async def test_an_ordinary_user_cannot_reach_the_door():
    async with ar.create(GVISOR, linger=600, user="1234") as rt:
        await lingering.check_the_door_is_roots(rt)
