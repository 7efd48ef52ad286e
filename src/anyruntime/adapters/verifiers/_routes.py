"""Addresses for the host's loopback, given out before their ports are open."""

from __future__ import annotations

import asyncio
from concurrent.futures import Future
from urllib.parse import urlsplit

import anyruntime as ar

from ._policy import is_loopback

# Above the range from which Linux picks ports, so that no connection holds one by chance.
_FIRST_PORT = 62100


class HostRoutes:
    """`host_url` cannot await. So it chooses the port, and what could use it waits for `ready`."""

    def __init__(self, sandbox: ar.Runtime) -> None:
        self._sandbox = sandbox
        self.loop = asyncio.get_running_loop()
        self._ports: dict[int, int] = {}
        self._openings: list[Future[ar.Endpoint]] = []

    def url_for(self, url: str) -> str:
        if not is_loopback(url):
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
