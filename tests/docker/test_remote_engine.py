"""The stream to a sandbox on a tcp:// engine outlasts its cuts."""

import pytest

import anyruntime as ar

from ..support.cuts import work_through_cuts
from ..support.relay import EngineRelay
from ..support.specs import DOCKER

pytestmark = pytest.mark.docker


@pytest.fixture
async def relay():
    async with EngineRelay() as relay:
        yield relay


@pytest.fixture
def spec(relay):
    return ar.create(DOCKER, docker_host=relay.url, network="none").config


async def test_all_work_is_exact_through_cuts(relay, spec, tmp_path):
    async with ar.create(spec) as rt:
        await work_through_cuts(rt, relay.cut, tmp_path, cuts=20)
