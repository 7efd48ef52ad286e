"""A pool on the stand-in for Prime, whose snapshots are checkpoints."""

import pytest

import anyruntime as ar

from ..support.specs import PRIME
from .helpers import Setup


@pytest.mark.slow
async def test_setup_runs_once_and_its_checkpoint_goes_with_the_pool(prime):
    async with ar.Pool(PRIME, size=0, setup=(setup := Setup())) as pool:
        for _ in range(2):
            async with pool.acquire() as rt:
                assert (await rt.shell("cat base; echo used > base")).stdout == "ready"
        assert (len(setup.ran_in), len(await ar.list_snapshots(PRIME))) == (1, 1)
    assert await ar.list_snapshots(PRIME) == []
