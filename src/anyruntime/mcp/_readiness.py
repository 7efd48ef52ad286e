"""Waiting until a server answers HTTP. The server is not trusted."""

from __future__ import annotations

import asyncio
import ssl

import httpx
import tenacity

from .._core.endpoint import Endpoint, authority
from .._core.tasks import in_thread

_PAUSE = tenacity.wait_exponential(0.02, max=0.25, exp_base=1.2)
_TIMEOUT_PER_TRY = 10.0


async def until_it_answers(endpoint: Endpoint) -> None:
    """Any status counts as an answer. The MCP path is avoided, as it could open a session."""
    url = f"http://{authority(endpoint.host, endpoint.port)}/ready"
    request = httpx.Request("HEAD", url, headers={"Connection": "close"})
    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type((httpx.TransportError, OSError)), wait=_PAUSE
    )
    async with await in_thread(_new_transport) as transport:
        async for attempt in retrying:
            with attempt:
                async with asyncio.timeout(_TIMEOUT_PER_TRY):
                    response = await transport.handle_async_request(request)
                    await response.aclose()


def _new_transport() -> httpx.AsyncHTTPTransport:
    """Unlike a client, a transport uses no proxy variables, follows no redirect and logs no INFO.

    The first one imports httpcore, which is slow. The TLS context is unused, so it loads no CAs.
    """
    return httpx.AsyncHTTPTransport(verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
