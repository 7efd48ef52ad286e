"""What the platform itself enforces: the egress policy, and ports that are open to the world."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from prime_sandboxes import LanRule

from .. import Endpoint
from ..errors import BackendUnavailable, SandboxUnreachable, UnsupportedOption, gone
from ..options import NetworkPolicy
from ..utils import on_failure, poll, uninterrupted
from ._account import PlatformError
from ._config import egress_lists
from ._resources import SandboxResource, delete_networks
from ._sandbox import Sandbox

T = TypeVar("T")


async def _call(sandbox: Sandbox, action: str, request: Callable[[], Awaitable[T]]) -> T:
    async with sandbox.while_running():
        return await sandbox.account.call(action, request(), sandbox.config.response_timeout)


async def _until(sandbox: Sandbox, what: str, is_so: Callable[[], Awaitable[bool]]) -> None:
    seconds = sandbox.config.start_timeout
    if not await poll(is_so, seconds=seconds, pause=0.05, longest=2):
        raise SandboxUnreachable(
            f"Prime did not apply {what} in {seconds:g} s. Try again, or raise `start_timeout`."
        )


async def await_policy(sandbox: Sandbox) -> None:
    async def is_applied() -> bool:
        request = partial(sandbox.client.get_network, sandbox.id)
        return (await _call(sandbox, "show the network policy", request)).applied

    await _until(sandbox, "the network policy", is_applied)


async def apply_policy(sandbox: Sandbox, policy: NetworkPolicy) -> None:
    kind, entries = egress_lists(policy)
    allow, deny = (entries, None) if kind == "allow" else (None, entries)
    request = partial(sandbox.client.set_network, sandbox.id, allow=allow, deny=deny)
    if not (await _call(sandbox, "change the network policy", request)).applied:
        await await_policy(sandbox)


async def set_policy(sandbox: Sandbox, policy: NetworkPolicy) -> None:
    """Change the egress policy. If the outcome is unknown, the sandbox is stopped."""
    try:
        await apply_policy(sandbox, policy)
    except (BackendUnavailable, SandboxUnreachable) as error:
        await sandbox.explain("")
        if isinstance(error, PlatformError) and error.status in (400, 422) and not sandbox.ended:
            raise UnsupportedOption(str(error), "network") from None
        cause = f"its network could not be changed, so it was stopped ({error})"
        raise sandbox.end(gone(sandbox.name, "lost", cause)) from None


class PublicPorts:
    """Opens ports through a LAN network of the sandbox's own, whose rule lets the internet in."""

    def __init__(self, sandbox: Sandbox, resource: SandboxResource) -> None:
        self._sandbox, self._resource = sandbox, resource
        self._open: Counter[int] = Counter()
        self._network: str | None = None
        self._changing = asyncio.Lock()

    async def expose(self, port: int) -> Endpoint:
        is_open = True

        async def close() -> None:
            nonlocal is_open
            if is_open:
                is_open, self._open[port] = False, self._open[port] - 1
            if not self._sandbox.ended:
                await self._apply()

        self._open[port] += 1
        host = f"{port}-{self._sandbox.id}.{self._sandbox.config.public_domain}"
        endpoint = Endpoint(host, 443, close, url=f"https://{host}")
        async with on_failure(lambda: self._sandbox.background.start(close())):
            await uninterrupted(self._apply())
        return endpoint

    async def _apply(self) -> None:
        sandbox, client = self._sandbox, self._sandbox.client
        async with self._changing:
            ports = sorted(+self._open)
            rule = LanRule.model_validate({"from": "internet", "to": "*", "ports": ports})
            try:
                if self._network is None and not ports:
                    return
                network = self._network or await self._create()
                setting = partial(client.set_lan_rules, network, [rule] if ports else [])
                await _call(sandbox, "change the LAN rules", setting)
                await _until(sandbox, "the LAN rules", partial(self._is_synced, network))
            except PlatformError as error:
                raise await sandbox.explain(error.reason) from None

    async def _create(self) -> str:
        sandbox, account = self._sandbox, self._sandbox.account
        self._resource.has_network = True
        self._resource.own()
        team = account.credentials.team
        create = partial(account.client.create_lan_network, sandbox.name, team, [])
        network = (await _call(sandbox, "make a LAN network", create)).id
        await delete_networks(account, sandbox.name, sandbox.config.response_timeout, but=network)
        join = partial(account.client.add_lan_member, network, sandbox.id)
        await _call(sandbox, "join a LAN network", join)
        self._network = self._resource.network_id = network
        self._resource.own()
        return network

    async def _is_synced(self, network_id: str) -> bool:
        sandbox = self._sandbox
        show = partial(sandbox.client.get_lan_network, network_id)
        network = await _call(sandbox, "show a LAN network", show)
        return network.synced and any(
            m.sandbox_id == sandbox.id and m.synced for m in network.members or ()
        )
