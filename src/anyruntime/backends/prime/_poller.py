"""Asking after many jobs in few requests."""

from __future__ import annotations

import asyncio
import heapq
from contextlib import suppress
from dataclasses import dataclass

from prime_sandboxes import AsyncSandboxClient, BackgroundJob

from ..utils import cancel_all

_BATCH_SIZE = 100
_BATCHES_AT_ONCE = 16
# A job is asked after again when it is this much older, within these bounds.
_BACKOFF, _SHORTEST_WAIT, _LONGEST_WAIT = 0.25, 0.02, 3.0
# The more jobs there are, the longer a round waits for its batch to fill.
_GAP_PER_JOB, _LONGEST_GAP = 0.002, 0.25
_WAIT_AFTER_FAILURE, _FAILURES_BEFORE_DOUBT, _LONGEST_PATIENCE = 1.0, 2, 15.0
_GRACE_BEFORE_DELETE = 0.5


@dataclass(eq=False)
class _Watch:
    job: BackgroundJob
    began: float
    patience: float
    completed: asyncio.Future[None]
    due: float = 0.0
    failures: int = 0


class Poller:
    def __init__(self, client: AsyncSandboxClient) -> None:
        self._client, self._loop = client, asyncio.get_running_loop()
        self._waiting: set[_Watch] = set()
        self._batches: dict[asyncio.Task[None], list[_Watch]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._last_round = 0.0

    async def wait(self, job: BackgroundJob, began: float, patience: float) -> None:
        """Return once the job has completed, or the platform finds fault with it, or fails."""
        patience = min(patience, _LONGEST_PATIENCE)
        watch = _Watch(job, began, patience, self._loop.create_future())
        self._ask_again(watch)
        try:
            await watch.completed
        finally:
            self._waiting.discard(watch)

    async def release(self, sandbox_id: str) -> None:
        """The SDK deletes a sandbox only once the requests that name it have ended."""
        naming = [
            task
            for task, batch in self._batches.items()
            if any(watch.job.sandbox_id == sandbox_id for watch in batch)
        ]
        if naming:
            await asyncio.wait(naming, timeout=_GRACE_BEFORE_DELETE)
            await cancel_all(naming)

    async def close(self) -> None:
        await cancel_all(list(self._batches))
        if self._timer:
            self._timer.cancel()

    def _ask_again(self, watch: _Watch, at_least: float = _SHORTEST_WAIT) -> None:
        now = self._loop.time()
        watch.due = now + max(at_least, min((now - watch.began) * _BACKOFF, _LONGEST_WAIT))
        self._waiting.add(watch)
        self._plan_round(watch.due)

    def _plan_round(self, due: float) -> None:
        due = max(due, self._last_round + min(len(self._waiting) * _GAP_PER_JOB, _LONGEST_GAP))
        if self._timer is None or due < self._timer.when():
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(due, self._round)

    def _round(self) -> None:
        self._timer, now = None, self._loop.time()
        due = sum(watch.due <= now for watch in self._waiting)
        batches = min(-(-due // _BATCH_SIZE), _BATCHES_AT_ONCE - len(self._batches))
        # Jobs that are not yet due ride along where there is room.
        chosen = heapq.nsmallest(batches * _BATCH_SIZE, self._waiting, key=lambda watch: watch.due)
        self._waiting.difference_update(chosen)
        for first in range(0, len(chosen), _BATCH_SIZE):
            batch = chosen[first : first + _BATCH_SIZE]
            task = asyncio.create_task(self._ask(batch))
            self._batches[task] = batch
            task.add_done_callback(self._batch_ended)
        if due:
            self._last_round = now
        if self._waiting:
            self._plan_round(min(watch.due for watch in self._waiting))

    def _batch_ended(self, task: asyncio.Task[None]) -> None:
        for watch in self._batches.pop(task):
            if not watch.completed.done():
                self._ask_again(watch, _WAIT_AFTER_FAILURE if watch.failures else _SHORTEST_WAIT)

    async def _ask(self, batch: list[_Watch]) -> None:
        while batch := [watch for watch in batch if not watch.completed.done()]:
            try:
                async with asyncio.timeout(max(watch.patience for watch in batch)):
                    statuses = await self._client.get_background_job_statuses(
                        [watch.job for watch in batch]
                    )
            except Exception as error:
                # The SDK fails the whole call for one bad entry, and names it only in its text.
                text = str(error)
                named = [watch for watch in batch if watch.job.job_id in text]
                named = named or [watch for watch in batch if watch.job.sandbox_id in text]
                for watch in named:
                    _settle(watch)
                if not named:
                    return _note_outage(batch)
            else:
                for watch, status in zip(batch, statuses, strict=True):
                    watch.failures = 0
                    if status.completed:
                        _settle(watch)
                break
        return None


def _note_outage(batch: list[_Watch]) -> None:
    for watch in batch:
        watch.failures += 1
        if watch.failures >= _FAILURES_BEFORE_DOUBT:
            _settle(watch)


def _settle(watch: _Watch) -> None:
    with suppress(asyncio.InvalidStateError):  # Its caller has left.
        watch.completed.set_result(None)
