"""What `reach_url` adds to a request goes to its origin, and nowhere else."""

import base64
import logging
from urllib.parse import quote

import pytest

import anyruntime as ar

from ..support.servers import connected, serving
from .origins import KEY, OK, Origin, ask, reaching, request

UPGRADE = ("Connection: Upgrade", "Upgrade: websocket")


@pytest.fixture
async def rt():
    async with ar.create("subprocess") as rt:
        yield rt


async def test_the_sandbox_can_neither_replace_nor_remove_a_header(rt):
    forged = ("x-api-KEY: a", "X-Api-Key: b", "X_Api_Key: c", "Connection: x-api-key, x-hop, host")
    routing = ("X-Forwarded-Host: b.invalid", "Forwarded: host=b.invalid", "Proxy-Authorization: a")
    async with reaching(rt, origin := Origin(), headers={"X-Api-Key": f"{KEY}\n"}) as endpoint:
        await ask(endpoint, request("GET /", *forged, *routing, "X-Hop: 1", "X-Own: kept"))
    (host, *others) = origin.seen[0].headers
    assert host[0] == "host" and host[1].startswith("127.0.0.1:")
    assert others == [("x-own", "kept"), ("x-api-key", KEY)]


async def test_the_harness_may_name_the_host(rt):
    async with reaching(rt, origin := Origin(), headers={"host": "a.test"}) as endpoint:
        await ask(endpoint, request())
    assert origin.seen[0].headers == [("host", "a.test")]


async def test_no_request_names_another_origin_or_is_reflected(rt):
    async with serving(other := Origin()) as port, reaching(rt, origin := Origin()) as endpoint:
        there = f"127.0.0.1:{port}"
        both = ("Content-Length: 5", "Transfer-Encoding: chunked")
        for status, data in [
            (400, request(f"GET http://{there}/")),
            (400, request(f"GET //{there}/")),
            (400, request(f"GET /a/..//{there}/")),
            (400, request(f"GET @{there}/")),
            (400, request("GET /#")),
            (400, request("OPTIONS *")),
            (400, request("GET /", f"Host: {there}")),
            (400, request("POST /", *both, body=b"0\r\n\r\n")),
            (400, request("POST /", "Content-Length: 1", "Content-Length: 2", body=b"ab")),
            (400, b"\x16\x03\x01 is not HTTP\r\n\r\n"),
            (405, request(f"CONNECT {there}")),
            (405, request("TRACE /")),
            (405, request("trace /")),
            (405, request("TRACK /")),
            (405, request("POST /", "X-HTTP-Method-Override: Trace")),
            (414, request(f"GET /{'a' * 70_000}")),
            (431, b"GET / HTTP/1.1\r\nX: " + b"a" * 2_000_000),
            (501, request("POST /", "Transfer-Encoding: gzip, chunked")),
        ]:
            answer = await ask(endpoint, data + request())
            assert answer.startswith(b"HTTP/1.1 %d " % status), data[:80]
            assert answer.count(b"\r\n\r\n") == 1 and KEY.encode() not in answer
        assert origin.connections == 0
        answer = await ask(endpoint, b"GET / HTTP/1.1\r\nHost: %b\r\n\r\n" % there.encode())
        assert answer == OK and origin.seen[0].values("host") != [there]
    assert other.connections == 0


async def test_a_redirect_is_passed_on_and_no_cookie_is_kept(rt):
    async with serving(other := Origin()) as port:
        moved = f"Location: http://127.0.0.1:{port}/?a=b\r\nSet-Cookie: a=1\r\nSet-Cookie: b=2"
        origin = Origin(f"HTTP/1.1 307 Moved\r\n{moved}\r\nContent-Length: 0\r\n\r\n".encode())
        async with reaching(rt, origin) as endpoint:
            assert await ask(endpoint, request() * 2) == origin.answer * 2
    assert other.connections == 0
    assert [seen.values("cookie") for seen in origin.seen] == [[], []]


@pytest.mark.parametrize("first", [(), UPGRADE], ids=["pipelined", "after a refused upgrade"])
async def test_what_follows_a_request_is_checked_as_another(rt, first):
    async with reaching(rt, origin := Origin()) as endpoint:
        second = request("GET /second", "Authorization: forged")
        answer = await ask(endpoint, request("GET /", *first) + second + request("TRACE /"))
    assert answer.startswith(OK * 2 + b"HTTP/1.1 405 ")
    assert [seen.line for seen in origin.seen] == ["GET /", "GET /second"]
    assert origin.seen[1].values("authorization") == [f"Bearer {KEY}"]


async def test_only_a_websocket_is_offered_as_an_upgrade(rt):
    origin = Origin(b"HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\n")
    async with reaching(rt, origin) as endpoint:
        answer = await ask(endpoint, request("GET /", "Connection: upgrade", "Upgrade: h2c"))
    assert origin.seen[0].values("upgrade") == [] and answer.startswith(b"HTTP/1.1 502 ")


async def test_a_body_keeps_its_framing_and_loses_its_trailers(rt):
    hidden = request("TRACE /")
    sized = request("POST /", f"Content-Length: {len(hidden)}", "Connection: content-length")
    trailed = b"1\r\na\r\n0\r\nAuthorization: forged\r\n\r\n"
    async with reaching(rt, origin := Origin()) as endpoint:
        chunked = request("POST /", "Transfer-Encoding: chunked", body=trailed)
        assert await ask(endpoint, sized + hidden + chunked) == OK * 2
    assert [seen.body for seen in origin.seen] == [hidden, b"a"]
    assert origin.seen[1].values("authorization") == [f"Bearer {KEY}"]


@pytest.mark.parametrize(("method", "status"), [("GET", 200), ("POST", 404), ("POST", 200)])
async def test_a_body_that_the_origin_ignores_cannot_swallow_the_next_request(rt, method, status):
    async def careless(reader, writer):
        """It reads no body but that of /echo, which it sends back."""
        while head := await reader.readuntil(b"\r\n\r\n"):
            body = await reader.readuntil(b"\r\n\r\n") if b"/echo" in head else b""
            writer.write(b"HTTP/1.1 %d \r\nContent-Length: %d\r\n\r\n" % (status, len(body)) + body)

    hidden = request("POST /echo")
    async with reaching(rt, careless) as endpoint:
        first = request(f"{method} /", f"Content-Length: {len(hidden)}", body=hidden)
        answer = await ask(endpoint, first + request())
    assert answer.count(b"HTTP/1.1 %d" % status) == 2 and KEY.encode() not in answer


async def test_a_query_is_added_and_is_taken_out_of_redirects(rt):
    def moved(seen):
        target = seen.line.split()[1]
        links = f"Location: {target}\r\nLink: <{target}>; rel=next\r\nRefresh: 0; url={target}"
        links += f"\r\nX-Login: /login?next={quote(target)}\r\nX-Plain: /login?next={target}"
        return f"HTTP/1.1 308 Moved\r\n{links}\r\nContent-Length: 0\r\n\r\n".encode()

    url = f"http://127.0.0.1:{{}}/v1?key={KEY}"
    async with reaching(rt, origin := Origin(moved), url) as endpoint:
        answer = await ask(endpoint, request("GET /a?%6Bey=forged&b=c%2F+d") + request("GET /e"))
    assert [s.line for s in origin.seen] == [f"GET /a?key={KEY}&b=c%2F+d", f"GET /e?key={KEY}"]
    assert b"Location: /a?b=c%2F+d\r\n" in answer and b"Link: </e>; rel=next\r\n" in answer
    assert KEY.encode() not in answer


async def test_no_log_or_error_holds_a_secret(rt, caplog):
    caplog.set_level(logging.DEBUG)
    url = f"http://me:{KEY}@127.0.0.1:{{}}/v1?key={KEY}"
    async with reaching(rt, origin := Origin(), url, {"X-Key": KEY}) as endpoint:
        origin.answer = f"HTTP/1.1 200 OK\r\nX-Got: {KEY}\r\nContent-Length: 0\r\n\r\n".encode()
        assert await ask(endpoint, request()) == origin.answer
        origin.answer = f"I do not know {KEY}\r\n\r\n".encode()
        answers = [await ask(endpoint, request()) for _ in range(2)]
        assert all(a.startswith(b"HTTP/1.1 502 ") and KEY.encode() not in a for a in answers)
        origin.answer = f"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n{KEY}\r\n".encode()
        async with connected(endpoint) as (reader, writer):
            writer.write(request())
            with pytest.raises(ConnectionResetError):
                await reader.read()
    login = base64.b64encode(f"me:{KEY}".encode()).decode()
    assert origin.seen[0].values("authorization") == [f"Basic {login}"]
    assert "receive_response_body.failed" in caplog.text  # So httpcore was logging.
    assert KEY not in caplog.text and login not in caplog.text
    assert [r.levelname for r in caplog.records if r.levelno > logging.INFO] == ["WARNING"]
