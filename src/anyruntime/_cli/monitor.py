"""Following the sandboxes of some backends, and what each uses, for `runtime top`.

Each listing and each reading is a task of its own, so one that is stuck holds up no other.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence

from .._core import inventory
from .._core.config import RuntimeConfig
from .._core.errors import BackendUnavailable, Unsupported
from .._core.owner import SandboxInfo
from .._core.runtime import Runtime
from .._core.tasks import TaskSet, as_tasks, cancel_all
from .._core.usage import Usage

# A listing or a reading that takes longer than this many seconds counts as stuck.
PATIENCE = 5.0
# Each connection starts a Python, so only this many begin at once. A slow one gives its turn up.
_MOST_CONNECTING, _LONGEST_TURN = 8, 1.0
_FIRST_RETRY_AFTER, _LONGEST_RETRY_AFTER = 1.0, 60.0
_NO_ANSWER = f"It gave no answer in {PATIENCE:g} s."


class Meter:
    """Reads one sandbox's usage: from its backend, or else from its guest.

    A visit takes a little of most sandboxes' memory, which one at its limit cannot spare.
    """

    def __init__(
        self, config: RuntimeConfig, sandbox: SandboxInfo, turns: asyncio.Semaphore
    ) -> None:
        self.config, self.sandbox, self._turns = config, sandbox, turns
        self.task: asyncio.Task[None] | None = None
        self._visitor: Runtime | None = None
        self._next_visit, self._retry_after = 0.0, _FIRST_RETRY_AFTER
        self._usage = Usage()
        self._cpu_percent: float | None = None
        self._asked_at: float | None = None
        self._read_at = 0.0
        self._failure: str | None = None

    @property
    def _is_stuck(self) -> bool:
        return self._asked_at is not None and time.monotonic() - self._asked_at >= PATIENCE

    @property
    def usage(self) -> Usage:
        """The latest figures. A sandbox that is stuck has none, as they would pass for new."""
        return Usage() if self._is_stuck else self._usage

    @property
    def cpu_percent(self) -> float | None:
        """The share of one core that it took between the last two readings."""
        return None if self._is_stuck else self._cpu_percent

    @property
    def problem(self) -> str | None:
        """Why it has no figures, if it has none."""
        if self.usage != Usage():
            return None
        return _NO_ANSWER if self._is_stuck or not self._failure else self._failure

    async def read(self) -> None:
        self._asked_at = time.monotonic()
        try:
            usage = Usage()
            if not self._visitor:
                usage = await inventory.usage_of(self.config, self.sandbox)
            if usage == Usage() and self.sandbox.is_running:
                usage = await self._ask_guest() or usage
        except Exception as error:  # No sandbox may cost the others their table.
            usage, self._failure = Usage(), str(error)
        now, before, after = time.monotonic(), self._usage.cpu_seconds, usage.cpu_seconds
        self._cpu_percent = None
        if before is not None and after is not None and now > self._read_at:
            self._cpu_percent = 100 * max(0.0, after - before) / (now - self._read_at)
        self._usage, self._read_at, self._asked_at = usage, now, None

    async def _ask_guest(self) -> Usage | None:
        if time.monotonic() < self._next_visit:
            return None
        try:
            if not self._visitor:
                await self._connect()
            assert self._visitor
            usage = await self._visitor.usage()
        except Exception as error:
            wait = float("inf") if isinstance(error, Unsupported) else self._retry_after
            self._next_visit, self._failure = time.monotonic() + wait, str(error)
            self._retry_after = min(2 * self._retry_after, _LONGEST_RETRY_AFTER)
            if self._visitor:
                await self._leave()
            return None
        self._retry_after, self._failure = _FIRST_RETRY_AFTER, "Its guest has no figures."
        return usage

    async def _connect(self) -> None:
        async def connect() -> None:
            self._visitor = await inventory.observe(self.config, self.sandbox)

        await self._turns.acquire()
        async with as_tasks(connect()) as (connecting,):
            try:
                await asyncio.wait([connecting], timeout=_LONGEST_TURN)
            finally:
                self._turns.release()
            await connecting

    async def _leave(self) -> None:
        visitor, self._visitor = self._visitor, None
        if visitor:
            await visitor._lifecycle.stop(quietly=True)

    async def close(self) -> None:
        try:
            await cancel_all([self.task] if self.task else [])
        finally:
            await self._leave()


class Monitor:
    """Keeps a meter for each sandbox that `is_wanted` picks. It must be closed."""

    def __init__(
        self, configs: Sequence[RuntimeConfig], is_wanted: Callable[[SandboxInfo], bool]
    ) -> None:
        self._configs, self._is_wanted = configs, is_wanted
        self._meters: dict[str, Meter] = {}
        self._listings: dict[str, tuple[asyncio.Task[None], float]] = {}
        self._failures: dict[str, Exception] = {}
        self._asking, self._closing = TaskSet(), TaskSet()
        self._turns = asyncio.Semaphore(_MOST_CONNECTING)

    @property
    def meters(self) -> list[Meter]:
        """One for each sandbox, oldest first."""
        return sorted(self._meters.values(), key=lambda meter: meter.sandbox.created)

    @property
    def failures(self) -> dict[str, Exception]:
        """Why each backend that could not be listed was not."""
        stuck: dict[str, Exception] = {
            backend: BackendUnavailable(_NO_ANSWER)
            for backend, (task, began) in self._listings.items()
            if not task.done() and time.monotonic() - began >= PATIENCE
        }
        return self._failures | stuck

    def refresh(self) -> None:
        """Begin to list each backend and read each sandbox, unless the last try is still going."""
        for config in self._configs:
            if config.type not in self._listings or self._listings[config.type][0].done():
                task = self._asking.start(self._list(config))
                self._listings[config.type] = task, time.monotonic()
        for meter in self._meters.values():
            if meter.task and meter.task.done():
                meter.task = self._asking.start(meter.read())

    async def refresh_and_wait(self) -> None:
        """Return once all have answered, but for those that are stuck."""
        stuck = set(self._asking)
        self.refresh()
        while waiting := self._asking - stuck:
            done, _ = await asyncio.wait(waiting, timeout=PATIENCE, return_when="FIRST_COMPLETED")
            if not done:
                return

    async def _list(self, config: RuntimeConfig) -> None:
        try:
            listed = await inventory.list_sandboxes(config)
        except Exception as error:
            listed, self._failures[config.type] = [], error
        else:
            self._failures.pop(config.type, None)
        found = {sandbox.id: sandbox for sandbox in listed if self._is_wanted(sandbox)}
        for key, meter in [*self._meters.items()]:
            if meter.config is config and key not in found:
                self._closing.start(self._meters.pop(key).close())
        for key, sandbox in found.items():
            if key not in self._meters:
                meter = self._meters[key] = Meter(config, sandbox, self._turns)
                meter.task = self._asking.start(meter.read())
            elif self._meters[key].config is config:  # Two backends may share one engine.
                self._meters[key].sandbox = sandbox

    async def aclose(self) -> None:
        await cancel_all(self._asking)
        await asyncio.gather(*self._closing, *(meter.close() for meter in self._meters.values()))
