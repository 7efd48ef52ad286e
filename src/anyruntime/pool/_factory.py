"""Making a pool's sandboxes: starting them with retries, and running or restoring the set-up."""

from __future__ import annotations

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import tenacity

from .._core.capabilities import Capability
from .._core.errors import (
    AuthError,
    ConfigError,
    SandboxError,
    SandboxGone,
    StartFailed,
    UnknownUser,
    Unsupported,
    WrongType,
)
from .._core.factory import create
from .._core.inventory import list_snapshots
from .._core.retries import retrying
from .._core.runtime import Runtime
from .._core.snapshots import Snapshot
from .._core.tasks import as_tasks, on_failure, uninterrupted

Setup = Callable[[Runtime], Awaitable[object]]

_log = logging.getLogger("anyruntime.pool")

_ATTEMPTS = 4
_FIRST_RETRY_AFTER = 0.25
# A spare may wait for this share of `lifetime` and `idle_timeout`. Its user gets the rest.
_WAIT_SHARE = 0.25


def is_transient(error: BaseException) -> bool:
    permanent = (ConfigError, AuthError, Unsupported, UnknownUser)
    return isinstance(error, SandboxError) and not isinstance(error, permanent)


def _log_retry(state: tenacity.RetryCallState) -> None:
    error = state.outcome and state.outcome.exception()
    _log.info("Attempt %d of %d failed: %s", state.attempt_number, _ATTEMPTS, error)


def _retrying(if_error: Callable[[BaseException], bool]) -> tenacity.AsyncRetrying:
    pause = _FIRST_RETRY_AFTER
    return retrying(
        if_error, attempts=_ATTEMPTS, pause=pause, jitter=pause, before_sleep=_log_retry
    )


class SetupFailed(Exception):
    """Carries the error of a user's `setup`, which is never retried, whatever its type."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class SandboxFactory:
    """Makes and destroys sandboxes like `template`, which is itself never started."""

    def __init__(self, template: Runtime, setup: Setup | None, setup_each: bool) -> None:
        self._config, self._setup = template.config, setup
        self._required = template._required
        self._wants_snapshot = (
            setup is not None and not setup_each and Capability.SNAPSHOTS in template.capabilities
        )
        self._snapshot: Snapshot | None = None
        self._working_snapshot: Snapshot | None = None
        self._copy_options: dict[str, Any] = {}
        self._made: set[Runtime] = set()

    @property
    def is_prepared(self) -> bool:
        """False while the set-up has yet to be saved. Calls of `make` must then not overlap."""
        return not self._wants_snapshot or self._snapshot is not None

    async def make(self) -> tuple[Runtime, float] | None:
        """Return a ready sandbox and how long it may wait, or None if the snapshot changed."""
        now = asyncio.get_running_loop().time
        snapshot = self._snapshot
        try:
            rt: Runtime = await _retrying(is_transient)(self._start, snapshot)
        except StartFailed:
            # If the snapshot never worked, setting up again could go on silently for ever.
            if snapshot and await self._has_lost(snapshot) and snapshot is self._working_snapshot:
                return None
            raise
        self._working_snapshot = snapshot or self._working_snapshot
        started = now()
        async with on_failure(lambda: self.destroy(rt)):
            if self._setup and not snapshot:
                await _set_up(rt, self._setup)
                if self._wants_snapshot and await self._save(rt):
                    return None
        life_left = (self._config.lifetime or float("inf")) - (now() - started)
        return rt, _WAIT_SHARE * min(life_left, self._config.idle_timeout or float("inf"))

    async def _start(self, snapshot: Snapshot | None) -> Runtime:
        options = {**self._copy_options, "snapshot": snapshot.id} if snapshot else {}
        self._made.add(rt := create(self._config, require=self._required, **options))
        async with on_failure(lambda: self.destroy(rt)):
            await rt.start()
            await _check_alive(rt, "as soon as it had started")
        return rt._twin  # We keep `rt` alive, so callers can have the object that hooks see.

    async def _save(self, rt: Runtime) -> bool:
        """Snapshot `rt` and destroy it, as no copy has its processes. Return False if refused."""

        async def take() -> None:
            self._snapshot = snapshot = await rt.snapshot(keep=False)
            self._copy_options = {"network": rt.network_policy}
            _log.info("Saved the set-up of sandbox %s as %s", rt.name, snapshot.id)

        async def attempt() -> None:
            # `close` must learn of the snapshot, which may not be deletable while `rt` runs.
            await uninterrupted(take())

        try:
            await _retrying(lambda e: is_transient(e) and not isinstance(e, SandboxGone))(attempt)
        except Unsupported as error:
            _log.warning("setup will run in every sandbox, as it cannot be saved: %s", error)
            self._wants_snapshot = False
            return False
        await self.destroy(rt)
        return True

    async def _has_lost(self, snapshot: Snapshot) -> bool:
        with suppress(SandboxError):
            if all(found.id != snapshot.id for found in await list_snapshots(self._config)):
                await snapshot.delete()  # The watchdog still knows it.
                if self._snapshot is snapshot:
                    _log.warning("The snapshot %s was deleted, so setup runs again", snapshot.id)
                    self._snapshot = None
                return True
        return False

    async def destroy(self, rt: Runtime) -> None:
        """Stop a sandbox. A failure is logged, and `close` tries again."""
        try:
            await rt.stop()
        except Exception as error:
            _log.warning("Sandbox %s could not be removed: %s", rt.name, error)
        else:
            self._made.discard(rt)

    async def close(self) -> None:
        """Remove every sandbox and the snapshot, once no `make` runs. It is safe to repeat."""
        stops = await asyncio.gather(*(rt.stop() for rt in self._made), return_exceptions=True)
        errors = [error for error in stops if error]
        try:
            if self._snapshot:
                await _retrying(is_transient)(self._snapshot.delete)
                self._snapshot = None
        finally:
            if errors:  # A sandbox that remains is why the snapshot could not be deleted.
                raise errors[0]
        self._made.clear()


async def _set_up(rt: Runtime, setup: Setup) -> None:
    async def call() -> None:
        if not inspect.isawaitable(work := setup(rt)):
            raise WrongType("setup must be an `async def`. anyruntime.sync.Pool takes a plain one.")
        await work

    # `setup` gets a task of its own, so that it cannot swallow our cancellation.
    async with as_tasks(call()) as (task,):
        await asyncio.wait([task])
    if task.cancelled():
        raise SetupFailed(SandboxError("setup awaited something that was cancelled. Catch that."))
    if error := task.exception():
        raise SetupFailed(error)
    await _check_alive(rt, "during setup")


async def _check_alive(rt: Runtime, when: str) -> None:
    if not await rt.alive():
        raise StartFailed(
            f"Sandbox {rt.name} ended {when}. Check `lifetime`, `idle_timeout` and `memory_gb`, "
            "and that nothing stops it."
        )
