"""The container options that a VM can honour."""

import platform

import pytest

import anyruntime as ar

from ..prime_standin.engine import ENGINE
from ..support.specs import PRIME

HOSTS = {"my-db": "10.1.2.3", "six.test": "fd00::1"}


async def test_shared_memory_and_hosts_hold_for_every_user(prime):
    """Only with this image does the stand-in let root mount, as a VM's root may."""
    async with ar.create(PRIME, image=ENGINE, shm_gb=0.25, extra_hosts=HOSTS, user="nobody") as rt:
        script = """
            head -c 100M /dev/zero > /dev/shm/large && df --output=size -m /dev/shm
            getent hosts my-db six.test 127.0.0.1
        """
        words = (await rt.shell(script, check=True)).stdout.split()
        assert words[1:8] == [
            "256",
            "10.1.2.3",
            "my-db",
            "fd00::1",
            "six.test",
            "127.0.0.1",
            "localhost",
        ]


@pytest.mark.parametrize(("option", "value"), [("shm_gb", 1), ("extra_hosts", HOSTS)])
async def test_an_option_that_cannot_be_applied_fails_the_start(prime, option, value):
    with pytest.raises(ar.Unsupported, match=f"could not honour '{option}'.*mount"):
        await ar.create(PRIME, **{option: value}).start()


async def test_a_snapshot_of_another_platform_is_refused(prime):
    own = platform.machine()
    async with ar.create(PRIME, platform=own) as rt:
        snapshot = await rt.snapshot()
    try:
        async with ar.create(rt.config, snapshot=snapshot.id) as copy:
            assert await copy.alive()
        other = "arm64" if own == "x86_64" else "amd64"
        with pytest.raises(ar.StartFailed, match=f"is for {own}, not for linux/{other}"):
            await ar.create(PRIME, snapshot=snapshot.id, platform=other).start()
    finally:
        await snapshot.delete()
