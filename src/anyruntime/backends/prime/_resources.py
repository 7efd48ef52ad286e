"""Paid sandboxes, from before their create until their delete. They are deleted only by id."""

from __future__ import annotations

import os
import re
from collections.abc import Awaitable
from typing import TypeVar

from prime_sandboxes import Sandbox

from .. import AuthError, BackendUnavailable, OwnedResource, StartFailed
from ._account import Account, Credentials, PlatformError, account_of, repeated_on_500
from ._config import PrimeConfig
from ._labels import name_label
from ._provision import create_request, no_such_snapshot

T = TypeVar("T")

_PAGE_SIZE = 100
_WATCHDOG_CALL_TIMEOUT = 60.0


class PrimeResource(OwnedResource):
    """Anything in an account that is paid for until it is deleted."""

    patience = 300.0

    def __init__(self, credentials: Credentials, name: str, timeout: float) -> None:
        super().__init__(name, timeout=timeout, location=credentials)
        self._credentials = credentials

    def _was_refused(self, error: Exception) -> bool:
        status = error.status if isinstance(error, PlatformError) else None
        return isinstance(error, AuthError) or 400 <= (status or 0) < 500

    async def remove_orphan(self) -> None:
        os.environ["PRIME_TEAM_ID"] = (
            ""  # The SDK would take no team for the one that is configured.
        )
        os.environ.pop("PRIME_CONTEXT", None)
        self.timeout = _WATCHDOG_CALL_TIMEOUT
        async with account_of(self._credentials):  # All of its tries share one client.
            await super().remove_orphan()


class PaidSandbox(PrimeResource):
    kind = "sandbox"

    id: str | None = None
    has_network = False
    """Whether it may have a LAN network, which goes with it."""

    async def create_from(self, account: Account, config: PrimeConfig) -> Sandbox:
        async def post() -> Sandbox:
            request = create_request(config, self.name, self._credentials.team)
            created = await account.call(
                "create a sandbox", account.client.create(request), self.timeout
            )
            self.id = created.id
            return created

        if config.creates_per_min:
            await account.pacer.wait_for_turn(config.creates_per_min)
        try:
            return await self.create(post)
        except PlatformError as error:
            if error.status == 404 and config.snapshot and not config.volumes:
                raise no_such_snapshot(config.snapshot) from None
            if self._was_refused(error) and error.status != 429:
                raise StartFailed(str(error)) from None
            raise

    async def _delete(self) -> bool:
        async with account_of(self._credentials) as account:
            if self.id is None:
                found = await list_labelled(account, name_label(self.name), self.timeout)
                ids = [sandbox.id for sandbox in found]
            else:
                ids = [self.id]
            for each in ids:
                await _delete_sandbox(account, each, self.timeout)
            if self.has_network:
                await unless_missing(delete_networks(account, self.name, self.timeout))
        return bool(ids)


@repeated_on_500
async def list_labelled(account: Account, label: str, seconds: float) -> list[Sandbox]:
    found: dict[str, Sandbox] = {}
    cursors: list[str | None] = [None]
    while True:
        request = account.client.list(
            team_id=account.credentials.team,
            labels=[label],
            per_page=_PAGE_SIZE,
            exclude_terminated=True,
            cursor=cursors[-1],
        )
        page = await account.call("list sandboxes", request, seconds)
        # What is deleted must not rest on the server's filter alone.
        found.update({s.id: s for s in page.sandboxes if label in s.labels})
        if not page.next_cursor and not page.has_next:
            return list(found.values())
        if page.next_cursor in cursors:
            raise BackendUnavailable(
                "Prime's list of sandboxes does not lead to its next page. Try again later."
            )
        cursors.append(page.next_cursor)


async def unless_missing(call: Awaitable[T]) -> T | None:
    try:
        return await call
    except PlatformError as error:
        if error.status != 404:
            raise
    return None


@repeated_on_500
async def _delete_sandbox(account: Account, sandbox_id: str, seconds: float) -> None:
    # The SDK pastes it into a path, which could then be the route that deletes them all.
    if not re.fullmatch(r"\w[\w.-]*", sandbox_id):
        raise BackendUnavailable(
            "Prime gave a sandbox no usable id, so it cannot be deleted. Report this."
        )
    await account.poller.release(sandbox_id)
    request = account.client.delete(sandbox_id)
    await unless_missing(account.call(f"delete sandbox {sandbox_id}", request, seconds))


async def delete_networks(account: Account, name: str, seconds: float, but: str = "") -> None:
    """By name, as a create whose reply was cut can make two."""
    client = account.client
    request = client.list_lan_networks(account.credentials.team)
    for network in await account.call("list LAN networks", request, seconds):
        if network.name == name and network.id != but:
            deleting = client.delete_lan_network(network.id)
            await unless_missing(account.call("delete a LAN network", deleting, seconds))
