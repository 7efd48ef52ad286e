"""Starts that fail, and the pool's recovery."""

import asyncio

import pytest

import anyruntime as ar

from ..support.waiting import until
from .helpers import borrow, queued


async def test_a_start_that_fails_for_a_while_is_retried_unseen(site):
    site.start_errors += [ar.StartFailed("no"), ar.BackendUnavailable("no")]
    async with ar.Pool("plain", size=0) as pool:
        assert await borrow(pool) is site.made[2]


@pytest.mark.parametrize(
    ("kind", "attempts"),
    [
        (ar.StartFailed, 4),
        (ar.BackendUnavailable, 4),
        (ar.AuthError, 1),
        (ar.ConfigError, 1),
        (ar.UnknownUser, 1),
        (ZeroDivisionError, 1),
    ],
)
async def test_a_lasting_failure_reaches_the_caller_and_the_pool_recovers(site, kind, attempts):
    site.start_errors += [kind("the reason") for _ in range(9)]
    async with ar.Pool("plain", size=0) as pool:
        with pytest.raises(kind, match="the reason"):
            await borrow(pool)
        assert len(site.made) == attempts
        site.start_errors.clear()
        await borrow(pool)


async def test_one_failure_costs_one_caller_and_an_outage_reaches_all(site):
    async with ar.Pool("plain", size=0, max_starting=1) as pool:
        site.start_errors.append(ar.AuthError("no"))
        outcomes = await asyncio.gather(*await queued(pool, 3), return_exceptions=True)
        assert [isinstance(outcome, ar.AuthError) for outcome in outcomes] == [True, False, False]
        site.start_errors += [ar.AuthError("no") for _ in range(3)]
        outcomes = await asyncio.gather(*await queued(pool, 20), return_exceptions=True)
        assert {type(outcome) for outcome in outcomes} == {ar.AuthError}


async def test_a_failed_refill_spares_a_caller_for_whom_there_is_a_spare(site):
    async with ar.Pool("plain") as pool:
        await pool.warm()
        site.checks.clear()
        site.start_errors.append(ar.AuthError("no"))
        [task] = await queued(pool, 1)
        await until(lambda: len(site.made) == 2 and pool.live == 1)
        site.checks.set()
        assert await task is site.made[0]


async def test_the_pool_refills_by_itself_after_an_outage(site):
    site.start_errors += [ar.BackendUnavailable("down") for _ in range(12)]
    async with ar.Pool("plain", size=2) as pool:
        with pytest.raises(ar.BackendUnavailable):
            await pool.warm()
        await until(lambda: pool.ready == 2)


async def test_rejected_credentials_are_not_tried_again_until_someone_calls(site):
    site.start_errors.append(ar.AuthError("no"))
    async with ar.Pool("plain") as pool:
        await until(lambda: site.made and not pool.live)
        await asyncio.sleep(0.15)  # Three times the pause after an error that may pass.
        assert len(site.made) == 1
        await pool.warm()
