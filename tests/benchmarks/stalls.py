"""How long each callback holds the event loop, less what other processes took from it."""

import asyncio
import gc
import os
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass


@dataclass
class Stalls:
    """The longest of each, in seconds. They may be of different callbacks."""

    own: float = 0
    """Computing, or asleep in a blocking call: all but the wait for a free core."""
    cpu: float = 0
    wall: float = 0
    collector: float = 0
    """CPU time of one garbage collection, which counts towards its callback too."""
    without_collector: float = 0
    """As `own`, less the garbage collections of any thread, which hold up all the others."""
    culprit: str = ""


class _RunQueue:
    """Linux counts the time for which this thread could have run, but had no core."""

    def __init__(self):
        self._fd = os.open("/proc/thread-self/schedstat", os.O_RDONLY)

    def waited(self):
        return int(os.pread(self._fd, 100, 0).split()[1]) / 1e9

    def close(self):
        os.close(self._fd)


def _describe(handle):
    task = getattr(handle._callback, "__self__", None)
    return task.get_coro().__qualname__ if isinstance(task, asyncio.Task) else repr(handle)[:100]


@contextmanager
def watching_stalls():
    """For an event loop on this thread, which must be the only one."""
    stalls, run = Stalls(), asyncio.Handle._run
    collection_began = collecting = 0

    def timed_run(handle):
        nonlocal collecting
        collecting = 0
        waited, cpu, wall = queue.waited(), time.thread_time(), time.perf_counter()
        run(handle)
        wall, cpu = time.perf_counter() - wall, time.thread_time() - cpu
        own = max(cpu, wall - (queue.waited() - waited))
        if own > stalls.own:
            stalls.own, stalls.culprit = own, _describe(handle)
        stalls.without_collector = max(stalls.without_collector, own - collecting)
        stalls.cpu, stalls.wall = max(stalls.cpu, cpu), max(stalls.wall, wall)

    def timed_collection(phase, _):
        nonlocal collection_began, collecting
        if phase == "start":
            collection_began = time.thread_time()
        else:
            seconds = time.thread_time() - collection_began
            stalls.collector, collecting = max(stalls.collector, seconds), collecting + seconds

    with closing(_RunQueue()) as queue:
        asyncio.Handle._run = timed_run
        gc.callbacks.append(timed_collection)
        try:
            yield stalls
        finally:
            asyncio.Handle._run = run
            gc.callbacks.remove(timed_collection)
