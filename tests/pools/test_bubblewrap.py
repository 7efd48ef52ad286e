"""A pool with no engine, with real snapshots."""

import pytest

import anyruntime as ar

from ..support.specs import BUBBLEWRAP

pytestmark = pytest.mark.bubblewrap


async def test_each_copy_has_what_setup_left_and_nothing_of_another_copy():
    originals = []

    async def setup(rt):
        originals.append(rt.name)
        await rt.shell("cat /proc/net/dev > base; rm /etc/debian_version", check=True)
        await rt.set_network("none")

    async def snapshots():
        return [s for s in await ar.list_snapshots(BUBBLEWRAP) if s.source in originals]

    async with ar.Pool(BUBBLEWRAP, max_live=2, setup=setup) as pool:
        for _ in range(3):
            async with pool.acquire() as rt:
                assert "eth" in await rt.read_text("base")
                assert "eth" not in (await rt.shell("cat /proc/net/dev", check=True)).stdout
                assert rt.network_policy == "none"
                assert (await rt.shell("test ! -e /etc/debian_version && mkdir used")).ok
        assert (len(originals), len(await snapshots())) == (1, 1)
    assert await snapshots() == []
