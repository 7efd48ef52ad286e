"""A pool on the real engine, with real snapshots."""

import pytest

import anyruntime as ar

from ..support.specs import DOCKER

pytestmark = pytest.mark.docker


async def test_copies_have_the_files_and_the_network_that_setup_left(engine):
    originals = []

    async def setup(rt):
        originals.append(rt)
        await rt.shell("ls /sys/class/net > base")
        await rt.set_network("none")

    async with ar.Pool(DOCKER, max_live=1, setup=setup) as pool:
        await pool.warm()
        [spare] = engine.containers.list(filters={"ancestor": await snapshot_of(*originals)})
        spare.remove(force=True)
        async with pool.acquire() as rt:
            assert rt.id != spare.id
            assert "eth" in await rt.read_text("base")
            assert "eth" not in (await rt.run(["ls", "/sys/class/net"], check=True)).stdout
            assert rt.network_policy == "none"
            await pool.close()
    assert await snapshot_of(*originals) is None


async def snapshot_of(rt):
    return next((s.id for s in await ar.list_snapshots(DOCKER) if s.source == rt.name), None)


@pytest.mark.slow
async def test_a_setup_that_writes_to_a_volume_runs_in_the_sandbox_that_is_lent(derive):
    async def setup(rt):
        await rt.write_text("/data/base", rt.name)

    options = {"image": derive("VOLUME /data"), "network": "none"}
    async with ar.Pool(DOCKER, size=0, setup=setup, **options) as pool, pool.acquire() as rt:
        assert await rt.read_text("/data/base") == rt.name
