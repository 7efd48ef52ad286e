"""`expose` and `reach_host`."""

import asyncio
import os
import random
import socket
import stat
import struct
import sys
from contextlib import AsyncExitStack, asynccontextmanager

import mcp
import pytest
import websockets

import anyruntime as ar
from anyruntime._channel.admission import MAX_OUTBOUND

from ..support import leaks
from ..support.servers import connected, echo, serving
from ..support.specs import on_every_backend, source_of
from ..support.waiting import until

pytestmark = [on_every_backend({"port_exposure", "host_access"}), pytest.mark.slow("prime")]

WEB_SERVER = """
import http.server as h, socket, sys
class Server(h.ThreadingHTTPServer):
    address_family = socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET
    request_queue_size = 512
    server_bind = h.socketserver.TCPServer.server_bind
class Handler(h.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def log_message(*args): pass
server = Server((sys.argv[1], 0), Handler)
print(server.server_address[1], flush=True)
server.serve_forever()
"""
GET = b"GET /f HTTP/1.1\r\nHost: x\r\n\r\n"


@pytest.fixture
async def rt(spec):
    async with ar.create(spec) as rt:
        yield rt


def python(rt):
    return "python3" if "task_images" in rt.capabilities else sys.executable


async def web_server(rt, host="127.0.0.1"):
    await rt.write_text("f", "<content>")
    server = await rt.spawn([python(rt), "-c", WEB_SERVER, host])
    return int(await anext(server.stdout))


@asynccontextmanager
async def round_trip(rt, port):
    """An endpoint that leads into the sandbox and back out to a port of ours."""
    async with await rt.reach_host(port) as inside, await rt.expose(inside.port) as outside:
        yield outside


@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
async def test_keep_alive_http_to_a_port_chosen_after_start(rt, host):
    if host == "0.0.0.0" and "task_images" not in rt.capabilities:
        host = "::1"  # On the host, tests listen on loopback alone.
    endpoint = await rt.expose(await web_server(rt, host))
    assert (endpoint.host, endpoint.url) == ("127.0.0.1", f"http://127.0.0.1:{endpoint.port}")
    async with connected(endpoint) as (reader, writer):
        for _ in range(5):
            writer.write(GET)
            assert (await reader.readuntil(b"<content>")).startswith(b"HTTP/1.1 200")


async def test_the_harness_side_binds_loopback_only(rt):
    endpoint = await rt.expose(8000)
    names = []
    for fd, _ in leaks.descriptors():
        if stat.S_ISSOCK(os.fstat(fd).st_mode):
            with socket.socket(fileno=os.dup(fd)) as copy:
                names.append(copy.getsockname())
    assert [name[0] for name in names if name[1:2] == (endpoint.port,)] == ["127.0.0.1"]


async def test_200_connections_at_once_while_commands_run(rt):
    endpoint = await rt.expose(await web_server(rt))
    async with AsyncExitStack() as stack:
        streams = [await stack.enter_async_context(connected(endpoint)) for _ in range(200)]
        for _ in range(2):
            for _, writer in streams:
                writer.write(GET)
            assert (await rt.shell("echo hi")).stdout == "hi\n"
            await asyncio.gather(*(reader.readuntil(b"<content>") for reader, _ in streams))


async def test_server_sent_events_arrive_one_by_one(rt):
    events = asyncio.Queue()

    async def stream(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
        while True:
            writer.write(await events.get())

    async with (
        serving(stream) as port,
        round_trip(rt, port) as at,
        connected(at) as (reader, writer),
    ):
        writer.write(GET)
        await reader.readuntil(b"\r\n\r\n")
        for number in range(5):
            events.put_nowait(event := b"data: %d\n\n" % number)
            assert await reader.readuntil(b"\n\n") == event


async def test_websockets(rt):
    async def reverse(websocket):
        async for message in websocket:
            await websocket.send(message[::-1])

    async with (
        websockets.serve(reverse, "127.0.0.1", 0) as server,
        round_trip(rt, server.sockets[0].getsockname()[1]) as at,
        websockets.connect(at.url.replace("http", "ws"), proxy=None) as client,
    ):
        for message in ("text", os.urandom(900_000)):
            await client.send(message)
            assert await client.recv() == message[::-1]
    assert client.close_code == 1000


async def test_the_server_may_close_its_half_first(rt):
    received = asyncio.get_running_loop().create_future()

    async def speak_then_listen(reader, writer):
        writer.write(b"all I have")
        writer.write_eof()
        received.set_result(await reader.read())

    data = os.urandom(3_000_000)
    async with (
        serving(speak_then_listen) as port,
        round_trip(rt, port) as at,
        connected(at) as (reader, writer),
    ):
        assert await reader.read() == b"all I have"
        writer.write(data)
        writer.write_eof()
        assert await received == data


async def test_many_streams_of_random_sizes_are_kept_apart(rt):
    rng = random.Random(0)

    async def talk(endpoint, data):
        async with connected(endpoint) as (reader, writer):
            writer.write(data)
            writer.write_eof()
            return await reader.read() == data

    sizes = [rng.choice([0, 1, 2**17, 2**18, rng.randrange(2**20)]) for _ in range(60)]
    async with serving(echo) as port, round_trip(rt, port) as at:
        assert all(await asyncio.gather(*(talk(at, rng.randbytes(size)) for size in sizes)))


async def test_a_reset_is_not_passed_on_as_a_clean_end(rt):
    async def crash(reader, writer):
        await reader.read(1)
        linger = struct.pack("ii", 1, 0)
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)

    async with (
        serving(crash) as port,
        round_trip(rt, port) as at,
        connected(at) as (reader, writer),
    ):
        writer.write(b"x")
        with pytest.raises(ConnectionResetError):
            await reader.read()


async def test_a_client_that_leaves_is_noticed_by_the_server(rt):
    left = asyncio.Event()

    async def endless(reader, writer):
        try:
            while True:
                writer.write(bytes(65536))
                await writer.drain()
                await asyncio.sleep(0)
        finally:
            left.set()

    async with serving(endless) as port, round_trip(rt, port) as at:
        async with connected(at) as (reader, _):
            assert await reader.read(1)
        await left.wait()


async def test_a_port_with_no_server_resets(rt):
    async with await rt.reach_host(1) as closed:
        pass
    with pytest.raises(ConnectionResetError):
        async with connected(await rt.expose(closed.port)) as (reader, _):
            await reader.read()


@pytest.mark.parametrize("ending", ["close", "stop"])
async def test_the_end_of_an_endpoint_resets_its_connections(rt, ending):
    async with serving(echo) as port, round_trip(rt, port) as at, connected(at) as (reader, writer):
        writer.write(b"x")
        assert await reader.read(1) == b"x"
        await (at.close() if ending == "close" else rt.stop())
        with pytest.raises(ConnectionResetError):
            await reader.read()
        with pytest.raises(ConnectionRefusedError):
            await asyncio.open_connection(at.host, at.port)


async def test_a_sandbox_gets_only_so_many_of_the_harnesss_descriptors(rt):
    held = []

    async def hold(reader, writer):
        held.append(writer)
        await reader.read()

    flood = "import socket, sys; s = [socket.create_connection(sys.argv[1:]) for _ in range(300)]"
    async with serving(hold) as port, await rt.reach_host(port) as inside:
        argv = [python(rt), "-c", f"{flood}; input()", inside.host, str(inside.port)]
        async with await rt.spawn(argv) as process:
            await until(lambda: len(held) >= MAX_OUTBOUND)
            await asyncio.sleep(0.5)
            assert len(held) == MAX_OUTBOUND
            await process.write("\n")
            await until(lambda: len(held) == 300)


@pytest.mark.lengthy
async def test_only_traffic_from_the_harness_keeps_a_sandbox_awake(spec):
    async with ar.create(spec, idle_timeout=1.5) as rt, serving(echo) as port:
        async with round_trip(rt, port) as at, connected(at) as (reader, writer):
            for _ in range(12):
                writer.write(b"x")
                assert await reader.read(1) == b"x"
                await asyncio.sleep(0.25)
            with pytest.raises(ConnectionResetError):
                await reader.read()
        with pytest.raises(ar.SandboxGone, match="idle"):
            await rt.expose(8000)


async def test_cancelling_leaves_no_port_open(rt):
    async with serving(echo) as port:
        for turns in range(12):
            task = asyncio.create_task(rt.reach_host(port))
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            if not task.cancelled():
                await task.result().close()
    assert rt._networking._ports == []


@pytest.mark.parametrize("port", [0, 65536, -1, "80", True, None])
async def test_a_bad_port_is_refused(spec, port):
    rt = ar.create(spec)
    for method in (rt.expose, rt.reach_host):
        with pytest.raises(ar.ConfigError, match="1 to 65535"):
            await method(port)


async def test_several_harnesses_expose_at_one_moment(spec, harness):
    program = f"""
        with ar.sync.create({source_of(spec)}) as rt:
            print("ready"), input()
            print(*(rt.expose(8000).port for _ in range(30))), input()
    """
    programs = [harness(program) for _ in range(3)]
    for _ in range(2):
        lines = [await program.line() for program in programs]
        for program in programs:
            program.process.stdin.write("\n")
            program.process.stdin.flush()
    assert len(set(" ".join(lines).split())) == 90
    assert [await program.wait() for program in programs] == [0] * 3


MCP_SERVER = """
import socket, uvicorn, mcp.server
server = mcp.server.MCPServer("test", log_level="ERROR")
server.add_tool(lambda: "pong", name="ping")
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1])
uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="error")).run([listener])
"""


@pytest.mark.lengthy
async def test_an_mcp_servers_host_check_accepts_the_address(rt, harness):
    async with round_trip(rt, int(await harness(MCP_SERVER).line())) as at:
        async with mcp.Client(f"{at.url}/mcp") as client:
            assert (await client.call_tool("ping")).content[0].text == "pong"
        async with connected(at) as (reader, writer):
            head = "POST /mcp HTTP/1.1\r\nHost: other.test\r\nContent-Type: application/json"
            writer.write(f"{head}\r\nContent-Length: 2\r\n\r\n{{}}".encode())
            assert b" 421 " in await reader.readline()


async def test_reach_host_takes_the_port_that_it_is_given(rt):
    async with serving(echo) as port:
        async with await rt.reach_host(port) as picked:
            with pytest.raises(ar.SandboxError, match=f"Port {picked.port} could not be opened"):
                await rt.reach_host(port, at=picked.port)
        with pytest.raises(ar.ConfigError):
            await rt.reach_host(port, at=0)
        await rt.reach_host(port, at=picked.port)
        script = f"exec 3<> /dev/tcp/127.0.0.1/{picked.port}; echo there >&3; head -n 1 <&3"
        assert (await rt.shell(script, shell="bash")).stdout == "there\n"
