"""`setup`: once where it can be saved, else in every sandbox."""

import asyncio
import shutil

import pytest

import anyruntime as ar

from ..support.waiting import until
from .helpers import Setup, borrow, queued


async def borrow_prepared(pool, times=1):
    for _ in range(times):
        async with pool.acquire() as rt:
            assert (await rt.shell("cat *; echo used > base; echo used > more")).stdout == "ready"
    return rt


async def test_it_runs_once_and_its_sandbox_is_not_lent(site):
    site.snapshot_errors.append(ar.SandboxError("busy"))
    async with ar.Pool("plain", size=2, max_live=2, setup=(setup := Setup())) as pool:
        await pool.warm()
        [original] = setup.ran_in
        assert original not in site.existing
        await borrow_prepared(pool, 3)
        assert (len(setup.ran_in), len(site.snapshots()), site.most_existing) == (1, 1, 2)


@pytest.mark.parametrize("why", ["backend", "setup_each", "refused"])
async def test_it_runs_in_every_sandbox(site, why):
    site.snapshot_errors += [ar.Unsupported("a VOLUME has changed")] * (why == "refused")
    spec, setup = "subprocess" if why == "backend" else "plain", Setup()
    async with ar.Pool(spec, size=0, setup=setup, setup_each=why == "setup_each") as pool:
        assert [await borrow_prepared(pool) for _ in range(2)] == setup.ran_in
        assert site.snapshots() == []


@pytest.mark.parametrize("setup_each", [False, True])
async def test_its_error_comes_at_once_and_a_later_call_tries_again(site, caplog, setup_each):
    setup = Setup(error := ar.SandboxError("secret"))
    async with ar.Pool("plain", size=0, setup=setup, setup_each=setup_each) as pool:
        tasks = await queued(pool, 1 if setup_each else 5)
        assert {*await asyncio.gather(*tasks, return_exceptions=True)} == {error}
        assert (len(setup.ran_in), site.existing) == (1, set())
        await borrow_prepared(pool)
    assert "setup raised SandboxError" in caplog.text
    assert "secret" not in caplog.text


async def stops_it(rt):
    await rt.stop()


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        (lambda rt: None, "must be an `async def`"),
        (stops_it, "ended during setup"),
        (Setup(asyncio.CancelledError()), "was cancelled"),
    ],
)
async def test_a_setup_that_cannot_work_is_reported(site, setup, message):
    async with ar.Pool("plain", setup=setup) as pool:
        with pytest.raises(ar.SandboxError, match=message):
            await borrow(pool)


async def test_a_snapshot_deleted_from_outside_is_made_again(site):
    async with ar.Pool("plain", size=0, setup=(setup := Setup())) as pool:
        await borrow_prepared(pool)
        await until(lambda: not pool.live)  # Until then, the backend refuses to delete it.
        shutil.rmtree(*site.snapshots())
        await borrow_prepared(pool)
        assert len(setup.ran_in) == 2
