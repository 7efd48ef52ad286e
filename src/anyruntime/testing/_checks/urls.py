"""Forwarding HTTP from the sandbox to a URL. The server is the check's own."""

from __future__ import annotations

import asyncio
import os
from functools import partial

from ..._core.capabilities import Capability
from ..._core.errors import Unsupported
from .._check import Skipped, Subject, check, expect, same
from .network import _LOOPBACK, _ask_inside, _server_on_harness


@check(needs=[Capability.HOST_ACCESS])
async def a_url_is_reached_with_the_harness_s_headers(s: Subject) -> None:
    """It catches a key that the sandbox can replace, send to another host, or have quoted."""
    key, heads = os.urandom(16).hex(), []

    async def answer(reader: asyncio.StreamReader) -> bytes:
        heads.append((await reader.readuntil(b"\r\n\r\n")).decode().lower().splitlines())
        return b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\nConnection: close\r\n\r\npong"

    async with _server_on_harness(answer) as port:
        try:
            endpoint = await s.rt.reach_url(f"http://{_LOOPBACK}:{port}/v1", {"X-Key": key})
        except Unsupported as refusal:
            expect("reach_url" in str(refusal), "the refusal does not name reach_url")
            raise Skipped("it has no guest, and refuses reach_url() by name") from None
        ask = partial(_ask_inside, s.rt, endpoint.host, endpoint.port)
        rest = b" /v1/ping HTTP/1.1\r\nHost: other.invalid\r\nx-key: forged\r\n\r\n"
        async with endpoint:
            same(endpoint.url, f"http://{endpoint.host}:{endpoint.port}/v1", "the url")
            expect((await ask(b"GET" + rest)).endswith(b"pong"), "the server did not answer")
            expect(b" 405 " in await ask(b"TRACE" + rest), "TRACE was not refused")
        same(await ask(b"GET" + rest), b"", "the answer after close()")
    sent = ["get /v1/ping http/1.1", f"host: {_LOOPBACK}:{port}", f"x-key: {key}", ""]
    same(heads, [sent], "what the server got")
