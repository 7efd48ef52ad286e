"""`anyruntime.sync.Pool`."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import anyruntime as ar


def test_setup_makes_blocking_calls_and_threads_share_the_pool():
    def setup(rt):
        assert isinstance(rt, ar.sync.Runtime)
        rt.write_text("base", rt.name)

    def episode(_):
        with pool.acquire(timeout="1m") as rt:
            assert rt.read_text("base") == rt.name
            return rt

    with ar.sync.Pool(size=2, max_live=2, setup=setup) as pool, ThreadPoolExecutor(4) as threads:
        pool.warm()
        assert (pool.ready, pool.live) == (2, 2)
        with pool.acquire(), pool.acquire(), pytest.raises(ar.PoolTimeout), pool.acquire(0):
            pass
        used = list(threads.map(episode, range(4)))
        assert len({rt.name for rt in used}) == 4
        assert not any(rt.alive() for rt in used)


async def awaits(rt):
    pass


@pytest.mark.parametrize(
    ("setup", "kind", "message"),
    [
        (lambda rt: rt.run(["false"], check=True), ar.CommandFailed, "false exited"),
        (lambda rt: sys.exit(1), ar.SandboxError, "raised SystemExit"),
        (lambda rt: awaits(rt), ar.ConfigError, "plain function"),
        (awaits, ar.ConfigError, "plain function"),
    ],
)
def test_an_error_of_setup_reaches_the_caller(setup, kind, message):
    with (
        pytest.raises(kind, match=message),
        ar.sync.Pool(size=0, setup=setup) as pool,
        pool.acquire(),
    ):
        pass


def test_closing_ends_a_setup_and_its_thread():
    began, threads = threading.Event(), []

    def setup(rt):
        threads.append(threading.current_thread())
        job = rt.start_job(["sleep", "1000"])
        began.set()
        job.wait()

    with ar.sync.Pool(setup=setup):
        began.wait()
    assert [thread.is_alive() for thread in threads] == [False]
