"""verifiers' network rules as an egress policy, and routes to the host's loopback."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Iterable
from concurrent.futures import Future
from urllib.parse import urlsplit

from verifiers.v1.configs.runtime import NetworkPolicyConfig, parse_network_rule

import anyruntime as ar

# This is above the range from which Linux picks ports, so no connection holds one by chance.
_FIRST_PORT = 62100


def _is_loopback(url: str) -> bool:
    return urlsplit(url).hostname in ("127.0.0.1", "::1", "localhost")


def egress_policy(rules: NetworkPolicyConfig, routes: Iterable[str]) -> str | ar.Network:
    """`routes` are the URLs that stay reachable. Those on loopback are no egress."""
    if not rules.network_restricted:
        return "open"
    remote = [route for route in routes if not _is_loopback(route)]
    if "*" not in rules.allow:
        allowed = tuple(map(_rule, [*rules.allow, *remote]))
        return ar.Network(allow=allowed) if allowed else "none"
    for url, host, port in map(parse_network_rule, remote):
        if not rules.permits(url.scheme, host, port):
            raise ar.ConfigError(f"The run needs {host}, which `block` denies. Narrow that rule.")
    blocked = list(map(_rule, rules.block))
    # To verifiers, a blocked domain includes the names below it.
    below = [f"*.{rule}" for rule in blocked if _is_domain(rule)]
    return ar.Network(block=(*blocked, *below))


def _rule(text: str) -> str:
    """A URL stands for its host and port."""
    if "://" not in text:
        return text
    _, host, port = parse_network_rule(text)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _is_domain(rule: str) -> bool:
    return re.fullmatch(r"[\w.-]*[^\W\d][\w.-]*(:\d+)?", rule) is not None


class HostRoutes:
    """`host_url` cannot await. So it chooses the port, and what could use it waits for `ready`."""

    def __init__(self, sandbox: ar.Runtime) -> None:
        self._sandbox = sandbox
        self.loop = asyncio.get_running_loop()
        self._ports: dict[int, int] = {}
        self._openings: list[Future[ar.Endpoint]] = []

    def url_for(self, url: str) -> str:
        if not _is_loopback(url):
            return url
        parts = urlsplit(url)
        port = parts.port or (443 if parts.scheme in ("https", "wss") else 80)
        if port not in self._ports:
            self._ports[port] = _FIRST_PORT + len(self._ports)
            opening = self._sandbox.reach_host(port, at=self._ports[port])
            self._openings.append(asyncio.run_coroutine_threadsafe(opening, self.loop))
        credentials = "".join(parts.netloc.rpartition("@")[:2])
        host = "localhost" if parts.hostname == "localhost" else "127.0.0.1"
        return parts._replace(netloc=f"{credentials}{host}:{self._ports[port]}").geturl()

    async def ready(self) -> None:
        for opening in self._openings:
            if not opening.done():
                await asyncio.shield(asyncio.wrap_future(opening))
            opening.result()
