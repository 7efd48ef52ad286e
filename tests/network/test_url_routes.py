"""How `reach_url` gets to its origin: TLS, and the harness's own proxy."""

import asyncio
import os
import socket
import ssl
import threading

import pytest
import trustme
import websockets

import anyruntime as ar

from ..support.servers import serving
from .origins import KEY, OK, Origin, ask, reached, reaching, request

SECURE = "https://api.test:{}"
LOGIN = "Basic bWU6cGFzcw=="


@pytest.fixture
async def rt(monkeypatch):
    """Every name leads to loopback."""
    look_up = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *a, **k: look_up("127.0.0.1", *a, **k))
    for name in ("http_proxy", "https_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    async with ar.create("subprocess") as rt:
        yield rt


def certified(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("api.test", "proxy.test").configure_cert(context)
    return context


@pytest.fixture
def tls(tmp_path, monkeypatch):
    """A server's context, whose authority SSL_CERT_FILE names."""
    (authority := trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    return certified(authority)


async def test_tls_is_verified(rt, tls, caplog):
    async with reaching(rt, origin := Origin(tls=tls), SECURE) as endpoint:
        assert await ask(endpoint, request() * 2) == OK * 2
        assert origin.connections == 1
        origin.tls = certified(trustme.CA())
        assert b" 502 The origin gave no answer: its certificate" in await ask(endpoint, request())
    async with reaching(rt, misnamed := Origin(tls=tls), "https://other.test:{}") as endpoint:
        assert b"Hostname mismatch" in await ask(endpoint, request())
    assert (len(origin.seen), misnamed.seen) == (2, [])
    assert "A request to https://other.test:" in caplog.text


async def test_bodies_go_through_tls_too(rt, tls):
    data = os.urandom(300_000)
    sized = request("POST /", f"Content-Length: {len(data)}", body=data)
    chunked = request("POST /", "Transfer-Encoding: chunked", body=b"2\r\nab\r\n0\r\n\r\n")
    async with reaching(rt, origin := Origin(tls=tls), SECURE) as endpoint:
        assert await ask(endpoint, (request() + sized + chunked) * 10) == OK * 30
    assert [seen.body for seen in origin.seen] == [b"", data, b"ab"] * 10


async def test_one_context_is_built_for_all_and_not_on_the_loop(rt, tls, monkeypatch):
    build, threads = ssl.create_default_context, []

    def noting(*args, **kwargs):
        threads.append(threading.current_thread())
        return build(*args, **kwargs)

    monkeypatch.setattr(ssl, "create_default_context", noting)
    async with serving(Origin(tls=tls)) as port:
        await asyncio.gather(*(rt.reach_url(SECURE.format(port)) for _ in range(20)))
        async with reached(rt, SECURE.format(port)) as endpoint:
            assert await ask(endpoint, request()) == OK
    assert len(threads) == 1 and threads != [threading.current_thread()]


async def test_a_secure_websocket(rt, tls):
    async def echo(peer):
        async for message in peer:
            await peer.send(message)

    async with websockets.serve(echo, "127.0.0.1", 0, ssl=tls, compression=None) as server:
        url = f"wss://api.test:{server.sockets[0].getsockname()[1]}"
        async with (
            reached(rt, url) as endpoint,
            websockets.connect(f"ws://127.0.0.1:{endpoint.port}", proxy=None) as client,
        ):

            async def send():
                for number in range(20):
                    await client.send(bytes([number]) * 500_000)

            sending = asyncio.create_task(send())
            for number in range(20):
                assert await client.recv() == bytes([number]) * 500_000
            await sending


async def test_closing_ends_a_handshake_that_is_stuck(rt, tls):
    greeted, ended = asyncio.Event(), asyncio.Event()

    async def silent(reader, writer):
        try:
            while await reader.read(65536):
                greeted.set()
        finally:
            ended.set()

    async with serving(silent) as port:
        inside = await rt.reach_url(SECURE.format(port))
        async with await rt.expose(inside.port) as endpoint:
            asking = asyncio.create_task(ask(endpoint, request()))
            await greeted.wait()
            await inside.close()
            await asyncio.wait_for(ended.wait(), 60)
            with pytest.raises(ConnectionResetError):
                await asking


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_https_proxy_gets_a_tunnel_and_no_key(rt, tls, monkeypatch, scheme):
    heads, origin = [], Origin(tls=tls)

    async def copy(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)

    async def company(reader, writer):
        if scheme == "https":
            await writer.start_tls(tls)
        heads.append((await reader.readuntil(b"\r\n\r\n")).decode())
        inward, outward = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        answering = asyncio.create_task(copy(inward, writer))
        try:
            await copy(reader, outward)
        finally:
            answering.cancel()
            outward.transport.abort()

    async with serving(origin) as port, serving(company) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"{scheme}://me:pass@proxy.test:{proxy}")
        for exempt in ("", ".test"):
            monkeypatch.setenv("no_proxy", exempt)
            async with reached(rt, SECURE.format(port) + f"?key={KEY}") as endpoint:
                assert await ask(endpoint, request("POST /", "Content-Length: 1", body=b"a")) == OK
    (head,) = heads
    assert head.startswith(f"CONNECT api.test:{port} ") and LOGIN in head and KEY not in head
    assert [seen.values("proxy-authorization") for seen in origin.seen] == [[], []]


async def test_http_proxy_s_error_pages_are_withheld(rt, monkeypatch):
    async with serving(company := Origin()) as proxy:
        monkeypatch.setenv("HTTP_PROXY", f"me:pass@127.0.0.1:{proxy}")
        async with reached(rt, "http://api.test:1") as endpoint:
            assert await ask(endpoint, request("GET /a")) == OK
            company.answer = f"HTTP/1.1 503 {KEY}\r\nX-Squid-Error: ERR\r\n\r\n".encode()
            answer = await ask(endpoint, request())
    assert answer.startswith(b"HTTP/1.1 502 The harness's own proxy answered 503\r\n")
    assert company.seen[0].line == "GET http://api.test:1/a"
    assert company.seen[0].values("proxy-authorization") == [LOGIN]


async def test_a_proxy_that_is_no_url_is_named_and_not_quoted(rt, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", f"ftp://me:{KEY}@proxy.test")
    with pytest.raises(ar.ConfigError, match="HTTPS_PROXY is no http") as caught:
        await rt.reach_url("https://api.test:1")
    assert KEY not in str(caught.value)
