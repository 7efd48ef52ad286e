"""The way to allowed hosts for programs that know of no proxy.

A name that the policy allows resolves to a loopback address of its own, whose ports lead to that
host. The address tells which host is meant, so nothing is read from the traffic, and each
connection is checked as the proxy's are.
"""

from __future__ import annotations

import asyncio
import itertools
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from ipaddress import IPv4Network

from .._core.errors import SandboxError
from .._core.policy import parse_host
from .._core.tasks import uninterrupted
from .._guest.framing import ProtocolError
from .admission import Clients
from .call import Refused
from .channel import Channel
from .egress import Denied, Dial, Egress, Unreachable
from .ports import Listener, Port
from .sockets import GuestSocket, splice

HOST_ADDRESSES = IPv4Network("127.64.0.0/10")
# While a port is held, no server in the sandbox can take it on all addresses. So it is let go as
# soon as clients have forgotten the address, which takes Java 30 s.
_HELD_FOR = 35.0
MAX_NAMES = 128
_MAX_LOOKUPS = 256


@dataclass
class _Host:
    address: str
    listeners: dict[int, Listener] = field(default_factory=dict)
    last_use: float = 0.0
    is_evicted: asyncio.Event = field(default_factory=asyncio.Event)


class Lookups(Port):
    """Answers one guest's resolver."""

    def __init__(self, channel: Channel, egress: Egress, dial: Dial, clients: Clients) -> None:
        super().__init__()
        self.channel = channel
        self._egress, self._dial, self._clients = egress, dial, clients
        self._hosts: dict[str, _Host] = {}
        self._numbers = itertools.cycle(range(1, 2**16))
        self._answering: set[asyncio.Task[None]] = set()
        self._opening = asyncio.Lock()
        self._now = asyncio.get_running_loop().time
        self._tasks.start(self._answer_all())

    async def _answer_all(self) -> None:
        with suppress(SandboxError, Refused):
            while True:
                asked = await self.channel.open({"op": "next_lookup"}, is_activity=False).result()
                if not isinstance(name := asked.get("name"), str):
                    raise self.channel.reject(ProtocolError("a lookup of no name"))
                if len(self._answering) < _MAX_LOOKUPS:
                    self._answering.add(task := self._tasks.start(self._answer(name)))
                    task.add_done_callback(self._answering.discard)
                else:
                    await self._reply(name, None, has_failed=True)

    async def _answer(self, name: str) -> None:
        try:
            host = parse_host(name)
            # Only the harness's search domains could make something of a name with no dot.
            if not isinstance(host, str) or not ("." in host or self._egress.policy.lists(host)):
                raise ValueError
            address = await self._open(host, await self._egress.open_ports(host))
        except (ValueError, Denied, Unreachable):
            await self._reply(name, None)
        else:
            await self._reply(name, address, has_failed=not address)

    async def _reply(self, name: str, address: str | None, has_failed: bool = False) -> None:
        answer = {"op": "answer_lookup", "name": name, "address": address, "has_failed": has_failed}
        with suppress(SandboxError, Refused):
            await self.channel.open(answer, is_activity=False).result()

    async def _open(self, name: str, ports: list[int]) -> str | None:
        """Return the name's address, or None if a server in the sandbox holds one of `ports`."""
        async with self._opening:
            host = self._hosts.get(name) or self._add(name)
            host.last_use = self._now()
            for port in (port for port in ports if port not in host.listeners):
                relay = partial(self._relay, name, host, port)
                listener = host.listeners[port] = Listener(relay, port, host.address, self._clients)
                try:
                    await listener.listen(self.channel)
                except SandboxError:
                    del host.listeners[port]
                    if not self.channel.has_ended:
                        self._egress.warn(
                            f"{name} can be reached only through the proxy's variables, "
                            f"as port {port} could not be opened in the sandbox"
                        )
                    if self._hosts.get(name) is host:
                        self._evict(name)
                    return None
            return host.address

    def _add(self, name: str) -> _Host:
        if len(self._hosts) >= MAX_NAMES:
            self._evict(min(self._hosts, key=lambda known: self._hosts[known].last_use))
        taken = {host.address for host in self._hosts.values()}
        addresses = (str(HOST_ADDRESSES[number]) for number in self._numbers)
        host = self._hosts[name] = _Host(next(a for a in addresses if a not in taken))
        self._tasks.start(self._hold(name, host))
        return host

    def _evict(self, name: str) -> None:
        self._hosts.pop(name).is_evicted.set()

    async def _hold(self, name: str, host: _Host) -> None:
        """Keep a host's ports until they are no longer used, and its connections until they end."""
        try:
            while not host.is_evicted.is_set():
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(host.last_use + _HELD_FOR):
                        await host.is_evicted.wait()
                async with self._opening:
                    if self._hosts.get(name) is host and self._now() >= host.last_use + _HELD_FOR:
                        self._evict(name)
            await asyncio.gather(*(port.stop_listening() for port in host.listeners.values()))
            for listener in host.listeners.values():
                await listener.drained()
        finally:
            await uninterrupted(asyncio.gather(*(p.close() for p in host.listeners.values())))

    async def release_ports(self) -> None:
        """Free every port, as the policy has changed. Connections that it allows go on."""
        async with self._opening:
            held = [port for host in self._hosts.values() for port in host.listeners.values()]
            for name in list(self._hosts):
                self._evict(name)
        await asyncio.gather(*(port.stop_listening() for port in held))

    async def _relay(self, name: str, host: _Host, port: int, client: GuestSocket) -> None:
        host.last_use = self._now()
        with suppress(Denied, Unreachable, OSError, SandboxError):
            async with self._dial(name, port, False) as route:
                await splice(client, route.socket)
