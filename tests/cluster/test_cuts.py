"""A pod's stream outlasts its cuts."""

import pytest

import anyruntime as ar

from ..support.cuts import work_through_cuts
from ..support.relay import Relay


@pytest.fixture
async def relay():
    async with Relay() as relay:
        yield relay


@pytest.mark.timeout(600)
async def test_all_work_is_exact_through_200_cuts(namespace, relay, tmp_path):
    async with ar.create(namespace.spec(server=relay.url)) as rt:
        await work_through_cuts(rt, relay.cut, tmp_path)
