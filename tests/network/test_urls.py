"""`reach_url`: real clients, streams, and the life of a connection."""

import asyncio
import gzip
import json
import os
import socket
import sys
from contextlib import AsyncExitStack, suppress

import pytest
import websockets

import anyruntime as ar
from anyruntime._channel import admission, reverse_proxy
from anyruntime._channel import origin as dialling

from ..support.servers import connected, serving
from ..support.specs import DEBIAN, DOCKER, on_containers
from ..support.waiting import until
from .origins import HEADERS, KEY, OK, Origin, ask, reached, reaching, request

CHUNKED = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
)
AGENT = """
import openai, sys
question = {"model": "m", "messages": [{"role": "user", "content": "Hello"}]}
for base_url in sys.argv[1:]:
    chat = openai.OpenAI(base_url=base_url, api_key="none", max_retries=0).chat.completions
    print(chat.create(**question).choices[0].message.content)
    print([piece.choices[0].delta.content for piece in chat.create(**question, stream=True)])
"""
FETCH = "import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).read().decode())"


@pytest.fixture
async def rt():
    async with ar.create("subprocess") as rt:
        yield rt


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def model(seen):
    if json.loads(seen.body).get("stream"):
        pieces = [json.dumps({"choices": [{"delta": {"content": word}}]}) for word in ("a", "b")]
        events = [chunk(f"data: {piece}\n\n".encode()) for piece in (*pieces, "[DONE]")]
        return b"".join([CHUNKED, *events, chunk(b"")])
    body = gzip.compress(json.dumps({"choices": [{"message": {"content": "whole"}}]}).encode())
    head = "HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Encoding: gzip\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


@pytest.mark.lengthy
async def test_the_openai_client_works_with_the_path_on_either_side(rt, tmp_path):
    async with serving(origin := Origin(model)) as port:
        with_path = await rt.reach_url(f"http://127.0.0.1:{port}/v1", HEADERS)
        without = await rt.reach_url(f"http://127.0.0.1:{port}", HEADERS)
        argv = [sys.executable, "-c", AGENT, with_path.url, without.url + "/v1"]
        result = await rt.run(argv, env={"HOME": str(tmp_path)}, check=True)
    assert result.stdout == "whole\n['a', 'b']\n" * 2
    assert [seen.line for seen in origin.seen] == ["POST /v1/chat/completions"] * 4
    assert all(seen.values("authorization") == [f"Bearer {KEY}"] for seen in origin.seen)


async def fetch_from(rt):
    async with serving(origin := Origin()) as port:
        endpoint = await rt.reach_url(f"http://127.0.0.1:{port}/v1", HEADERS)
        result = await rt.run(["python3", "-c", FETCH, endpoint.url], check=True)
    assert (result.stdout, origin.seen[0].values("authorization")) == ("ok\n", [f"Bearer {KEY}"])


@on_containers({"host_access"}, with_prime=True)
async def test_it_needs_no_network(spec):
    async with ar.create(spec, network="none") as rt:
        await fetch_from(rt)
        await rt.set_network(ar.Network(allow=["a.invalid"]))
        await fetch_from(rt)


@pytest.mark.docker
@pytest.mark.compose
async def test_on_the_main_service_of_a_project(tmp_path):
    service = {"image": DEBIAN, "entrypoint": "sleep 600"}
    (file := tmp_path / "compose.yaml").write_text(json.dumps({"services": {"main": service}}))
    async with ar.create(DOCKER, image=None, compose=ar.Compose(file), network="none") as rt:
        await fetch_from(rt)


async def test_the_harness_listens_on_no_port(rt, monkeypatch):
    monkeypatch.setattr(socket.socket, "listen", lambda *_: pytest.fail("it listens"))
    endpoint = await rt.reach_url(f"http://127.0.0.1:1/v1?key={KEY}", HEADERS)
    assert repr(endpoint) == f"<Endpoint http://127.0.0.1:{endpoint.port}/v1>"


async def test_each_piece_of_both_bodies_is_passed_on_as_it_comes(rt):
    heard, may_go_on = asyncio.Event(), asyncio.Event()

    async def stepwise(reader, writer):
        await reader.readuntil(b"first")
        heard.set()
        await reader.readuntil(b"0\r\n\r\n")
        writer.write(CHUNKED + chunk(b"data: 1\n\n"))
        await may_go_on.wait()
        writer.write(chunk(b"data: 2\n\n") + chunk(b""))

    async with reaching(rt, stepwise) as endpoint, connected(endpoint) as (reader, writer):
        writer.write(request("POST /", "Transfer-Encoding: chunked", "Expect: 100-continue"))
        assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
        writer.write(chunk(b"first"))
        await heard.wait()
        writer.write(chunk(b""))
        assert await reader.readuntil(b"1\n\n\r\n") == CHUNKED + chunk(b"data: 1\n\n")
        may_go_on.set()
        assert await reader.readuntil(b"0\r\n\r\n") == chunk(b"data: 2\n\n") + chunk(b"")


async def test_bodies_pass_unchanged(rt):
    body = gzip.compress(os.urandom(3_000_000))
    fields = ("Content-Encoding: gzip", f"Content-Length: {len(body)}")
    head = "\r\n".join(["HTTP/1.1 200 Fine", *fields, "", ""]).encode()
    async with reaching(rt, origin := Origin(lambda seen: head + seen.body)) as endpoint:
        put = request("PUT /a%2Fb?c=%20+&d", *fields, body=body)
        assert await ask(endpoint, put + request("HEAD /") + put) == head + body + head * 2 + body
    assert origin.connections == 2  # Only the request with no body is followed by another.
    assert [seen.line for seen in origin.seen[:2]] == ["PUT /a%2Fb?c=%20+&d", "HEAD /"]


async def test_an_answer_streams_while_the_request_does(rt):
    async def echo(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\n")
        for _ in range(3):
            writer.write(await reader.readexactly(1))

    async with reaching(rt, echo) as endpoint, connected(endpoint) as (reader, writer):
        writer.write(request("POST /", "Content-Length: 3"))
        await reader.readuntil(b"\r\n\r\n")
        for byte in (b"a", b"b", b"c"):
            writer.write(byte)
            assert await reader.readexactly(1) == byte


async def test_a_body_that_is_accepted_early_still_arrives_whole(rt):
    data, taken = os.urandom(5_000_000), []

    async def accepting(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(OK)
        taken.append(await reader.readexactly(len(data)))

    async with reaching(rt, accepting) as endpoint:
        upload = request("PUT /", f"Content-Length: {len(data)}", body=data)
        assert await ask(endpoint, upload * 2) == OK * 2
        await until(lambda: len(taken) == 2, 30)
    assert taken == [data, data]


async def test_a_short_query_costs_no_header_that_only_looks_like_it(rt):
    answer = OK.replace(b"\r\n", b"\r\nX: event-stream\r\nLink: </?per_page=1&page=10>\r\n", 1)
    async with reaching(rt, Origin(answer), "http://127.0.0.1:{}/?stream&page=1") as endpoint:
        assert await ask(endpoint, request()) == answer


async def test_a_refusal_arrives_although_the_origin_reads_no_body(rt):
    answered = asyncio.Event()

    async def refusing(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 413 Too large\r\nContent-Length: 0\r\n\r\n")
        await answered.wait()

    async with reaching(rt, refusing) as endpoint:
        upload = request("PUT /", "Content-Length: 40000000", body=bytes(40_000_000))
        try:
            answer = await ask(endpoint, upload)
            assert answer.startswith(b"HTTP/1.1 413 ") and b"Connection: close" in answer
        finally:
            answered.set()


async def test_an_old_client_and_an_old_server(rt):
    async def old(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.0 200 OK\r\n\r\nuntil the end")

    async with reaching(rt, old) as endpoint:
        assert (await ask(endpoint, b"GET / HTTP/1.0\r\n\r\n")).endswith(b"\r\n\r\nuntil the end")
        assert (await ask(endpoint, request() * 2)).count(chunk(b"until the end") + chunk(b"")) == 2


async def test_a_websocket(rt):
    async def greet(peer):
        await peer.send(f"{peer.request.path} {peer.request.headers['Authorization']}")
        await peer.send(await peer.recv())
        await peer.close(4000)

    async with websockets.serve(greet, "127.0.0.1", 0) as server:
        url = f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}/live"
        endpoint, data = await rt.reach_url(url, HEADERS), os.urandom(500_000)
        async with websockets.connect(endpoint.url, proxy=None) as client:
            assert await client.recv() == f"/live Bearer {KEY}"
            await client.send(data)
            assert await client.recv() == data
            await client.wait_closed()
    assert client.close_code == 4000


async def test_a_dead_origin_gives_502(rt):
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        async with reached(rt, f"http://127.0.0.1:{dead.getsockname()[1]}") as endpoint:
            upload = request("POST /", "Content-Length: 3000000", body=bytes(3_000_000))
            answer = await ask(endpoint, upload)
    assert answer.startswith(b"HTTP/1.1 502 The origin gave no answer: ConnectError\r\n")


async def test_an_answer_that_is_cut_short_has_no_false_end(rt):
    async def dying(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(CHUNKED + chunk(b"half"))

    async with reaching(rt, dying) as endpoint:
        with pytest.raises(ConnectionResetError):
            await ask(endpoint, b"GET / HTTP/1.0\r\n\r\n")


async def test_a_silent_origin_is_waited_for(rt, monkeypatch):
    """The loop's clock jumps an hour while the origin thinks, which any deadline would notice."""
    loop = asyncio.get_running_loop()

    async def thinking(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        for piece in (OK[:-1], OK[-1:]):
            await asyncio.sleep(0.05)
            monkeypatch.setattr(loop, "time", lambda clock=loop.time: clock() + 3600)
            await asyncio.sleep(0.05)
            writer.write(piece)

    async with reaching(rt, thinking) as endpoint, connected(endpoint) as (reader, writer):
        writer.write(request())
        assert await reader.readexactly(len(OK)) == OK


async def test_a_handshake_that_never_ends_gives_502(rt, monkeypatch):
    monkeypatch.setitem(dialling._TIMEOUTS, "connect", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as stuck:
        async with reached(rt, f"https://127.0.0.1:{stuck.getsockname()[1]}") as endpoint:
            assert b" 502 The origin gave no answer: ConnectTimeout" in await ask(
                endpoint, request()
            )


@pytest.mark.parametrize("answer", [b"", CHUNKED], ids=["before the answer", "within it"])
@pytest.mark.parametrize("ended", ["client", "endpoint", "sandbox"])
async def test_a_request_ends_with_its_client_endpoint_or_sandbox(rt, ended, answer):
    if ended == "client" and sys.platform != "linux":
        pytest.skip("only Linux tells a client that has left from one that has half-closed")
    async with serving(origin := Origin(answer)) as port:
        endpoint = await rt.reach_url(f"http://127.0.0.1:{port}")
        client = await rt.spawn([sys.executable, "-c", FETCH, endpoint.url])
        await until(lambda: origin.seen)
        await {"client": client.kill, "endpoint": endpoint.close, "sandbox": rt.stop}[ended]()
        await until(lambda: not origin.open, seconds=25)  # Other ports wait for 30 s.
        if ended == "endpoint":
            assert await client.wait() == 1


@pytest.mark.parametrize("direction", ["up", "down"])
async def test_a_reader_that_stalls_stops_the_sender_and_not_the_close(rt, direction):
    size, stalled = 1 << 30, asyncio.Event()

    async def flood(writer):
        with suppress(TimeoutError):
            for _ in range(100):
                writer.write(bytes(1 << 20))
                await asyncio.wait_for(writer.drain(), 0.3)
            return
        stalled.set()

    async def server(reader, writer):
        if direction == "down":
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % size)
            await flood(writer)
        await asyncio.Event().wait()

    async with serving(server) as port:
        endpoint = await rt.reach_url(f"http://127.0.0.1:{port}")
        async with connected(endpoint) as (_, writer):
            writer.write(request("PUT /", f"Content-Length: {size if direction == 'up' else 0}"))
            if direction == "up":
                await flood(writer)
            await until(stalled.is_set, seconds=30)
            await asyncio.wait_for(endpoint.close(), 30)


async def test_an_idle_client_keeps_its_connection_and_frees_the_origin_s(rt, monkeypatch):
    monkeypatch.setattr(reverse_proxy, "_KEEP_ALIVE", 0.01)
    async with reaching(rt, origin := Origin()) as endpoint:
        async with connected(endpoint) as (reader, writer):
            for _ in range(2):
                writer.write(request())
                assert await reader.readexactly(len(OK)) == OK
                await until(lambda: not origin.open)
        assert origin.connections == 2


async def test_a_sandbox_s_endpoints_share_its_limits(rt, monkeypatch):
    for name, limit in {"MAX_OUTBOUND": 4, "MAX_CLIENTS": 8}.items():
        monkeypatch.setattr(admission, name, limit)
    async with serving(origin := Origin(b"")) as port, AsyncExitStack() as stack:
        endpoints = [await rt.reach_url(f"http://127.0.0.1:{port}") for _ in range(2)]
        readers = []
        for number in range(12):
            reader, writer = await stack.enter_async_context(connected(endpoints[number % 2]))
            writer.write(request())
            readers.append(reader)
            await until(lambda: len(origin.seen) >= min(len(readers), 4))
        await until(lambda: sum(bool(reader.exception()) for reader in readers) == 4)
        assert origin.connections == 4 and not any(reader.exception() for reader in readers[:4])
