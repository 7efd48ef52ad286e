"""Deadlines on a simulated clock, so that each stall falls exactly where the test puts it."""

import asyncio
import os
import selectors
from types import SimpleNamespace

import pytest

from anyruntime._core.tasks import is_done_within, within
from anyruntime._guest import loop as guest_loop
from anyruntime._guest.children import Children


class SimulatedLoop(asyncio.SelectorEventLoop):
    """Its clock jumps ahead where another loop would wait."""

    now = 0.0

    def __init__(self):
        selector = selectors.DefaultSelector()
        selector.select = lambda seconds: self.block(seconds) or []
        super().__init__(selector)

    def time(self):
        return self.now

    def block(self, seconds):
        self.now += seconds


def wait_a_second(ends_at, stalls=()):
    """Whether a command counts as in time, and when that is known. Its end takes 10 ms to read."""

    async def command():
        await asyncio.sleep(ends_at)
        await asyncio.sleep(0.01)

    async def main():
        loop = asyncio.get_running_loop()
        for begin, end in stalls:
            loop.call_at(begin, loop.block, end - begin)
        return await is_done_within(1, asyncio.create_task(command())), loop.time()

    with asyncio.Runner(loop_factory=SimulatedLoop) as runner:
        return runner.run(main())


@pytest.mark.parametrize("stalls", [[], [(0.1, 0.4)], [(0.3, 0.6)], [(0.6, 0.7), (0.8, 0.85)]])
def test_a_stall_that_is_over_in_good_time_moves_no_deadline(stalls):
    assert wait_a_second(0.98, stalls) == (True, pytest.approx(0.99))
    assert wait_a_second(1.01, stalls) == (False, pytest.approx(1))


@pytest.mark.parametrize("end", [0.995, 1, 1.01, 1.05, 1.3, 60])
@pytest.mark.parametrize("begin", [0.01, 0.3, 0.55, 0.91])
def test_a_command_that_ends_during_a_stall_is_in_time(begin, end):
    assert wait_a_second(begin + 0.01, [(begin, end)])[0]


@pytest.mark.parametrize(("end", "known_by"), [(1.15, 1.35), (5, 5.5)])
def test_the_loop_gets_as_long_to_catch_up_as_it_stalled_but_half_a_second_at_most(end, known_by):
    is_in_time, when = wait_a_second(known_by + 0.01, [(0.96, end)])
    assert not is_in_time
    assert end < when <= known_by


def test_endless_stalls_do_not_put_a_deadline_off_for_ever():
    is_in_time, when = wait_a_second(99, [(n * 0.31, n * 0.31 + 0.3) for n in range(300)])
    assert not is_in_time
    assert when < 3


async def test_a_timeout_of_the_work_itself_is_passed_on():
    async def write():
        raise TimeoutError("of a socket")

    with pytest.raises(TimeoutError, match="of a socket"):
        await within(1, write)


def test_the_guest_hears_the_harness_between_slow_timers(monkeypatch):
    done = []
    monkeypatch.setattr(guest_loop, "time", SimpleNamespace(monotonic=lambda: 0.3 * len(done)))
    loop, (reader, writer) = guest_loop.Loop(), os.pipe()
    with open(reader, "rb", 0) as source, open(writer, "wb", 0) as harness:
        loop.watch(reader, guest_loop.READABLE, lambda: done.append(source.read(4)))
        for number in (3, 1, 0, 2):
            loop.set_timer(number, number - 10, lambda number=number: done.append(number))
        loop.run_once(congested=False)
        harness.write(b"ping")
        loop.run_once(congested=False)
    assert done == [0, 1, b"ping", 2, 3]


def test_new_kills_do_not_put_earlier_ones_off(monkeypatch):
    done = []
    monkeypatch.setattr(guest_loop, "time", SimpleNamespace(monotonic=lambda: len(done)))
    loop, nobody = guest_loop.Loop(), SimpleNamespace(members=lambda commands: [])
    children = Children(loop, nobody)
    children.kill(1, lambda error: done.append(error or "killed"))
    loop.set_timer("later", 0.5, lambda: done.append("later"))
    done.append("a second passes")
    children.kill(2)
    loop.run_once(congested=False)
    assert done[1:] == ["killed"]
