"""The time between a deadline's SIGINT and its SIGKILL."""

from __future__ import annotations

import time

from . import process_tree
from .loop import Callback, Loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

_FIRST_LOOK, _LONGEST_PAUSE = 0.005, 0.2


class Grace:
    """Calls `end` once the time is up, or sooner if all the processes that `find` lists have died.

    `find` returns None while one is known to be alive.
    """

    def __init__(
        self, loop: Loop, seconds: float, find: Callable[[], list[int] | None], end: Callback
    ) -> None:
        self._loop, self._find, self._end = loop, find, end
        self._ends_at, self._pause = time.monotonic() + seconds, _FIRST_LOOK
        self._wait()

    def cancel(self) -> None:
        self._loop.clear_timer(self)

    def _wait(self) -> None:
        self._loop.set_timer(self, min(self._pause, self._ends_at - time.monotonic()), self._look)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def _look(self) -> None:
        if time.monotonic() >= self._ends_at or self._have_all_died():
            self._end()
        else:
            self._wait()

    def _have_all_died(self) -> bool:
        try:
            pids = self._find()
            return pids is not None and all(map(process_tree.has_died, pids))
        except OSError:  # We are out of descriptors.
            return False
