"""Dialling out for a sandbox, under its policy."""

from __future__ import annotations

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from ipaddress import ip_address

from .._core.config import Network, NetworkPolicy
from .._core.endpoint import authority
from .._core.policy import Address, Policy
from .._core.tasks import cancel_all
from .sockets import HostSocket

_log = logging.getLogger("anyruntime.network")

_DIAL_TIMEOUT = 10.0
# Lookups take the event loop's threads, which other sandboxes need too.
_LOOKUPS_AT_ONCE = 2
_MAX_LOGGED_DENIALS = 1000


class Denied(Exception):
    pass


class Unreachable(Exception):
    pass


async def resolve(name: str) -> list[Address]:
    found = await asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(ip_address(entry[4][0]) for entry in found))


class Egress:
    def __init__(self, sandbox: str, network: NetworkPolicy) -> None:
        self._sandbox = sandbox
        self._lookups = asyncio.Semaphore(_LOOKUPS_AT_ONCE)
        self._connections: dict[asyncio.Task[object], tuple[str | Address, int, Address]] = {}
        self._policy = Policy(allow=())
        self._adopt(network)

    def _adopt(self, network: NetworkPolicy) -> None:
        self.network = network
        self._logged: set[str] = set()
        if isinstance(network, Network):
            self._policy = Policy(network.allow, network.block or ())
        elif network == "open":  # A process that began under a list goes on using the proxy.
            self._policy = self._policy.opened()
        else:
            self._policy = Policy(allow=())

    def allows(self, host: str | Address, port: int, address: Address) -> bool:
        return not self._policy.refusal(host, port, address)

    async def change(self, network: NetworkPolicy) -> None:
        """Returns once the connections that are no longer allowed are closed."""
        self._adopt(network)
        refusal = self._policy.refusal
        await cancel_all([task for task, target in self._connections.items() if refusal(*target)])

    @asynccontextmanager
    async def connect(
        self, host: str | Address, port: int, pinned: Address | None = None
    ) -> AsyncIterator[HostSocket]:
        """Dials the very address that it checked. A tighter policy cancels the calling task.

        A `pinned` address takes the place of the lookup, and is checked as its result would be.
        """
        task = asyncio.current_task()
        assert task
        cause = ""
        for address in await self._addresses(host, port, pinned):
            if not self.allows(host, port, address):
                continue
            self._connections[task] = (host, port, address)
            try:
                try:
                    async with asyncio.timeout(_DIAL_TIMEOUT):
                        server = await HostSocket.dial(str(address), port)
                except OSError as error:
                    cause = type(error).__name__
                    continue
                with closing(server):
                    yield server
                return
            finally:
                del self._connections[task]
        raise Unreachable(f"{authority(host, port)} could not be reached: {cause}")

    async def _addresses(
        self, host: str | Address, port: int, pinned: Address | None
    ) -> list[Address]:
        self._check(host, port, [None])
        target = pinned or host
        try:
            async with self._lookups:
                addresses = await resolve(target) if isinstance(target, str) else [target]
        except OSError:
            raise Unreachable(f"{host} could not be resolved") from None
        self._check(host, port, [*addresses])
        return addresses

    def _check(self, host: str | Address, port: int, addresses: list[Address | None]) -> None:
        refusals = [self._policy.refusal(host, port, address) for address in addresses]
        if all(refusals):
            denial = f"The network policy denies {authority(host, port)}: {refusals[0]}"
            if denial not in self._logged and len(self._logged) < _MAX_LOGGED_DENIALS:
                self._logged.add(denial)
                _log.warning("Sandbox %s: %s", self._sandbox, denial)
            raise Denied(denial)
