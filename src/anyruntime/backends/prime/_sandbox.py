"""A running sandbox: deadlines for calls into it, and what a failed one means."""

from __future__ import annotations

import asyncio
import copy
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from prime_sandboxes import (
    CommandTimeoutError,
    SandboxNotRunningError,
)
from prime_sandboxes import Sandbox as SandboxRecord

from ..errors import (
    BackendUnavailable,
    GoneReason,
    SandboxError,
    SandboxGone,
    SandboxUnreachable,
    gone,
)
from ..utils import TaskSet, cancel_all, silent_at_most, timestamp_of
from ._account import SDK_ERRORS, Account
from ._config import PrimeConfig

_STATUS_TIMEOUT = 10.0
_CLOCK_SKEW = 60.0
_ENDED = ("TERMINATING", "TERMINATED", "TIMEOUT", "ERROR")


class Sandbox:
    def __init__(
        self,
        account: Account,
        sandbox_id: str,
        name: str,
        config: PrimeConfig,
        on_end: Callable[[SandboxGone], None],
    ) -> None:
        self.account, self.client = account, account.client
        self.id, self.name, self.config = sandbox_id, name, config
        self.ended: SandboxGone | None = None
        self.is_being_deleted = self._is_paused = False
        self._on_end = on_end
        self._interrupts: set[asyncio.Timeout] = set()
        self._settled = asyncio.Event()
        self.background = TaskSet(quiet=True)
        """This holds work that may outlast its caller, until `close` cancels it."""

    def end(self, why: SandboxGone) -> SandboxGone:
        """Fail every call in flight, and return the error for the caller to raise."""
        if self.ended is None:
            self.ended = why
            for interrupt in self._interrupts:
                interrupt.reschedule(0)
            self._on_end(why)
        return copy.copy(self.ended)

    async def close(self) -> None:
        """Wait for the calls that `end` failed. The SDK's client must outlive their handles."""
        while self._interrupts:
            self._settled.clear()
            await self._settled.wait()
        await cancel_all(self.background)

    @asynccontextmanager
    async def while_running(self) -> AsyncIterator[None]:
        """Raise SandboxGone as soon as the sandbox is known to have ended."""
        if self.ended:
            raise copy.copy(self.ended)
        try:
            async with asyncio.timeout(None) as interrupt:
                self._interrupts.add(interrupt)
                try:
                    yield
                finally:
                    self._interrupts.remove(interrupt)
                    self._settled.set()
        except TimeoutError:
            if self.ended and interrupt.expired():
                raise copy.copy(self.ended) from None
            raise

    @asynccontextmanager
    async def calling(self, seconds: float | None = None) -> AsyncIterator[None]:
        """Translate the errors of SDK calls into the sandbox, and give them a deadline."""
        async with self.while_running():
            try:
                async with silent_at_most(seconds or self.config.response_timeout):
                    yield
            except SandboxError:
                raise
            except (TimeoutError, CommandTimeoutError):  # The SDK's text would quote the command.
                raise await self.explain("no answer came in time (`response_timeout`)") from None
            except SandboxNotRunningError:
                raise await self.explain("its gateway does not know it") from None
            except SDK_ERRORS as error:
                self.account.raise_if_denied(error)
                raise await self.explain(self.account.redact(error)) from None

    async def explain(self, cause: str) -> SandboxError:
        """Return the error for a failed call, after asking Prime whether the sandbox has ended."""
        self._is_paused = False
        with suppress(BackendUnavailable):
            await self.check_running()
        if self.ended:
            return copy.copy(self.ended)
        if self._is_paused:
            return SandboxUnreachable(f"Sandbox {self.name} is paused. Resume it on Prime first.")
        return SandboxUnreachable(f"A call to sandbox {self.name} failed: {cause}. Try again.")

    async def set_lifetime(self, seconds: float) -> None:
        """Prime counts whole minutes from the start, and its SDK has no method for this."""
        call, timeout = self.account.call, self.config.response_timeout
        async with self.while_running():
            found = await call("show it", self.client.get(self.id), timeout)
            age = time.time() - timestamp_of(found.started_at or found.created_at)
            minutes = math.ceil((max(age, 0) + seconds + _CLOCK_SKEW) / 60)
            body = {"timeout_minutes": max(minutes, found.idle_timeout_minutes or 0)}
            request = self.client.client.request("PUT", f"/sandbox/{self.id}/timeout", json=body)
            await call("change the lifetime", request, timeout)

    async def check_running(self) -> bool:
        """Ask Prime whether the sandbox runs. If it has ended, fail the calls in flight."""
        seconds = min(self.config.response_timeout, _STATUS_TIMEOUT)
        found = await self.account.call_if_exists("show it", self.client.get(self.id), seconds)
        if not found:
            self.end(gone(self.name, "lost", "it was deleted from outside"))
            return False
        if found.status in _ENDED:
            said = found.error_message or found.termination_reason or found.error_type
            cause = self.account.redact(f"Prime reports {said or found.status}")
            self.end(gone(self.name, _reason(found), cause))
        self._is_paused = found.status == "PAUSED"
        return found.status == "RUNNING"


def _reason(found: SandboxRecord) -> GoneReason:
    said = f"{found.termination_reason} {found.error_type} {found.error_message}".lower()
    if found.error_type == "OOM_KILLED":
        return "out_of_memory"
    if "idle" in said:
        return "idle"
    if "TIMEOUT" not in (found.status, found.error_type) and "timeout" not in said:
        return "lost"
    # Prime does not always say whether the lifetime or the idle timeout ran out.
    age = ((found.terminated_at or found.updated_at) - found.created_at).total_seconds()
    is_early = found.timeout_minutes < 0 or age < found.timeout_minutes * 60
    return "idle" if found.idle_timeout_minutes and is_early else "lifetime"
