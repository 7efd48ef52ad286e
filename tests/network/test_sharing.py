"""No stuck host or client holds up another, and requests arrive as they were sent."""

import asyncio
import ssl
from ipaddress import ip_address

import pytest
import trustme
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve

import anyruntime as ar
from anyruntime._channel import admission, egress, ports, sockets

from ..support.internet import PUBLIC
from ..support.servers import connected, serving, serving_files
from ..support.specs import BUSYBOX, DOCKER
from ..support.waiting import until

pytestmark = [pytest.mark.docker, pytest.mark.network_policy, pytest.mark.usefixtures("internet")]

ALLOW = ar.Network(allow=["*.test"])
FLOOD = """
import os, socket, sys
proxy = "127.0.0.1", int(os.environ["http_proxy"].rpartition(":")[2])
held = [socket.create_connection(proxy) for _ in range(int(sys.argv[1]))]
for number, connection in enumerate(held):
    if request := sys.argv[2 + number % len(sys.argv[2:])]:  # An idle one may have been reset.
        connection.sendall(request.encode())
print(flush=True)
input()
"""


@pytest.fixture
async def rt():
    async with ar.create(DOCKER, network=ALLOW) as rt:
        yield rt


@pytest.fixture
def http(tmp_path):
    (tmp_path / "f").write_text("content")
    with serving_files(tmp_path) as port:
        yield port


async def fetch(rt, url):
    return (await rt.run(["curl", "-s", url], timeout=100)).stdout


async def proxy_endpoint(rt):
    return await rt.expose(int((await rt.shell("echo ${https_proxy##*:}")).stdout))


class Silent:
    """A server that neither answers nor hangs up."""

    def __init__(self):
        self.arrived = 0

    async def __call__(self, reader, writer):
        self.arrived += 1
        await asyncio.Event().wait()


async def test_a_stuck_host_holds_up_no_other_and_a_killed_client_frees_it(rt, http):
    limit = admission.MAX_OUTBOUND
    async with serving(silent := Silent()) as port:
        lines = (f"GET http://stuck.test:{port}/", f"CONNECT stuck.test:{port}")
        requests = [f"{line} HTTP/1.1\r\nHost: x\r\n\r\n" for line in lines]
        async with await rt.spawn(["python3", "-c", FLOOD, str(limit + 10), *requests]) as flood:
            await anext(flood.stdout)
            await until(lambda: silent.arrived >= limit)
            assert await fetch(rt, f"good.test:{http}/f") == "content"
            assert "denies bad.invalid" in await fetch(rt, "bad.invalid")
            assert silent.arrived == limit
        await until(lambda: silent.arrived == limit + 10 and not rt._egress._connections)


async def test_idle_clients_make_way(rt, http, monkeypatch):
    monkeypatch.setattr(admission, "MAX_CLIENTS", 20)
    async with await rt.spawn(["python3", "-c", FLOOD, "300", ""]) as flood:
        await anext(flood.stdout)
        assert await fetch(rt, f"good.test:{http}/f") == "content"
        assert len(rt._networking._clients._all) <= 20


async def test_stuck_lookups_hold_up_no_other(rt, http, monkeypatch):
    asked = []

    async def resolve(name):
        asked.append(name)
        if name != "good.test":
            await asyncio.Event().wait()
        return [ip_address(PUBLIC)]

    monkeypatch.setattr(egress, "resolve", resolve)
    requests = [f"CONNECT stuck{number}.test HTTP/1.0\r\n\r\n" for number in range(5)]
    async with await rt.spawn(["python3", "-c", FLOOD, "100", *requests]):
        await until(lambda: len(asked) >= 5)
        assert await fetch(rt, f"good.test:{http}/f") == "content"
    assert len(asked) == 6


async def test_a_lookup_that_awaits_its_turn_obeys_a_tighter_policy(internet):
    way_out = egress.Egress("box", ALLOW)
    way_out._lookup_slots = slots = asyncio.Semaphore(0)
    waiting = asyncio.create_task(way_out.open_ports("a.test"))
    await until(lambda: slots._waiters)
    await way_out.change("none")
    slots.release()
    with pytest.raises(egress.Denied):
        await waiting
    assert (internet.looked_up, slots.locked()) == ([], False)


async def test_a_client_that_only_half_closes_is_waited_for(rt, monkeypatch):
    """Another client leaves later, and is noticed. So the guest has looked at the first."""
    ask = (
        "import socket, sys; c = socket.create_connection(sys.argv[1:3]); c.sendall(b'last words')"
        "; c.shutdown(1); sys.argv[3:] and print(c.recv(9))"
    )
    heard, may_answer = [], asyncio.Event()

    async def slow(reader, writer):
        heard.append(await reader.read())
        await may_answer.wait()
        writer.write(b"answer")

    monkeypatch.setattr(ports, "_GRACE_AFTER_DISCONNECT", 600)
    async with serving(slow) as port, await rt.reach_host(port) as inside:
        argv = ["python3", "-c", ask, inside.host, str(inside.port)]
        listener = rt._networking._ports[-1]
        waiting = asyncio.create_task(rt.run([*argv, "wait"]))
        await until(lambda: heard)
        tasks = len(listener._tasks)
        await rt.run(argv, check=True)
        await until(lambda: len(heard) == 2 and len(listener._tasks) == tasks)
        may_answer.set()
        assert (await waiting).stdout == "b'answer'\n"
    assert heard == [b"last words"] * 2


async def test_odd_requests_and_upgrades_pass_as_they_are(rt):
    async def mirror(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(head), head))

    async def shout(websocket):
        await websocket.send((await websocket.recv()).upper())

    async with serving(mirror) as port:
        urls = [f"http://a.test:{port}/?q=café", f"http://b.test:{port}/{{ü}}|"]
        answers = (await rt.run(["curl", "-sg", *urls])).stdout
        assert "GET /?q=café HTTP/1.1\r\n" in answers
        assert answers.count("GET /") == 2
        async with connected(await proxy_endpoint(rt)) as (reader, writer):
            request = b"GET http://a.test:%d/\xff#x HTTP/1.1\r\nHost: a\r\n\r\n" % port
            writer.write(request * 2)
            writer.write_eof()
            assert (await reader.read()).count(b"GET /\xff#x HTTP/1.1\r\n") == 2
    async with serve(shout, "127.0.0.1", 0) as server:
        port, proxy = server.sockets[0].getsockname()[1], await proxy_endpoint(rt)

        async def as_absolute_url(reader, writer):
            async with connected(proxy) as (answers, requests):
                await reader.readexactly(len(b"GET "))
                requests.write(b"GET http://a.test:%d" % port)
                await asyncio.gather(copy(reader, requests), copy(answers, writer))

        async with (
            serving(as_absolute_url) as relay,
            connect(f"ws://127.0.0.1:{relay}/", proxy=None) as websocket,
        ):
            await websocket.send("hello")
            assert await websocket.recv() == "HELLO"


async def test_a_client_may_end_its_half_before_the_upgrade(rt):
    async def switch(reader, writer):
        await reader.read()
        writer.write(b"HTTP/1.1 101 OK\r\nUpgrade: x\r\n\r\nswitched")

    async with serving(switch) as port, connected(await proxy_endpoint(rt)) as (reader, writer):
        writer.write(b"GET http://a.test:%d HTTP/1.1\r\nHost: a\r\nUpgrade: x\r\n\r\n" % port)
        writer.write_eof()
        assert (await reader.read()).endswith(b"\r\n\r\nswitched")


async def copy(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)
    writer.write_eof()


async def test_a_client_that_leaves_tls_to_the_proxy(tmp_path, monkeypatch):
    (tmp_path / "f").write_text("content" * 100_000)
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("good.test").configure_cert(context)
    authority.configure_trust(trusting := ssl.create_default_context())
    monkeypatch.setattr(sockets, "_tls_context", lambda: trusting)
    with serving_files(tmp_path, context) as port:
        async with ar.create(DOCKER, image=BUSYBOX, network=ALLOW) as rt:
            script = (
                f"printf 'GET https://%s:{port}/f HTTP/1.0\\r\\n\\r\\n' $NAME"
                " | nc 127.0.0.1 ${http_proxy##*:}"
            )
            good = (await rt.shell(script, env={"NAME": "good.test"})).stdout
            assert good.endswith("\r\n\r\n" + "content" * 100_000)
            forged = (await rt.shell(script, env={"NAME": "other.test"})).stdout
            assert " 502 TLS with other.test" in forged
