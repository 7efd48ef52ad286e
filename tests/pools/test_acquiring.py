"""Lending, limits, and spares that die or grow old."""

import asyncio
import logging

import pytest

import anyruntime as ar

from ..support.waiting import until
from .helpers import borrow, queued


async def test_a_warm_sandbox_is_lent_once_and_destroyed_in_the_background(site, caplog):
    caplog.set_level(logging.DEBUG, "anyruntime.pool")
    async with ar.Pool("plain", size=2, env={"KEY": "secret"}) as pool:
        await pool.warm()
        spares = list(site.made)
        assert (len(spares), pool.ready, pool.live) == (2, 2, 2)
        site.stops.clear()
        async with pool.acquire(timeout=0) as rt:
            assert rt in spares
            assert (await rt.shell("echo $KEY")).stdout == "secret\n"
        with pytest.raises(ar.SandboxGone):
            await rt.run(["true"])
        await pool.warm()
        assert (rt in site.existing, pool.ready, pool.live) == (True, 2, 3)
        site.stops.set()
        await until(lambda: pool.live == 2)
        assert await borrow(pool) is not rt
    assert f"Lent sandbox {rt.name}" in caplog.text
    assert "secret" not in caplog.text


async def test_size_zero_starts_on_demand_and_a_borrowers_error_passes(site):
    async with ar.Pool("plain", size=0) as pool:
        await pool.warm()
        assert site.made == []
        with pytest.raises(KeyError):
            async with pool.acquire():
                raise KeyError
        await until(lambda: not pool.live)
        assert len(site.made) == 1


async def test_max_live_counts_the_dying_and_callers_are_served_in_order(site):
    async with ar.Pool("plain", size=1, max_live=1) as pool:
        site.stops.clear()
        await borrow(pool)
        tasks = await queued(pool, 4)
        with pytest.raises(ar.PoolTimeout, match="1 are live") as caught:
            await borrow(pool, "50ms")
        assert isinstance(caught.value, TimeoutError)
        assert len(site.made) == 1
        site.stops.set()
        assert await asyncio.gather(*tasks) == site.made[1:5]
    assert site.most_existing == 1


async def test_max_starting(site):
    site.starts.clear()
    async with ar.Pool("plain", size=4, max_starting=2) as pool:
        await until(lambda: site.starts.waiting)
        site.starts.set()
        await pool.warm()
    assert (site.most_starting, len(site.made)) == (2, 4)


async def test_warm_does_not_wait_for_what_max_live_forbids(site):
    async with ar.Pool("plain", size=1, max_live=1) as pool:
        warming = asyncio.create_task(pool.warm())
        async with pool.acquire():
            await warming


async def test_an_acquire_cancelled_at_any_step_loses_no_sandbox(site):
    async with ar.Pool("plain", size=1, max_live=1) as pool:
        await pool.warm()
        [spare], entered = site.made, []

        async def answers_at_once():  # So that the steps are the same in every run.
            return True

        async def enter():
            async with pool.acquire() as rt:
                entered.append(rt)

        spare._alive = answers_at_once
        for steps in range(1, 50):
            task = asyncio.create_task(enter())
            for _ in range(steps):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            if entered:
                break
            await until(lambda: pool.ready)
        assert steps > 2
        assert entered == [spare]


async def test_a_dead_spare_is_not_lent(site):
    async with ar.Pool("plain") as pool:
        await pool.warm()
        site.made[0].kill()
        assert await borrow(pool) is not site.made[0]


async def test_a_dead_spare_is_replaced_with_nobody_asking(site, monkeypatch):
    monkeypatch.setattr("anyruntime.pool._pool._CHECK_EVERY", 0.02)
    async with ar.Pool("plain") as pool:
        await pool.warm()
        site.made[0].kill()
        await until(lambda: len(site.made) == 2 and pool.ready == pool.live == 1)


@pytest.mark.parametrize("option", ["lifetime", "idle_timeout"])
async def test_an_ageing_spare_is_replaced_before_it_expires(site, monkeypatch, caplog, option):
    caplog.set_level(logging.INFO, "anyruntime.pool")
    monkeypatch.setattr("anyruntime.pool._factory._WAIT_SHARE", 0.001)
    async with ar.Pool("plain", **{option: 100}) as pool:
        await until(lambda: len(site.made) > 1)
        assert f"{site.made[0].name} has waited too long" in caplog.text
        assert await borrow(pool) is not site.made[0]


async def test_spares_that_expire_at_once_cause_no_hot_loop(site, monkeypatch):
    monkeypatch.setattr("anyruntime.pool._pool._SHORTEST_PAUSE", 1000)
    monkeypatch.setattr("anyruntime.pool._factory._WAIT_SHARE", 1e-9)
    async with ar.Pool("plain", lifetime=100) as pool:
        await until(lambda: site.made and not pool.live)
        assert len(site.made) == 1
        await borrow(pool)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"size": -1}, "size must be"),
        ({"size": True}, "size must be"),
        ({"size": "2"}, "size must be"),
        ({"max_live": 0}, "max_live must be"),
        ({"max_starting": 1.5}, "max_starting must be"),
        ({"size": 3, "max_live": 2}, "more than max_live"),
        ({"setup": "pip install x"}, "setup cannot be str"),
        ({"setup_each": "yes"}, "setup_each must be"),
        ({"lifetme": 5}, "Did you mean 'lifetime'"),
        ({"image": "debian"}, "task_images"),
    ],
    ids=str,
)
def test_a_bad_argument_is_refused_at_construction(arguments, message):
    for pool_class in (ar.Pool, ar.sync.Pool):
        with pytest.raises(ar.ConfigError, match=message):
            pool_class("subprocess", **arguments)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"task": 7}, "labels.task: Input should be a valid string"),
        ({" ": "a"}, "is empty"),
        ({"AnyRuntime.owner": "me"}, "is reserved"),
        ({"task": "a\0"}, "NUL"),
        ("task=7", "labels: Input should be a valid dictionary"),
    ],
    ids=repr,
)
async def test_bad_labels_cost_no_sandbox(site, labels, message):
    async with ar.Pool("plain", size=0) as pool:
        with pytest.raises(ar.ConfigError, match=message):
            async with pool.acquire(labels=labels):
                pass
    assert site.made == []


async def test_misuse(site):
    with pytest.raises(ar.Unsupported, match="compose"):
        ar.Pool("plain", require={"compose"})
    pool = ar.Pool("plain", size=0)
    with pytest.raises(ar.SandboxError, match="has not started"):
        await borrow(pool)
    async with pool:
        with pytest.raises(ar.ConfigError, match="timeout"):
            await borrow(pool, -1)
        with pytest.raises(ar.SandboxError, match="belongs to the event loop"):
            await asyncio.to_thread(asyncio.run, borrow(pool))
