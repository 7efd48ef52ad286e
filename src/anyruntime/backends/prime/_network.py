"""What the platform itself enforces: the egress policy, and ports that are open to the world."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

import tenacity
from prime_sandboxes import LanRule

from .. import BackendUnavailable, Endpoint, SandboxUnreachable, UnsupportedOption
from ..options import NetworkPolicy
from ..utils import gone, uninterrupted
from ._account import PlatformError
from ._box import Box
from ._egress import egress_lists
from ._resources import PaidSandbox, delete_networks

T = TypeVar("T")


async def _call(box: Box, action: str, request: Callable[[], Awaitable[T]]) -> T:
    async with box.while_running():
        return await box.account.call(action, request(), box.config.response_timeout)


async def _until(box: Box, what: str, is_so: Callable[[], Awaitable[bool]]) -> None:
    seconds = box.config.start_timeout
    try:
        await tenacity.AsyncRetrying(
            retry=tenacity.retry_if_not_result(bool),
            wait=tenacity.wait_exponential(multiplier=0.05, max=2),
            stop=tenacity.stop_after_delay(seconds),
        )(is_so)
    except tenacity.RetryError:
        raise SandboxUnreachable(
            f"Prime did not apply {what} in {seconds:g} s. Try again, or raise `start_timeout`."
        ) from None


async def await_policy(box: Box) -> None:
    async def is_applied() -> bool:
        request = partial(box.client.get_network, box.id)
        return (await _call(box, "show the network policy", request)).applied

    await _until(box, "the network policy", is_applied)


async def set_policy(box: Box, policy: NetworkPolicy) -> None:
    """A sandbox whose policy is in doubt is not left running."""
    kind, entries = egress_lists(policy)
    allow, deny = (entries, None) if kind == "allow" else (None, entries)
    request = partial(box.client.set_network, box.id, allow=allow, deny=deny)
    try:
        if not (await _call(box, "change the network policy", request)).applied:
            await await_policy(box)
    except (BackendUnavailable, SandboxUnreachable) as error:
        await box.explain("")
        if isinstance(error, PlatformError) and error.status in (400, 422) and not box.ended:
            raise UnsupportedOption(str(error), "network") from None
        cause = f"its network could not be changed, so it was stopped ({error})"
        raise box.end(gone(box.name, "lost", cause)) from None


class PublicPorts:
    """A LAN network of the sandbox's own, whose one rule lets the internet in."""

    def __init__(self, box: Box, sandbox: PaidSandbox) -> None:
        self._box, self._sandbox = box, sandbox
        self._open: Counter[int] = Counter()
        self._network: str | None = None
        self._changing = asyncio.Lock()

    async def expose(self, port: int) -> Endpoint:
        is_open = True

        async def close() -> None:
            nonlocal is_open
            if is_open:
                is_open, self._open[port] = False, self._open[port] - 1
            if not self._box.ended:
                await self._apply()

        self._open[port] += 1
        host = f"{port}-{self._box.id}.{self._box.config.public_domain}"
        endpoint = Endpoint(host, 443, close, url=f"https://{host}")
        try:
            await uninterrupted(self._apply())
        except BaseException:
            self._box.in_background(close())
            raise
        return endpoint

    async def _apply(self) -> None:
        box, client = self._box, self._box.client
        async with self._changing:
            ports = sorted(+self._open)
            rule = LanRule.model_validate({"from": "internet", "to": "*", "ports": ports})
            try:
                if self._network is None and not ports:
                    return
                network = self._network or await self._create()
                setting = partial(client.set_lan_rules, network, [rule] if ports else [])
                await _call(box, "change the LAN rules", setting)
                await _until(box, "the LAN rules", partial(self._is_synced, network))
            except PlatformError as error:
                raise await box.explain(error.reason) from None

    async def _create(self) -> str:
        box, client = self._box, self._box.client
        self._sandbox.has_network = True
        self._sandbox.own()
        creating = partial(client.create_lan_network, box.name, box.account.credentials.team, [])
        network = (await _call(box, "make a LAN network", creating)).id
        await delete_networks(box.account, box.name, box.config.response_timeout, but=network)
        await _call(box, "join a LAN network", partial(client.add_lan_member, network, box.id))
        self._network = network
        return network

    async def _is_synced(self, network_id: str) -> bool:
        box = self._box
        network = await _call(
            box, "show a LAN network", partial(box.client.get_lan_network, network_id)
        )
        return network.synced and any(
            m.sandbox_id == box.id and m.synced for m in network.members or ()
        )
