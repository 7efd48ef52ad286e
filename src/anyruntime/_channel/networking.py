"""One sandbox's open ports, its proxy among them."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from ipaddress import ip_address

import tenacity

from .._core.config import Network
from .._core.container_options import HOST_GATEWAY
from .._core.endpoint import Endpoint
from .._core.errors import SandboxError
from .._core.policy import Address
from .._core.tasks import uninterrupted
from .channel import Channel
from .egress import Egress, Unreachable
from .ports import LOOPBACK, LOOPBACKS, Exposure, Listener, Port, relay_to_harness
from .sockets import GuestSocket, Socket

_log = logging.getLogger("anyruntime")


class Networking:
    def __init__(
        self,
        channel: Callable[[], Awaitable[Channel]],
        egress: Egress | None,
        proxy_port: int = 0,
        neighbours: Sequence[str] = (),
        locate: Callable[[str], Awaitable[list[str]]] | None = None,
    ) -> None:
        """Without `egress` there is no proxy. It is not needed for `neighbours`, whose
        addresses `locate` gives.
        """
        self._locate = locate
        self._channel, self._egress = channel, egress
        self._proxy_port, self._neighbours = proxy_port, neighbours
        self.extra_hosts: Mapping[str, str] = {}
        self.open_env: Mapping[str, str] = {}
        self._ports: list[Port] = []
        self._proxy_variables: dict[str, str] = {}
        self._opening_proxy = asyncio.Lock()

    async def expose(self, port: int) -> Endpoint:
        await self._channel()
        self._ports.append(exposure := Exposure(port, self._channel))
        return self._endpoint(exposure)

    async def reach_host(self, port: int, at: int | None = None) -> Endpoint:
        listener = Listener(partial(relay_to_harness, port), at or 0)
        return self._endpoint(await self._listen(listener))

    async def variables(self, channel: Channel | None = None) -> dict[str, str]:
        """What points a command at the proxy, which is opened for the first that needs it.

        A sandbox that is still starting must pass its `channel`.
        """
        if not self._egress or not isinstance(self._egress.network, Network):
            return dict(self.open_env) if self._egress and self._egress.network == "open" else {}
        async with self._opening_proxy:
            if not self._proxy_variables:
                from . import proxy

                listener = Listener(partial(proxy.serve, self._dial), self._proxy_port)
                port = (await self._listen(listener, channel)).number
                self._proxy_variables = proxy.proxy_variables(port, self._neighbours)
        return self._proxy_variables

    @asynccontextmanager
    async def _dial(self, host: str | Address, port: int) -> AsyncIterator[Socket]:
        """Some clients, such as BusyBox's wget, ignore no_proxy. Their calls are sent back in."""
        assert self._egress
        own = await self._locate(str(host)) if self._locate else []
        loopback = ip_address(LOOPBACK) if host == "localhost" else host
        if str(loopback) in LOOPBACKS and not isinstance(loopback, str):
            own = [] if self._egress.allows(host, port, loopback) else [*LOOPBACKS]
        pinned = self._pinned_address(host)
        if pinned and pinned.is_loopback:  # In /etc/hosts, that means the sandbox itself.
            own = [str(pinned)]
        inside = None
        with suppress(OSError, SandboxError):
            if own:
                request = {"op": "connect", "hosts": own, "port": port}
                inside = await GuestSocket.open(await self._channel(), request)
        if inside:
            with closing(inside):
                yield inside
        elif own and (pinned or LOOPBACK not in own):
            raise Unreachable(f"{host}:{port} refused the connection")
        else:
            async with self._egress.connect(host, port, pinned) as outside:
                yield outside

    def _pinned_address(self, host: str | Address) -> Address | None:
        address = self.extra_hosts.get(str(host), HOST_GATEWAY)
        return None if address == HOST_GATEWAY else ip_address(address)

    async def listen_again(self, channel: Channel) -> None:
        """Give a new guest the ports of the one that ended."""
        # If that one had to be killed, it holds them a moment longer.
        retrying = tenacity.AsyncRetrying(
            stop=tenacity.stop_after_attempt(10), wait=tenacity.wait_fixed(0.05), reraise=True
        )
        for port in list(self._ports):
            try:
                if isinstance(port, Listener):
                    await retrying(port.listen, channel)
            except SandboxError as error:
                if channel.has_ended:
                    raise
                _log.warning("Port %d was not opened again. %s", port.number, error)

    async def close(self) -> None:
        await asyncio.gather(*(self._close(port) for port in list(self._ports)))

    async def _listen(self, listener: Listener, channel: Channel | None = None) -> Listener:
        channel = channel or await self._channel()
        self._ports.append(listener)
        try:
            await uninterrupted(listener.listen(channel))
        except (SandboxError, asyncio.CancelledError):
            await uninterrupted(self._close(listener))
            raise
        return listener

    def _endpoint(self, port: Port) -> Endpoint:
        return Endpoint(LOOPBACK, port.number, partial(self._close, port))

    async def _close(self, port: Port) -> None:
        await port.close()
        if port in self._ports:
            self._ports.remove(port)
