"""Dialling out for a sandbox, under its policy."""

from __future__ import annotations

import asyncio
import logging
import socket
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, suppress
from functools import cached_property, partial
from ipaddress import ip_address
from typing import NamedTuple

from .._core.config import Network, NetworkPolicy
from .._core.endpoint import authority
from .._core.policy import Address, Policy
from .._core.tasks import cancel_all, start_task
from .admission import OutboundSlots
from .sockets import HarnessSocket, Socket, TlsSocket
from .upstream import Upstream, UpstreamFailed

_log = logging.getLogger("anyruntime.network")

_DIAL_TIMEOUT = 10.0
# Each name that is being looked up takes a thread.
_LOOKUPS_AT_ONCE = 32
_WEB_PORTS = {80, 443}
_MAX_LOGGED_DENIALS = 1000
_NOTHING = Policy(allow=())
_PUBLIC = _NOTHING.opened()


class Denied(Exception):
    pass


class Unreachable(Exception):
    pass


class Route(NamedTuple):
    socket: Socket
    proxy: Upstream | None = None
    """Set if the socket leads to this proxy, which takes one plain request for the server."""


Dial = Callable[[str | Address, int, bool], AbstractAsyncContextManager[Route]]
"""Takes a host, a port, and whether the connection is for one plain HTTP request."""


async def resolve(name: str) -> list[Address]:
    """Look up a name in a new thread, so that a stuck lookup takes none of the event loop's."""
    found: Future[list[Address]] = Future()
    found.set_running_or_notify_cancel()

    def look_up() -> None:
        try:
            entries = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
            found.set_result(list(dict.fromkeys(ip_address(entry[4][0]) for entry in entries)))
        except (OSError, ValueError):
            found.set_exception(socket.gaierror())

    try:
        threading.Thread(target=look_up, name="anyruntime-lookup", daemon=True).start()
    except RuntimeError:
        raise socket.gaierror from None
    return await asyncio.wrap_future(found)


class Egress:
    """Most sandboxes never dial through it, so it makes what that takes on first use."""

    def __init__(self, sandbox: str, network: NetworkPolicy) -> None:
        self._sandbox = sandbox
        self._lookups: dict[str, asyncio.Task[list[Address]]] = {}
        self._connections: dict[
            asyncio.Task[object], tuple[str | Address, int, Address | None]
        ] = {}
        self.policy = _NOTHING
        self._adopt(network)

    @cached_property
    def _lookup_slots(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(_LOOKUPS_AT_ONCE)

    @cached_property
    def _slots(self) -> OutboundSlots:
        return OutboundSlots()

    def _adopt(self, network: NetworkPolicy) -> None:
        self.network = network
        self._logged: dict[str, None] = {}
        if isinstance(network, Network):
            self.policy = Policy(network.allow, network.block or ())
        elif network == "open":  # A process that began under a list goes on using the proxy.
            self.policy = _PUBLIC if self.policy is _NOTHING else self.policy.opened()
        else:
            self.policy = _NOTHING

    def allows(self, host: str | Address, port: int, address: Address | None) -> bool:
        """With no address, the harness's own proxy would choose one that we cannot check."""
        is_vouched_for = address is not None or self.policy.lists(str(host), port)
        return is_vouched_for and not self.policy.refusal(host, port, address)

    async def change(self, network: NetworkPolicy) -> None:
        """Returns once the connections that are no longer allowed are closed."""
        self._adopt(network)
        await cancel_all([task for task, to in self._connections.items() if not self.allows(*to)])

    async def close(self) -> None:
        await cancel_all([*self._lookups.values()])

    async def open_ports(self, name: str) -> list[int]:
        """Which of the web's ports, and of those in its rules, a host can be dialled on.

        Raises Denied or Unreachable if there is none.
        """
        ports = sorted(_WEB_PORTS | self.policy.ports_named(name))
        ports = [port for port in ports if not self.policy.refusal(name, port)] or [443]
        checks = (self._addresses(name, port, False, None) for port in ports)
        results = await asyncio.gather(*checks, return_exceptions=True)
        passed = [p for p, found in zip(ports, results, strict=True) if isinstance(found, list)]
        if not passed and isinstance(results[0], BaseException):
            raise results[0]
        return passed

    @asynccontextmanager
    async def connect(
        self, host: str | Address, port: int, is_plain: bool, pinned: Address | None = None
    ) -> AsyncIterator[Route]:
        """Dials the very address that it checked. A tighter policy cancels the calling task.

        A `pinned` address takes the place of the lookup, and is checked as its result would be.
        """
        task = asyncio.current_task()
        assert task
        addresses, cause = await self._addresses(host, port, is_plain, pinned), ""
        async with self._slots.take((host, port)):
            for address in addresses:
                if not self.allows(host, port, address):
                    continue
                # Company proxies filter by name. One that no rule vouches for, or that has an
                # address which is refused, could lead them to a private address.
                by_name = not pinned and all(self.allows(host, port, a) for a in (None, *addresses))
                with ExitStack() as stack:
                    self._connections[task] = (host, port, address)
                    stack.callback(self._connections.pop, task)
                    try:
                        async with asyncio.timeout(_DIAL_TIMEOUT):
                            route = await self._dial(stack, host, port, address, is_plain, by_name)
                    except (OSError, UpstreamFailed) as error:
                        cause = type(error).__name__ if isinstance(error, OSError) else str(error)
                        continue
                    yield route
                    return
        self._check(host, port, addresses)  # The policy may have changed meanwhile.
        raise Unreachable(f"{authority(host, port)} could not be reached: {cause}")

    async def _dial(
        self,
        stack: ExitStack,
        host: str | Address,
        port: int,
        address: Address | None,
        is_plain: bool,
        by_name: bool,
    ) -> Route:
        upstream = _upstream(host, port, address, is_plain)
        if upstream is None:
            if address is None:
                raise socket.gaierror
            server = await HarnessSocket.dial(str(address), port)
            stack.callback(server.close)
            return Route(server)
        stream = await self._dial_upstream(stack, upstream)
        target = host if by_name or address is None else address
        # In a plain request the URL must name the host, or the proxy would rewrite its header.
        if is_plain and target == host:
            return Route(stream, upstream)
        return Route(await upstream.tunnel(stream, target, port))

    async def _dial_upstream(self, stack: ExitStack, upstream: Upstream) -> Socket:
        with suppress(OSError):
            try:
                addresses = [ip_address(upstream.host)]
            except ValueError:
                addresses = await self._resolve(upstream.host)
            for address in addresses:
                with suppress(OSError):
                    server = await HarnessSocket.dial(str(address), upstream.port)
                    stack.callback(server.close)
                    if upstream.needs_tls:
                        return await TlsSocket.over(server, upstream.host)
                    return server
        raise UpstreamFailed("no connection could be made to the harness's own proxy")

    async def _addresses(
        self, host: str | Address, port: int, is_plain: bool, pinned: Address | None
    ) -> list[Address | None]:
        """None stands for an address that only the harness's own proxy can find."""
        check = partial(self._check, host, port, [None])
        check()
        target = pinned or host
        addresses: list[Address | None]
        try:
            if isinstance(target, str):
                addresses = [*await self._resolve(target, check)]
            else:
                addresses = [target]
        except OSError:
            with suppress(UpstreamFailed):
                if self.allows(host, port, None) and Upstream.find(host, port, is_plain):
                    return [None]
            raise Unreachable(f"{host} could not be resolved") from None
        self._check(host, port, addresses)
        return addresses

    async def _resolve(self, name: str, check: Callable[[], None] = lambda: None) -> list[Address]:
        """All who want a name share one lookup, which keeps its slot until its thread is done.

        `check` raises Denied if the policy has changed during the wait for a slot.
        """
        if name not in self._lookups:
            await self._lookup_slots.acquire()
            try:
                check()
            except Denied:
                self._lookup_slots.release()
                raise
            if name in self._lookups:
                self._lookup_slots.release()
            else:
                lookup = self._lookups[name] = start_task(resolve(name))
                lookup.add_done_callback(lambda _: self._lookups.pop(name))
                lookup.add_done_callback(lambda _: self._lookup_slots.release())
        await asyncio.wait([lookup := self._lookups[name]])
        return lookup.result()

    def _check(self, host: str | Address, port: int, addresses: list[Address | None]) -> None:
        refusals = [self.policy.refusal(host, port, address) for address in addresses]
        if all(refusals):
            denial = f"The network policy denies {authority(host, port)}: {refusals[0]}"
            self.warn(denial)
            raise Denied(denial)

    def warn(self, message: str) -> None:
        """Once under each policy, as the sandbox decides how often it happens."""
        if message not in self._logged and len(self._logged) < _MAX_LOGGED_DENIALS:
            self._logged[message] = None
            _log.warning("Sandbox %s: %s", self._sandbox, message)


def _upstream(
    host: str | Address, port: int, address: Address | None, is_plain: bool
) -> Upstream | None:
    """NO_PROXY may cover the name or the address. It always covers the loopback."""
    if address and not Upstream.find(address, port, is_plain):
        return None
    return Upstream.find(host, port, is_plain)
