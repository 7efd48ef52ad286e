"""The check that an HTTP server has started, against servers that misbehave."""

import asyncio
import logging
import ssl
import subprocess
import sys
from contextlib import asynccontextmanager, closing, suppress

import pytest

import anyruntime as ar
from anyruntime.mcp._readiness import until_it_answers


@asynccontextmanager
async def serving(*replies):
    """Give each connection the next reply, or silence. Only an empty reply ends a connection."""
    requests, replies, handlers = [], iter(replies), []

    async def handle(reader, writer):
        with closing(writer), suppress(OSError, EOFError):
            requests.append((await reader.readuntil(b"\r\n\r\n")).partition(b"\r\n")[0])
            if (reply := next(replies, None)) != b"":
                writer.write(reply or b"")
                await reader.read()

    def accept(*streams):
        handlers.append(asyncio.create_task(handle(*streams)))

    async with await asyncio.start_server(accept, "127.0.0.1") as server:
        yield ar.Endpoint(*server.sockets[0].getsockname(), None), requests
    await asyncio.gather(*handlers)


async def test_it_retries_until_any_status_comes_and_then_reads_and_asks_no_more(
    monkeypatch, caplog
):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(ssl.SSLContext, "load_verify_locations", lambda *_: pytest.fail("slow"))
    redirect = b"HTTP/1.1 307 Moved\r\nLocation: /else\r\nContent-Length: 999999\r\n\r\n"
    async with (
        serving(b"", b"SSH-2.0\r\n\r\n", redirect, redirect) as (endpoint, requests),
        serving(b"HTTP/1.1 502 Bad\r\n\r\n") as (proxy, proxied),
    ):
        for name in ("http_proxy", "all_proxy"):
            monkeypatch.setenv(name, proxy.url)
        monkeypatch.setenv("no_proxy", "")
        await until_it_answers(endpoint)
    assert (requests, proxied) == ([b"HEAD /ready HTTP/1.1"] * 3, [])
    assert caplog.records == []


async def test_a_server_that_accepts_and_stays_silent_is_asked_again(monkeypatch):
    monkeypatch.setattr("anyruntime.mcp._readiness._TIMEOUT_PER_TRY", 0.2)
    async with serving(None, *[b"HTTP/1.0 404 No\r\n\r\n"] * 1000) as (endpoint, requests):
        await until_it_answers(endpoint)
    assert len(requests) > 1


def test_httpx_is_not_imported_until_a_server_starts():
    program = "import sys, anyruntime.mcp; print('httpx' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
