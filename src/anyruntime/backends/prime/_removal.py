"""Finding our sandboxes and deleting them. Only ever by id: there is no bulk delete here."""

from __future__ import annotations

import asyncio
import os
import re
import time
from collections.abc import Awaitable
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, TypeVar

from prime_sandboxes import Sandbox

from ..._core.errors import BackendUnavailable
from ._account import Account, Credentials, PlatformError, account_of, repeated_on_500
from ._labels import name_label

T = TypeVar("T")

_PAGE_SIZE = 100
WATCHDOG_PATIENCE = 300.0
# How long a create that was sent before the harness died may take to show.
LATE_CREATES = 60.0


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
async def delete_sandbox(account: Account, sandbox_id: str, seconds: float) -> None:
    # The SDK pastes it into a path, which could then be the route that deletes them all.
    if not re.fullmatch(r"\w[\w.-]*", sandbox_id):
        raise BackendUnavailable(
            "Prime gave a sandbox no usable id, so it cannot be deleted. Report this."
        )
    await account.poller.release(sandbox_id)
    request = account.client.delete(sandbox_id)
    await unless_missing(account.call(f"delete sandbox {sandbox_id}", request, seconds))


async def delete_named(account: Account, name: str, seconds: float) -> bool:
    """Returns whether there was one."""
    found = await list_labelled(account, name_label(name), seconds)
    for sandbox in found:
        await delete_sandbox(account, sandbox.id, seconds)
    return bool(found)


async def delete_networks(account: Account, name: str, seconds: float, but: str = "") -> None:
    """By name, as a create whose reply was cut can make two."""
    client = account.client
    request = client.list_lan_networks(account.credentials.team)
    for network in await account.call("list LAN networks", request, seconds):
        if network.name == name and network.id != but:
            deleting = client.delete_lan_network(network.id)
            await unless_missing(account.call("delete a LAN network", deleting, seconds))


def orphans_account(credentials: dict[str, Any]) -> AbstractAsyncContextManager[Account]:
    """Only in the watchdog, whose environment this changes."""
    os.environ["PRIME_TEAM_ID"] = ""  # The SDK would take no team for the one that is configured.
    os.environ.pop("PRIME_CONTEXT", None)
    return account_of(Credentials(**credentials))


async def remove_orphan(
    credentials: dict[str, Any], name: str, sandbox_id: str | None, has_network: bool
) -> None:
    """Run by the watchdog. With no id, the create may still be on its way."""
    began, seconds = time.monotonic(), LATE_CREATES
    async with orphans_account(credentials) as account:
        while (waited := time.monotonic() - began) < WATCHDOG_PATIENCE:
            with suppress(PlatformError):
                if sandbox_id:
                    await delete_sandbox(account, sandbox_id, seconds)
                if has_network:
                    await delete_networks(account, name, seconds)
                if sandbox_id or await delete_named(account, name, seconds) or waited > seconds:
                    return
            await asyncio.sleep(1 + waited / 4)
