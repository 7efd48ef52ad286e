"""Which containers share the bytecode that a Python of another version has compiled."""

import pytest

import anyruntime as ar
from anyruntime._channel import boot

from ..support.specs import DOCKER

pytestmark = pytest.mark.docker


async def test_only_containers_of_the_same_content_share_bytecode(monkeypatch, tmp_path):
    requests, sources_input = [], boot._sources_input

    def noting(send_back):
        requests.append(send_back)
        return sources_input(send_back)

    monkeypatch.setattr(boot, "_sources_input", noting)
    monkeypatch.setattr(boot, "_own_bytecode", lambda: b"of another version")
    monkeypatch.setattr(boot, "_cached_bytecode", {})

    async def start(**options):
        requests.clear()
        async with ar.create(DOCKER, network="none", **options) as rt:
            await rt.run(["true"], check=True)
        return requests

    assert await start() == [True]
    assert await start() == []
    assert await start(mounts=[f"{tmp_path}:/mnt"]) == [False]
    assert await start(container_overlay={"Env": ["LD_LIBRARY_PATH=/mnt"]}) == [False]
    async with ar.create(DOCKER, network="none") as rt:
        snapshot = await rt.snapshot(keep=False)
    try:
        assert await start(snapshot=snapshot) == [True]
    finally:
        await snapshot.delete()
