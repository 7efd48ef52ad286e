"""Many pools under one `PoolLimit`."""

import asyncio
import gc
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

import anyruntime as ar
from anyruntime.pool import PoolLimit

from ..support.waiting import until
from .helpers import Setup, borrow, queued


@asynccontextmanager
async def pools(limit, count, **arguments):
    """Started pools, whose sandboxes have their pool's number as the label "pool"."""
    async with AsyncExitStack() as stack:
        yield [
            await stack.enter_async_context(
                ar.Pool("plain", limit=limit, labels={"pool": str(number)}, **arguments)
            )
            for number in range(count)
        ]
    assert (limit.live, limit.starting) == (0, 0)


def pool_numbers(runtimes):
    return [int(rt.config.labels["pool"]) for rt in runtimes]


async def test_the_dying_count_and_callers_are_served_in_order_across_pools(site):
    order = [2, 0, 0, 1, 2, 1, 0]
    async with pools(PoolLimit(max_live=1), 3, size=0) as all_pools:
        site.stops.clear()
        await borrow(all_pools[0])
        tasks = [(await queued(all_pools[number], 1))[0] for number in order]
        with pytest.raises(ar.PoolTimeout, match=r"PoolLimit\(max_live=1\) have 1 live"):
            await borrow(all_pools[1], "20ms")
        assert len(site.made) == 1
        site.stops.set()
        assert await asyncio.gather(*tasks) == site.made[1:]
    assert (pool_numbers(site.made[1:]), site.most_existing) == (order, 1)


async def test_a_setup_counts_as_starting_and_a_caller_goes_before_spares(site):
    may_end, limit = asyncio.Event(), PoolLimit(max_starting=1)

    async def setup(rt):
        await may_end.wait()

    async with pools(limit, 4, setup=setup, setup_each=True) as all_pools:
        [task] = await queued(all_pools[3], 1)
        await until(lambda: site.made and not site.starting)
        assert (limit.live, limit.starting) == (1, 1)
        may_end.set()
        assert await task is site.made[1]
        await until(lambda: all(pool.ready for pool in all_pools))
    assert site.most_starting == 1


async def test_a_caller_whom_its_own_pool_holds_back_holds_up_no_other(site):
    async with pools(PoolLimit(max_live=2), 2, size=0, max_live=1) as (busy, other):
        async with busy.acquire():
            [task] = await queued(busy, 1)
            await borrow(other)
        await task


async def test_no_spare_takes_the_room_of_a_caller_who_waits_for_its_pools_start(site):
    site.starts.clear()
    limit = PoolLimit(max_live=2)
    async with ar.Pool("plain", size=0, max_starting=1, limit=limit) as busy:
        tasks = await queued(busy, 2)
        async with ar.Pool("plain", limit=limit) as idle:
            assert idle.live == 0
            site.starts.set()
            assert await asyncio.gather(*tasks) == site.made[:2]


async def test_a_caller_evicts_one_spare_of_the_pool_that_was_used_longest_ago(site):
    limit = PoolLimit(max_live=4)
    async with pools(limit, 2, size=2) as (used, idle):
        await used.warm()
        await idle.warm()
        async with used.acquire(), ar.Pool("plain", size=0, limit=limit) as late, late.acquire():
            assert (used.ready, idle.ready, len(site.made)) == (1, 1, 5)
        await borrow(idle, 0)
    assert site.most_existing == 4


async def test_a_caller_who_will_not_wait_evicts_nothing(site):
    limit = PoolLimit(max_live=1)
    async with pools(limit, 1) as [full]:
        await full.warm()
        async with ar.Pool("plain", size=0, limit=limit) as empty:
            with pytest.raises(ar.PoolTimeout):
                await borrow(empty, 0)
        assert await borrow(full, 0) == site.made[0]


async def test_a_pool_refills_after_its_program_has_cancelled_all_tasks(site):
    async with ar.create("plain"):
        await asyncio.sleep(0)
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        async with ar.Pool("plain", size=2) as pool:
            await pool.warm()
            await borrow(pool)
            await until(lambda: pool.ready == 2 and len(site.made) == 4, 20)


async def test_no_spare_is_evicted_while_room_is_on_its_way(site):
    limit = PoolLimit(max_live=2)
    async with ar.Pool("plain", limit=limit) as idle, ar.Pool("plain", size=0, limit=limit) as busy:
        await idle.warm()
        site.stops.clear()
        await borrow(busy)
        [task] = await queued(busy, 1)
        assert idle.ready == 1
        site.stops.set()
        await task


async def test_a_spare_whose_check_is_stuck_is_evicted_too(site, monkeypatch):
    monkeypatch.setattr("anyruntime.pool._pool._CHECK_EVERY", 0.01)
    async with pools(PoolLimit(max_live=1), 2) as (idle, busy):
        await idle.warm()
        site.checks.clear()
        await until(lambda: site.checks.waiting)
        [task] = await queued(busy, 1)
        await until(lambda: len(site.made) == 2)
        site.checks.set()
        await task


async def test_an_eviction_stops_refills_for_a_while(site, monkeypatch):
    monkeypatch.setattr("anyruntime.pool._scheduler._CALM_AFTER_EVICTION", 1000)
    limit = PoolLimit(max_live=1)
    async with pools(limit, 5) as all_pools:
        await all_pools[0].warm()
        for pool in all_pools[1:]:
            await borrow(pool)
            await until(lambda: not limit.live)
        assert pool_numbers(site.made) == [0, 1, 2, 3, 4]
        await all_pools[0].warm()
        assert all_pools[0].ready == 1
        monkeypatch.setattr("anyruntime.pool._scheduler._CALM_AFTER_EVICTION", 0.01)
        await borrow(all_pools[3])
        await until(lambda: all_pools[3].ready)  # It was used last, so it is refilled first.


async def test_warm_takes_the_room_that_there_is_and_evicts_nothing(site):
    async with pools(PoolLimit(max_live=3), 3, size=2) as all_pools:
        await asyncio.gather(*(pool.warm() for pool in all_pools))
        assert ([pool.ready for pool in all_pools], len(site.made)) == ([2, 1, 0], 3)


async def test_warm_waits_for_room_that_is_on_its_way_until_a_caller_wants_it(site):
    limit = PoolLimit(max_live=1)
    async with ar.Pool("plain", size=0, limit=limit) as busy:
        site.stops.clear()
        await borrow(busy)
        async with ar.Pool("plain", max_starting=1, limit=limit) as pool:
            warming = asyncio.create_task(pool.warm())
            assert not (await asyncio.wait([warming], timeout=0.02))[0]
            tasks = await queued(pool, 1)
            await warming
            site.stops.set()
            await asyncio.gather(*tasks)


async def test_warming_all_pools_runs_each_setup_in_turn(site):
    setup = Setup()
    async with pools(PoolLimit(max_live=1), 3, size=0, setup=setup) as all_pools:
        await asyncio.gather(*(pool.warm() for pool in all_pools))
        assert (len(setup.ran_in), len(site.snapshots())) == (3, 3)
    assert site.most_existing == 1


@pytest.mark.parametrize("fate", ["fails", "closes", "is dropped"])
async def test_a_pool_gives_its_room_back(site, fate):
    limit = PoolLimit(max_live=1, max_starting=1)
    site.starts.clear()
    first = await ar.Pool("plain", limit=limit).start()
    async with ar.Pool("plain", size=0, limit=limit) as second:
        await until(lambda: site.starts.waiting)
        [task] = await queued(second, 1)
        if fate == "fails":
            site.start_errors.append(ar.AuthError("no"))
        elif fate == "closes":
            await first.close()
        else:
            with pytest.warns(ResourceWarning, match="A pool of plain was dropped"):
                del first
                gc.collect()
            await until(lambda: second.live)
        site.starts.set()
        assert await task is site.made[1]
    if fate == "fails":
        await first.close()
    assert (site.most_existing, limit.live) == (1, 0)


async def test_a_caller_who_gives_up_leaves_nothing_in_the_line(site):
    limit = PoolLimit(max_live=1)
    async with pools(limit, 2, size=0) as (first, second):
        async with first.acquire():
            [task] = await queued(first, 1)
            for _ in range(50):
                with pytest.raises(ar.PoolTimeout):
                    await borrow(second, 0)
            assert len(limit._scheduler._heap) <= 2
        await task
    assert pool_numbers(site.made) == [0, 0]


async def test_an_event_asks_no_more_of_many_pools_than_of_a_few(site, monkeypatch):
    asked, report = Counter(), ar.Pool._report
    monkeypatch.setattr(ar.Pool, "_report", lambda pool: asked.update([pool]) or report(pool))
    async with pools(PoolLimit(max_live=1), 300) as all_pools:
        await all_pools[0].warm()
        asked.clear()
        await asyncio.gather(borrow(all_pools[100]), borrow(all_pools[200]))
        assert sorted(pool_numbers(asked)) == [0, 100, 200]


def test_a_loop_that_ends_starts_no_spare_and_the_next_loop_can_use_the_limit(site):
    limit = PoolLimit(max_live=1)

    async def main():
        both = [await ar.Pool("plain", limit=limit).start() for _ in range(2)]
        await both[0].warm()
        return both

    for runs in (1, 2):
        asyncio.run(main())
        assert (len(site.made), site.existing, limit.live) == (runs, set(), 0)


async def test_a_limit_serves_one_event_loop_at_a_time(site):
    limit = PoolLimit(max_live=1)
    async with ar.Pool("plain", size=0, limit=limit):
        with pytest.raises(ar.SandboxError, match="open pools on another event loop"):
            ar.sync.Pool("plain", limit=limit).start()
    with ar.sync.Pool("plain", size=0, limit=limit) as pool, pool.acquire():
        assert limit.live == 1


def test_blocking_pools_share_a_limit_between_threads(site):
    limit = PoolLimit(max_live=2, max_starting=1)

    def episode(number):
        with ar.sync.Pool("plain", size=0, limit=limit) as pool, pool.acquire() as rt:
            return rt.shell(f"echo {number}").stdout

    with ThreadPoolExecutor(5) as threads:
        assert "".join(threads.map(episode, range(5))) == "0\n1\n2\n3\n4\n"
    assert (site.most_existing <= 2, site.most_starting, limit.live) == (True, 1, 0)


def test_bad_limits_are_refused():
    for arguments in ({"max_live": 0}, {"max_live": "2"}, {"max_starting": True}):
        with pytest.raises(ar.ConfigError, match="must be a whole number from 1 up"):
            PoolLimit(**arguments)
    for pool_class in (ar.Pool, ar.sync.Pool):
        with pytest.raises(TypeError, match="limit cannot be int"):
            pool_class(limit=4)


@pytest.fixture
def hollow(site, monkeypatch, tmp_path_factory):
    """The site's sandboxes have no guest, and each step takes a random number of the loop's turns.

    So hundreds start in a moment, in an order that the seed decides.
    """
    rng, workdir = random.Random(), tmp_path_factory.mktemp("empty")

    async def take_turns(*_):
        for _ in range(rng.randrange(12)):
            await asyncio.sleep(0)
        return True

    async def start(rt):
        rt.workdir = str(workdir)
        await take_turns()

    backend = ar.backend_class("plain").__base__
    for name, hook in {"_start": start, "_stop": take_turns, "_alive": take_turns}.items():
        monkeypatch.setattr(backend, name, hook)
    return rng, take_turns


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 32))]
)
async def test_random_use_keeps_the_limits_and_the_order(site, hollow, monkeypatch, seed):
    rng, take_turns = hollow
    rng.seed(seed)
    monkeypatch.setattr("anyruntime.pool._scheduler._CALM_AFTER_EVICTION", rng.choice([0, 1000]))
    max_live, max_starting = rng.randint(1, 8), rng.randint(1, 3)
    limit, lent, faults = PoolLimit(max_live=max_live, max_starting=max_starting), [], []

    def first_in_line(pool):
        """The ticket of the first caller with no sandbox on its way, if the pool may start one."""
        coming = len(pool._spares) + len(pool._reserved) + len(pool._starting)
        tickets = [*pool._callers.values()][coming:]
        return tickets[0] if tickets and pool._starts_due() > 0 else float("inf")

    def checked_start(pool, start=ar.Pool._start_one):
        if first_in_line(pool) > min(map(first_in_line, all_pools)):
            faults.append("a start went past a caller who had waited longer")
        start(pool)
        if sum(each.live for each in all_pools) > max_live:
            faults.append("too many are live")
        if sum(len(each._starting) for each in all_pools) > max_starting:
            faults.append("too many are starting")

    def checked_eviction(pool, evict=ar.Pool._evict_one):
        if min(map(first_in_line, all_pools)) == float("inf"):
            faults.append("a spare was evicted for nobody")
        evict(pool)

    monkeypatch.setattr(ar.Pool, "_start_one", checked_start)
    monkeypatch.setattr(ar.Pool, "_evict_one", checked_eviction)

    def new_pool():
        size = rng.randrange(3)
        all_pools.append(
            ar.Pool(
                "plain",
                limit=limit,
                size=size,
                max_live=rng.choice([None, size + 1]),
                max_starting=rng.choice([1, 8]),
                setup=rng.choice([None, take_turns]),
                setup_each=rng.random() < 0.5,
            )
        )
        return all_pools[-1]

    async def episode(pool, timeout):
        async with pool.acquire(timeout) as rt:
            lent.append(rt)
            await take_turns()

    async def worker():
        for _ in range(30):
            place = rng.randrange(len(open_pools))
            pool, fate = open_pools[place], rng.choice(fates)
            if fate == "closing":
                open_pools[place] = await new_pool().start()
                await pool.close()
                continue
            if fate == "failing":
                site.start_errors.append(ar.AuthError("no"))
            work = (
                pool.warm() if fate == "warm" else episode(pool, 0 if fate == "hurried" else None)
            )
            task = asyncio.create_task(work)
            await take_turns()
            if fate == "cancelled":
                task.cancel()
            [outcome] = await asyncio.gather(task, return_exceptions=True)
            if not isinstance(outcome, ar.AuthError | ar.PoolTimeout | asyncio.CancelledError):
                assert outcome is None or "pool is closed" in str(outcome)

    fates = [*["plain"] * 6, "warm", "warm", "cancelled", "hurried", "failing", "closing"]
    all_pools = []
    open_pools = [await new_pool().start() for _ in range(12)]
    try:
        # Nothing here waits for a timer, so only a caller who is never served uses this up.
        await asyncio.wait_for(asyncio.gather(*(worker() for _ in range(rng.randint(2, 10)))), 60)
    finally:
        await asyncio.gather(*(pool.close() for pool in all_pools))
    assert faults == []
    assert len(lent) == len({*lent}) > 0
    assert (site.most_existing <= max_live, site.most_starting <= max_starting) == (True, True)
    assert not limit._scheduler.has_pools and not any(limit._scheduler.total)
