"""One paid sandbox, from before its create until its delete, with no moment at which it leaks."""

from __future__ import annotations

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import asdict

from prime_sandboxes import Sandbox

from ..._core.errors import AuthError, BackendUnavailable, StartFailed
from ..._core.tasks import mark_retrieved
from ..._core.watchdog import watchdog
from ._account import Account, Credentials, PlatformError, account_of
from ._checkpoints import no_such_snapshot
from ._config import PrimeConfig
from ._provision import create_request
from ._removal import delete_named, delete_networks, delete_sandbox, remove_orphan

_log = logging.getLogger("anyruntime")

_PAUSES_BETWEEN_LOOKS = (0.0, 0.5, 1.5)
_LATEST_CREATE = 600.0

# A harness may run for days, and the watchdog acts only after it.
_unconfirmed: dict[str, Lease] = {}


class Lease:
    def __init__(self, credentials: Credentials, name: str, config: PrimeConfig) -> None:
        self._credentials, self._name, self._config = credentials, name, config
        self._creating: asyncio.Task[Sandbox] | None = None
        self._id: str | None = None
        self._creating_ended = 0.0
        self._was_refused = self._has_network = False

    async def create(self, account: Account) -> Sandbox:
        """The request goes on if we are cancelled, so that `end` learns the id."""
        if self._config.creates_per_min:
            await account.pacer.wait_for_turn(self._config.creates_per_min)
        self._watch()
        self._creating = asyncio.create_task(self._create(account))
        self._creating.add_done_callback(mark_retrieved)
        await asyncio.wait([self._creating])
        return self._creating.result()

    async def _create(self, account: Account) -> Sandbox:
        request = create_request(self._config, self._name, self._credentials.team)
        seconds = self._config.start_timeout
        try:
            created = await account.call(
                "create a sandbox", account.client.create(request), seconds
            )
        except AuthError:
            self._was_refused = True
            raise
        except PlatformError as error:
            self._was_refused = 400 <= (error.status or 0) < 500
            if error.status == 404 and self._config.snapshot and not self._config.volumes:
                raise no_such_snapshot(self._config.snapshot) from None
            if self._was_refused and error.status != 429:
                raise StartFailed(str(error)) from None
            raise
        self._id = created.id
        self._watch()
        return created

    def note_network(self) -> None:
        self._has_network = True
        self._watch()

    def _watch(self) -> None:
        watchdog.watch(
            self._name,
            remove_orphan,
            credentials=asdict(self._credentials),
            name=self._name,
            sandbox_id=self._id,
            has_network=self._has_network,
        )

    async def end(self) -> None:
        """If this fails, the end of a later sandbox tries again, and at the last the watchdog."""
        if self._creating is None:
            return
        if not self._creating.done():
            await asyncio.wait([self._creating])
        self._creating_ended = self._creating_ended or time.monotonic()
        async with account_of(self._credentials) as account:
            try:
                if not self._id and not await self._delete_if_made(account):
                    _log.warning("Prime has not said whether it made sandbox %s.", self._name)
                    return
                await self._delete_the_rest(account)
            finally:
                if self._creating:
                    _unconfirmed[self._name] = self
            ours = (e for e in list(_unconfirmed.values()) if e._credentials == self._credentials)
            if earlier := next(ours, None):
                await earlier._try_again(account)

    async def _delete_the_rest(self, account: Account) -> None:
        if self._id:
            await delete_sandbox(account, self._id, self._config.start_timeout)
        if self._has_network:
            await delete_networks(account, self._name, self._config.start_timeout)
        self._creating = None
        _unconfirmed.pop(self._name, None)
        watchdog.forget(self._name)

    async def _try_again(self, account: Account) -> None:
        _unconfirmed.pop(self._name, None)  # To the back of the queue.
        is_overdue = time.monotonic() - self._creating_ended > _LATEST_CREATE
        with suppress(BackendUnavailable):
            if self._creating and (
                self._id
                or await delete_named(account, self._name, self._config.start_timeout)
                or is_overdue
            ):
                await self._delete_the_rest(account)
        if self._creating:
            _unconfirmed[self._name] = self

    async def _delete_if_made(self, account: Account) -> bool:
        """Even after a refusal, which may have answered the SDK's second try."""
        for pause in _PAUSES_BETWEEN_LOOKS:
            await asyncio.sleep(pause)
            try:
                found = await delete_named(account, self._name, self._config.start_timeout)
            except BackendUnavailable:
                break
            if found or self._was_refused:
                return True
        return self._was_refused
