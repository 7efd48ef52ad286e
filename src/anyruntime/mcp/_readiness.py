"""Waiting until a server answers HTTP. The server is not trusted."""

from __future__ import annotations

import asyncio
import ssl
from contextlib import suppress

import httpcore  # noqa: F401  httpx would import it later, on the event loop.
import httpx

from .._core.endpoint import Endpoint, authority
from .._core.retries import poll

_TIMEOUT_PER_TRY = 10.0


async def until_it_answers(endpoint: Endpoint) -> None:
    """Any status counts as an answer. The MCP path is avoided, as it could open a session."""
    url = f"http://{authority(endpoint.host, endpoint.port)}/ready"
    request = httpx.Request("HEAD", url, headers={"Connection": "close"})

    async def answers() -> bool:
        with suppress(httpx.TransportError, OSError):
            async with asyncio.timeout(_TIMEOUT_PER_TRY):
                await (await transport.handle_async_request(request)).aclose()
            return True
        return False

    # Unlike a client, a transport uses no proxy variables, follows no redirect and logs no INFO.
    # The TLS context is unused, so it loads no CAs.
    async with httpx.AsyncHTTPTransport(
        verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    ) as transport:
        await poll(answers, pause=0.02, growth=1.2, longest=0.25)
