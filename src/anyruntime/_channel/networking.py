"""One sandbox's open ports, its proxy among them."""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from ipaddress import ip_address
from typing import TYPE_CHECKING, Any

from .._core.config import Network, NetworkPolicy
from .._core.container_options import HOST_GATEWAY
from .._core.endpoint import Endpoint, authority
from .._core.errors import SandboxError
from .._core.events import log
from .._core.forks import import_between_forks
from .._core.policy import Address
from .._core.retries import retrying
from .._core.tasks import in_turn, uninterrupted
from .._core.threads import in_thread
from .admission import Clients, OutboundSlots
from .call import Refused
from .channel import Channel
from .egress import Egress, Route, Unreachable
from .lookups import HOST_ADDRESSES, Lookups
from .ports import LOOPBACK, LOOPBACKS, Exposure, Listener, Port, relay_to_harness
from .sockets import GuestSocket

if TYPE_CHECKING:
    from .._core.urls import UrlRequest

_HOSTNAME = re.compile(r"[\w.-]{1,253}", re.ASCII)
# glibc then sends no query, which an older engine's resolver would leave unanswered.
_WITHOUT_LOOKUPS = {"RES_OPTIONS": "attempts:0"}
# A request to a model costs money for as long as it runs, so it ends soon after its client.
_GRACE_FOR_URLS = 0.25


@dataclass(frozen=True, kw_only=True)
class OwnFiles:
    """Says that a sandbox's /etc is its own, so that the guest may adapt it to the policy."""

    mounts: Sequence[str] = ()
    """Where files of others are mounted."""
    user_variables: Collection[str] = ()
    """The variables that the user sets, which no file may override."""
    neighbours: Sequence[str] = ()
    """The names, and the domains with a leading dot, that the engine's resolver answers for."""
    owns_names: bool = True
    """False if its hosts file and its resolver belong to another sandbox."""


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
        self.proxy_port, self._neighbours = proxy_port, neighbours
        self.extra_hosts: Mapping[str, str] = {}
        self.open_env: Mapping[str, str] = {}
        self.own_files: OwnFiles | None = None
        self.is_adapted = False
        """Whether the sandbox's files may hold changes of ours."""
        self._ports: list[Port] = []
        self._proxy_variables: dict[str, str] = {}
        self._lookups: Lookups | None = None
        self._former_addresses: Collection[Address] = ()
        self._lacks_resolver = self._is_opening = False
        self._snapshots = 0

    @cached_property
    def _clients(self) -> Clients:
        return Clients()

    @cached_property
    def _url_slots(self) -> OutboundSlots:
        return OutboundSlots()

    async def expose(self, target: int | str, path: str | None = None) -> Endpoint:
        """`target` may be a Unix socket, which is then offered at `path` on the harness."""
        await self._channel()
        self._ports.append(exposure := Exposure(target, self._channel, path))
        return self._endpoint(exposure)

    async def reach_host(self, port: int, at: int | None = None) -> Endpoint:
        listener = Listener(partial(relay_to_harness, port), at or 0)
        return self._endpoint(await self._listen(listener))

    async def reach_url(self, request: UrlRequest) -> Endpoint:
        # httpx takes a tenth of a second to import, which the event loop is spared.
        await in_thread(import_between_forks, ".reverse_proxy", __package__)
        from .origin import Origin
        from .reverse_proxy import ReverseProxy

        proxy = ReverseProxy(await Origin.of(request), self._clients, self._url_slots)
        listener = Listener(proxy.serve, clients=self._clients, grace=_GRACE_FOR_URLS)
        await self._listen(listener)
        return self._endpoint(listener, request.url_at(LOOPBACK, listener.number))

    async def variables(self, channel: Channel | None = None) -> dict[str, str]:
        """What points a command at the proxy, which is opened for the first that needs it.

        A sandbox that is still starting must pass its `channel`.
        """
        if not self._egress:
            return {}
        if self._egress.network == "open":
            return dict(self.open_env)
        is_list = isinstance(self._egress.network, Network)
        variables = await self._open_proxy(channel or await self._channel()) if is_list else {}
        return variables | (_WITHOUT_LOOKUPS if self._lacks_resolver else {})

    async def take_over(self, channel: Channel) -> None:
        """Serve a sandbox that an earlier owner has left, whose commands may use its proxy."""
        if self.proxy_port:
            await self._open_proxy(channel)
        self.is_adapted = True
        await self.adapt(channel)

    async def _open_proxy(self, channel: Channel) -> dict[str, str]:
        async with in_turn((self, "proxy")):
            if not self._proxy_variables:
                from . import proxy

                hostname = str((await _ask(channel, "own_names")).get("hostname"))
                direct = [*self._neighbours, *filter(_HOSTNAME.fullmatch, [hostname])]
                serve = partial(proxy.serve, self._dial)
                listener = Listener(serve, self.proxy_port, clients=self._clients, is_proxy=True)
                port = self.proxy_port = (await self._listen(listener, channel)).number
                self._proxy_variables = proxy.proxy_variables(port, direct)
        return self._proxy_variables

    async def adapt(self, channel: Channel | None = None) -> None:
        """Bring the sandbox's files and its resolver in line with the policy."""
        egress, files = self._egress, self.own_files
        if not egress or not files or (egress.network == "open" and not self.is_adapted):
            return
        channel = channel or await self._channel()
        async with in_turn((self, "files")):
            network = "open" if self._is_opening else egress.network
            is_list = isinstance(network, Network)
            variables = await self._open_proxy(channel) if is_list else {}
            names = [] if self._snapshots else variables.keys() - files.user_variables
            self.is_adapted = True
            answer = await _ask(
                channel,
                "set_up_network",
                mounts=files.mounts,
                # A name from a Compose file could otherwise become code in these files.
                variables={n: re.sub(r"[^\w.,:/-]", "", variables[n]) for n in names},
                owns_names=files.owns_names,
                is_restricted=network != "open",
                asks_host=is_list,
                neighbours=files.neighbours,
            )
            self.is_adapted = network != "open"
            self._lacks_resolver = answer.get("has_resolver") is False and not files.neighbours
            if self._lookups and self._lookups.channel is not channel:
                await self._lookups.close()
                self._lookups = None
            if is_list and files.owns_names:
                self._lookups = self._lookups or Lookups(channel, egress, self._dial, self._clients)
            elif self._lookups:
                await self._lookups.release_ports()

    @asynccontextmanager
    async def changing(self, policy: NetworkPolicy) -> AsyncIterator[None]:
        """Around a change of the policy, which may be refused."""
        if not self._egress or not self.own_files:
            yield
            return
        # An engine that gives the network back reads and rewrites the resolver's settings.
        self._is_opening = policy == "open"
        try:
            if self._is_opening:
                await self.adapt()
            elif self._egress.network == "open" and not self.own_files.neighbours:
                self._former_addresses = {*await self._addresses_in_hosts(None)}
            yield
        finally:
            self._is_opening = False

    @asynccontextmanager
    async def left_out_of_snapshot(self) -> AsyncIterator[None]:
        """The engine itself leaves out /etc/hosts and /etc/resolv.conf, so those stay."""
        self._snapshots += 1
        try:
            await self.adapt()
            yield
        finally:
            self._snapshots -= 1
            with suppress(SandboxError):
                await self.adapt()

    @asynccontextmanager
    async def _dial(self, host: str | Address, port: int, is_plain: bool) -> AsyncIterator[Route]:
        """Some clients, such as BusyBox's wget, ignore no_proxy. Their calls are sent back in."""
        assert self._egress
        async with AsyncExitStack() as stack:
            try:
                inside = await self._dial_inside(host, port)
            except SandboxError:
                raise ConnectionResetError from None
            if inside:
                route = Route(stack.enter_context(closing(inside)))
            else:
                connecting = self._egress.connect(host, port, is_plain, self._pinned_address(host))
                route = await stack.enter_async_context(connecting)
            with self._clients.served():
                yield route

    async def _dial_inside(self, host: str | Address, port: int) -> GuestSocket | None:
        """None if the host is neither the sandbox itself nor one of its neighbours."""
        assert self._egress
        loopback = ip_address(LOOPBACK) if host == "localhost" else host
        is_loopback = not isinstance(loopback, str) and loopback.is_loopback
        if not isinstance(loopback, str) and is_loopback:
            if self._egress.allows(host, port, loopback):  # A rule names the harness's.
                return None
            own = [*LOOPBACKS] if str(loopback) in LOOPBACKS else [str(loopback)]
        elif not (own := await self._own_addresses(host)):
            return None
        with suppress(OSError):
            request = {"op": "connect", "hosts": own, "port": port}
            return await GuestSocket.open(await self._channel(), request)
        if is_loopback:  # The policy's denial says what a rule for the harness's would need.
            return None
        raise Unreachable(f"{authority(host, port)} refused the connection")

    async def _own_addresses(self, host: str | Address) -> list[str]:
        if self._locate and (located := await self._locate(str(host))):
            return located
        if not isinstance(host, str):
            return [*LOOPBACKS] if host.is_unspecified or host in self._former_addresses else []
        if host.endswith(".localhost"):
            return [*LOOPBACKS]
        pinned = self._pinned_address(host)
        listed = [pinned] if pinned else await self._addresses_in_hosts(host)
        # An address that our resolver gave out leads back here, so dialling it would loop.
        return [str(a) for a in listed if a.is_loopback and a not in HOST_ADDRESSES]

    async def _addresses_in_hosts(self, name: str | None) -> list[Address]:
        """The sandbox writes that file, so these are only ever dialled from inside it."""
        listed = (await _ask(await self._channel(), "own_names", name=name)).get("addresses")
        addresses = []
        for text in listed if isinstance(listed, list) else ():
            with suppress(ValueError):
                addresses.append(ip_address(str(text)))
        return addresses

    def _pinned_address(self, host: str | Address) -> Address | None:
        address = self.extra_hosts.get(str(host), HOST_GATEWAY)
        return None if address == HOST_GATEWAY else ip_address(address)

    async def listen_again(self, channel: Channel) -> None:
        """Give a new guest the ports of the one that ended."""
        # If that one had to be killed, it holds them a moment longer.
        retry = retrying(Exception, attempts=10, pause=0.05, growth=1)
        for port in list(self._ports):
            try:
                if isinstance(port, Listener):
                    await retry(port.listen, channel)
            except SandboxError as error:
                if channel.has_ended:
                    raise
                log.warning("Port %d was not opened again. %s", port.number, error)

    async def close(self) -> None:
        if self._lookups:
            await self._lookups.close()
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

    def _endpoint(self, port: Port, url: str | None = None) -> Endpoint:
        return Endpoint(LOOPBACK, port.number, partial(self._close, port), url)

    async def _close(self, port: Port) -> None:
        await port.close()
        if port in self._ports:
            self._ports.remove(port)


async def _ask(channel: Channel, operation: str, **arguments: object) -> dict[str, Any]:
    """No policy rests on these calls, so one that the guest refuses just gives nothing."""
    call = channel.open({"op": operation, **arguments}, is_activity=False)
    try:
        return await call.result()
    except Refused:
        return {}
    finally:
        call.cancel()
