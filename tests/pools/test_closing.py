"""Nothing is left, whenever and however the pool ends. The `site` fixture checks that too."""

import asyncio
import random
from collections import Counter
from contextlib import suppress

import anyio
import pytest

import anyruntime as ar

from ..support.waiting import started, until
from .helpers import Setup, borrow, queued


async def test_closing_ends_loans_and_tells_those_who_wait(site):
    async with ar.Pool("plain", max_live=1) as pool, pool.acquire() as rt:
        command, waiters = await started(rt, "sleep 100"), await queued(pool, 2)
        await asyncio.gather(pool.close(), pool.close())
        assert (site.existing, pool.live) == (set(), 0)
        with pytest.raises(ar.SandboxGone):
            await command
        for call in (*waiters, borrow(pool), pool.warm(), pool.start()):
            with pytest.raises(ar.SandboxError, match="pool is closed"):
                await call


async def test_closing_before_anything_has_started(site):
    await ar.Pool("plain").close()
    async with ar.Pool("plain", size=3):
        pass
    assert site.made == []


async def test_closing_during_starts(site):
    site.starts.clear()
    async with ar.Pool("plain", size=3) as pool:
        warming = asyncio.create_task(pool.warm())
        await until(lambda: site.starts.waiting == 3)
    with pytest.raises(ar.SandboxError, match="pool is closed"):
        await warming


async def test_closing_during_a_setup_that_swallows_the_cancellation(site):
    began = asyncio.Event()

    async def setup(rt):
        began.set()
        with suppress(asyncio.CancelledError):
            await rt.run(["sleep", "1000"])

    async with ar.Pool("plain", setup=setup):
        await began.wait()
    assert len(site.made) == 1


async def test_closing_during_the_snapshot(site):
    site.saves.clear()
    async with ar.Pool("plain", setup=Setup()):
        await until(lambda: site.saves.waiting)
        asyncio.get_running_loop().call_later(0.01, site.saves.set)
    assert (len(site.made), site.snapshots()) == (1, [])


async def test_a_cancelled_close_finishes_first(site):
    pool = await ar.Pool("plain", size=2, setup=Setup()).start()
    await pool.warm()
    site.stops.clear()
    closing = asyncio.create_task(pool.close())
    await until(lambda: site.stops.waiting == 2)
    for _ in range(3):
        assert closing.cancel()
        await asyncio.sleep(0)
    site.stops.set()
    with pytest.raises(asyncio.CancelledError):
        await closing
    assert (site.existing, site.snapshots()) == (set(), [])


async def test_a_failed_removal_is_tried_again_by_close_which_reports_it(site):
    pool = await ar.Pool("plain", size=0).start()
    site.stop_errors += [ar.SandboxError("stuck"), ar.SandboxError("still stuck")]
    await borrow(pool)
    await until(lambda: not pool.live)
    with pytest.raises(ar.SandboxError, match="still stuck"):
        await pool.close()
    await pool.close()


async def test_a_pool_that_is_never_closed_ends_with_its_event_loop(harness):
    program = harness("""
        async def main():
            pool = await ar.Pool("subprocess", size=2).start()
            await pool.warm()
            print(pool.live)
            return pool

        print(asyncio.run(main()).live)
    """)
    assert [await program.line(), await program.line(), await program.wait()] == ["2", "0", 0]


@pytest.mark.parametrize("turns", range(12))
def test_a_loop_that_ends_during_a_close_finishes_it(site, turns):
    async def close(pool):
        async with anyio.create_task_group() as group:  # It cancels again at every turn.
            group.start_soon(pool.close)

    async def main():
        pool = await ar.Pool("plain", setup=Setup()).start()
        await pool.warm()
        assert site.snapshots()
        closing = asyncio.create_task(close(pool) if turns % 2 else pool.close())
        for _ in range(turns):
            await asyncio.sleep(0)
        return pool, closing

    asyncio.run(main())
    assert (site.existing, site.snapshots()) == (set(), [])


async def test_random_use_keeps_the_limits_and_lends_nothing_twice(site):
    rng, lent, outcomes = random.Random(6), [], Counter()

    async def episode(pool, timeout):
        async with pool.acquire(timeout) as rt:
            lent.append(rt)
            assert (await rt.shell("cat *; echo used > base")).stdout == "ready"

    async def worker(pool, plan):
        for fate, delay in plan:
            if fate == "failing":
                site.start_errors.append(ar.StartFailed("no"))
            spares = [rt for rt in site.existing - site.starting - {*lent} if rt._process]
            if fate == "killing" and spares:
                min(spares, key=site.made.index).kill()
            task = asyncio.create_task(episode(pool, delay if fate == "hurried" else None))
            if fate == "cancelled":
                asyncio.get_running_loop().call_later(delay, task.cancel)
            [outcome] = await asyncio.gather(task, return_exceptions=True)
            outcomes[type(outcome)] += 1

    fates = ["plain", "cancelled", "cancelled", "hurried", "failing", "killing"]
    plans = [[(rng.choice(fates), rng.random() ** 4 / 3) for _ in range(8)] for _ in range(6)]
    async with ar.Pool("plain", size=2, max_live=4, max_starting=2, setup=Setup()) as pool:
        await pool.warm()
        await asyncio.gather(*(worker(pool, plan) for plan in plans))
        site.start_errors.clear()
        await until(lambda: pool.ready == pool.live == len(site.existing) >= 2)
    # A kill may come just after the last check, and four failures may fall to one start.
    by_chance = {ar.SandboxGone, ar.StartFailed}
    assert {*outcomes} - by_chance == {type(None), asyncio.CancelledError, ar.PoolTimeout}
    assert len(lent) == len({*lent})
    assert site.most_existing <= 4
    assert site.most_starting == 2


async def test_a_removal_that_fails_after_a_cancelled_close_is_logged(site, caplog):
    pool = await ar.Pool("plain").start()
    await pool.warm()
    site.stops.clear()
    site.stop_errors += [ar.SandboxError("stuck"), ar.SandboxError("still stuck")]
    closing = asyncio.create_task(pool.close())
    await until(lambda: site.stops.waiting)
    closing.cancel()
    site.stops.set()
    await asyncio.wait([closing])
    assert "could not remove all that it made: still stuck" in caplog.text
    await pool.close()
