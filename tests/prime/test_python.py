"""An image with no Python is given one, which is fetched once."""

import asyncio

import pytest

import anyruntime as ar
from anyruntime import _cache

from ..support.specs import BARE_PRIME, DEBIAN


def images(prime):
    return [sandbox["request"]["docker_image"] for sandbox in prime.sandboxes(active=False)]


async def test_it_is_fetched_once_and_stays_out_of_sight(prime, monkeypatch):
    monkeypatch.setattr("anyruntime.backends.prime._driver._LARGEST_UPLOAD", 2**20)

    async def use():
        async with ar.create(BARE_PRIME) as rt:
            assert (await rt.shell("command -v python3; ls /var/tmp")).stdout == ""
            prime.cut_streams(rt.id)
            assert (await rt.run(["id", "-u"], user=1234, env={"a.b": "c"})).stdout == "1234\n"

    await asyncio.gather(use(), use())
    await use()
    assert sorted(images(prime)) == [BARE_PRIME.image] * 3 + [DEBIAN]
    assert len(prime.requests("upload")) > 3
    assert [entry.kind for entry in _cache.entries()] == ["python"]


async def test_an_unpaid_account_is_not_blamed_on_the_image(prime):
    prime.inject("create", 402, skip=1, times=None)
    with pytest.raises(ar.PaymentRequired):
        await ar.create(BARE_PRIME).start()


async def test_a_snapshot_with_no_copy_of_python_is_given_one(prime):
    """That is what the first release took."""
    async with ar.create(BARE_PRIME) as source:
        await source.shell("echo kept > /kept; rm -r /var/lib/.anyruntime", check=True)
        snapshot = await source.snapshot()
    async with ar.create(BARE_PRIME, snapshot=snapshot.id) as copy:
        assert await copy.read_text("/kept") == "kept\n"
    await snapshot.delete()


async def test_a_guest_image_with_no_python_is_named(prime, derive):
    other = derive(base=BARE_PRIME.image)
    with pytest.raises(ar.StartFailed, match=r"no usable Python.*`guest_image`"):
        await ar.create(BARE_PRIME, guest_image=other).start()
    assert (len(images(prime)), _cache.entries()) == (2, [])
