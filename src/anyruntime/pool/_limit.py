"""The limit that many pools share, and the checks of a pool's numbers."""

from __future__ import annotations

import asyncio
import math
import os

from .._core.errors import ConfigError, SandboxError
from ._scheduler import Scheduler


class PoolLimit:
    """One limit for many pools, each of which is given it as `limit`.

    Together they have at most `max_live` sandboxes, of which at most `max_starting` are starting
    or being set up. None sets no limit. Callers are served in order across the pools, and a spare
    is destroyed when a caller of another pool needs its room.
    """

    def __init__(self, *, max_live: int | None = None, max_starting: int | None = None) -> None:
        self._max_live = check_limit(max_live, "max_live")
        self._max_starting = check_limit(max_starting, "max_starting")
        self._scheduler: Scheduler | None = None

    def __repr__(self) -> str:
        limits = {"max_live": self._max_live, "max_starting": self._max_starting}
        return f"PoolLimit({', '.join(f'{k}={v}' for k, v in limits.items() if v != math.inf)})"

    @property
    def live(self) -> int:
        """The number of sandboxes that are starting, spare, in use or being destroyed."""
        return self._scheduler.total.live if self._scheduler else 0

    @property
    def starting(self) -> int:
        """The number of sandboxes that are starting or being set up."""
        return self._scheduler.total.starting if self._scheduler else 0

    def _scheduler_here(self) -> Scheduler:
        """Return the scheduler for a pool that starts on the running event loop."""
        last = self._scheduler
        if last and (last.loop, last.pid) == (asyncio.get_running_loop(), os.getpid()):
            return last
        if last and last.has_pools and not last.loop.is_closed():
            raise SandboxError(
                f"{self!r} has open pools on another event loop, or in the process of which this "
                "one is a fork. Make another limit here, or use anyruntime.sync.Pool for all of "
                "its pools, which works from any thread."
            )
        self._scheduler = Scheduler(self._max_live, self._max_starting)
        return self._scheduler


def check_count(value: int, what: str, least: int) -> int:
    if type(value) is not int or value < least:
        raise ConfigError(f"{what} must be a whole number from {least} up, not {value!r}.")
    return value


def check_limit(value: int | None, what: str) -> float:
    return math.inf if value is None else check_count(value, what, 1)
