"""Connections to an engine are used again, but never at the risk of a request made twice."""

import asyncio
import itertools
import logging
import random
import tempfile
import weakref

import pytest

import anyruntime as ar
from anyruntime._engine import transport
from anyruntime._engine.attach import AttachLink
from anyruntime._engine.client import Engine, EngineError, EngineUnreachable
from anyruntime._engine.container import EngineResource
from anyruntime._engine.endpoint import Endpoint

from ..support import leaks
from ..support.specs import DOCKER, source_of
from ..support.waiting import until

REPLY = b"HTTP/1.1 200 OK\r\nApi-Version: 1.47\r\nContent-Length: 2\r\n\r\n{}"
UPGRADE = b"HTTP/1.1 101 UPGRADED\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n\r\n"
INTERIM = b"HTTP/1.1 100 Continue\r\n\r\n"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n[\r\n2\r\n7]\r\n0\r\n\r\n"
HANG_UP = None


class Server:
    """It answers each request by its path, and notes on which connection that came."""

    def __init__(self):
        self.seen, self.accepted, self.open = [], 0, set()
        self.release = asyncio.Event()
        self.replies = {"raw": [UPGRADE + b"early"]}

    async def serve(self, reader, writer):
        self.accepted = number = self.accepted + 1
        self.open.add(writer)
        try:
            while head := await reader.readuntil(b"\r\n\r\n"):
                path = head.split()[1].decode().rpartition("/")[2]
                is_used = any(earlier == number for earlier, _ in self.seen)
                self.seen.append((number, path))
                if path == "drop" or (path == "stale" and is_used):
                    break
                if path == "late" and is_used:
                    writer.write(b"HTTP/1.1 408 Request Timeout\r\nContent-Length: 0\r\n\r\n")
                    break
                if path == "hold":
                    await self.release.wait()
                for piece in self.replies.get(path, [REPLY]):
                    if piece is HANG_UP:
                        return
                    writer.write(piece)
                    await asyncio.sleep(0)
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            self.open.remove(writer)
            writer.close()


@pytest.fixture
async def server():
    with tempfile.TemporaryDirectory() as folder:
        async with await asyncio.start_unix_server(
            (own := Server()).serve, f"{folder}/s", backlog=200
        ):
            own.endpoint = Endpoint(f"unix://{folder}/s")
            yield own
            own.release.set()
            await until(lambda: not own.open)


@pytest.fixture
async def client(server):
    engine = await Engine.connect(server.endpoint, 60)
    yield engine
    await engine.close()


async def test_clients_share_a_connection_until_the_last_is_closed(server, client):
    other = await Engine.connect(server.endpoint, 60)
    await other.post("/a", timeout=60, repeatable=True)
    await other.close()
    await client.get("/b")
    assert server.seen == [(1, "_ping"), (1, "_ping"), (1, "a"), (1, "b")]
    await client.close()
    await until(lambda: not server.open)
    assert await client.get("/c") == {}


@pytest.mark.parametrize("path", ["stale", "late"])
async def test_a_connection_that_the_engine_has_closed_fails_nothing(server, client, path):
    assert await client.get(f"/{path}") == {}
    assert server.seen[1:] == [(1, path), (2, path)]


async def test_a_request_that_is_not_safe_to_repeat_is_sent_once(server, client):
    with pytest.raises(EngineUnreachable, match="it closed the connection") as caught:
        await client.post("/drop", timeout=60)
    assert (server.seen[1:], caught.value.sent) == ([(2, "drop")], True)


async def test_a_cancelled_request_leaves_no_reply_for_the_next(server, client):
    for steps in range(15):
        holding = asyncio.create_task(client.get("/hold"))
        for _ in range(steps):
            await asyncio.sleep(0)
        holding.cancel()
        await asyncio.wait([holding])
        assert await client.get("/next") == {}
    assert "hold" in {path for _, path in server.seen}


async def test_few_connections_are_kept_after_a_burst(server, client):
    burst = asyncio.gather(*(client.get("/hold") for _ in range(50)))
    await until(lambda: len(server.open) == 50)
    server.release.set()
    await burst
    await until(lambda: len(server.open) == transport._MOST_IDLE)


async def test_a_raw_stream_keeps_what_came_with_its_reply(client):
    reader, writer = await client.upgrade("/raw")
    assert await reader.read(100) == b"early"
    writer.close()


def in_pieces(rng, data):
    cuts = sorted(rng.choices(range(len(data)), k=rng.randrange(8)))
    return [data[start:end] for start, end in itertools.pairwise([0, *cuts, len(data)])]


async def test_replies_are_whole_however_they_are_cut(server, client):
    for rng in map(random.Random, range(30)):
        interim = INTERIM * rng.randrange(3)
        server.replies["list"] = in_pieces(rng, interim + CHUNKED)
        assert await client.get("/list") == [7]
        server.replies["raw"] = [*in_pieces(rng, interim + UPGRADE + b"early"), HANG_UP]
        reader, writer = await client.upgrade("/raw")
        assert await reader.read() == b"early"
        writer.close()
    assert {number for number, path in server.seen if path == "list"} == {1}


@pytest.mark.parametrize(
    "reply", [REPLY[:20], REPLY[:-1], CHUNKED[:-5], INTERIM, b"SSH-2.0\r\n\r\n"]
)
async def test_a_broken_reply_is_no_answer_and_is_not_asked_for_again(server, client, reply):
    server.replies["broken"] = [reply, HANG_UP]
    with pytest.raises(EngineUnreachable, match="the exchange broke off") as caught:
        await client.get("/broken")
    assert ("it closed the connection" in str(caught.value)) == (reply in (REPLY[:20], INTERIM))
    assert await client.get("/next") == {}
    assert server.seen[1:] == [(1, "broken"), (2, "next")]


@pytest.mark.parametrize("method", ["get", "post", "delete"])
@pytest.mark.parametrize("body", [b"<>", b"\xe9!"])
async def test_a_reply_that_is_not_json_is_a_fault_of_the_engine(server, client, method, body):
    server.replies["page"] = [REPLY.replace(b"{}", body)]
    with pytest.raises(EngineUnreachable, match="its answer is not valid JSON"):
        await getattr(client, method)("/page")


@pytest.mark.parametrize("method", ["get", "post", "delete"])
@pytest.mark.parametrize("status", [301, 302, 307])
async def test_a_redirect_is_no_success(server, client, method, status):
    head = f"HTTP/1.1 {status} Other\r\nLocation: /login\r\nContent-Length: 0\r\n\r\n"
    server.replies["moved"] = [head.encode()]
    with pytest.raises(EngineUnreachable, match="something on the way redirects"):
        await getattr(client, method)("/moved")


async def test_a_status_beyond_the_known_ones_is_an_error(server, client):
    server.replies["odd"] = [REPLY.replace(b"200", b"600")]
    with pytest.raises(EngineError):
        await client.delete("/odd")


@pytest.mark.parametrize(
    ("status", "body", "existed"),
    [(204, "", True), (200, '[{"Deleted": "a"}]', True), (404, '{"message": "No"}', False)],
)
async def test_a_removal_says_whether_there_was_such_a_thing(server, client, status, body, existed):
    reply = f"HTTP/1.1 {status} So\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    server.replies["thing"] = [reply.encode()]
    assert await client.delete("/thing") is existed


async def test_a_start_of_what_has_started_is_no_error(server, client):
    server.replies["start"] = [b"HTTP/1.1 304 Not Modified\r\n\r\n"]
    assert await client.post("/start") is None


async def test_a_reply_that_cannot_be_decompressed_is_a_fault_of_the_engine(server, client):
    server.replies["packed"] = [REPLY.replace(b"OK", b"OK\r\nContent-Encoding: gzip")]
    with pytest.raises(EngineUnreachable, match="the exchange broke off"):
        await client.get("/packed")


async def test_a_proxy_may_repeat_the_header_with_the_version(server):
    server.replies["_ping"] = [REPLY.replace(b"OK", b"OK\r\nApi-Version: 1.47")]
    await (engine := await Engine.connect(server.endpoint, 60)).close()
    assert engine.api_version == (1, 47)


async def test_the_watchdog_waits_longer_for_the_engine_than_its_harness_did(server, client):
    class Slow(EngineResource):
        async def _delete(self):
            asyncio.get_running_loop().call_later(0.05, server.release.set)
            answers.append(await client.get("/hold"))
            await client.delete("/thing", timeout=self.timeout)

    client.timeout, answers = 1e-9, []
    await asyncio.wait_for(Slow(client, "slow", timeout=1e-9).remove_orphan(), 30)
    assert answers == [{}]


async def test_an_empty_reply_does_not_mean_that_a_thing_is_gone(server, client):
    server.replies["empty"] = [b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"]
    with pytest.raises(EngineUnreachable):
        await client.get("/empty")


@pytest.mark.parametrize("last", [REPLY.replace(b"OK", b"OK\r\nConnection: close"), REPLY * 2])
async def test_a_connection_is_not_kept_if_it_is_spoilt_or_old(server, client, monkeypatch, last):
    server.replies["last"] = [last]
    for path in ("/last", "/a", "/b"):
        await client.get(path)
    monkeypatch.setattr(transport, "_KEEP_ALIVE", -1)
    await client.get("/c")
    assert server.seen[1:] == [(1, "last"), (2, "a"), (2, "b"), (3, "c")]


async def test_bytes_that_come_on_an_idle_connection_answer_nothing(server, client):
    (writer,), (idle,) = server.open, client._transport._idle
    writer.write(CHUNKED)
    await until(lambda: idle.reader._buffer)
    assert await client.get("/a") == {}
    assert server.seen[1:] == [(2, "a")]


async def test_a_request_imports_nothing_that_a_fork_could_catch_half_done(server, harness):
    program = harness(f"""
        from anyruntime._engine import client, endpoint, transport
        async def main():
            before = set(sys.modules)
            engine = await client.Engine.connect(endpoint.Endpoint({server.endpoint.host!r}), 60)
            await engine.get("/a")
            await engine.close()
            print(sorted(sys.modules.keys() - before), "httpcore" in sys.modules)
        asyncio.run(main())
    """)
    assert await program.line() == "[] False"
    assert await program.wait() == 0


async def test_an_attach_link_is_freed_without_the_cycle_collector(client):
    link = AttachLink(await client.upgrade("/raw"))
    link.close()
    dropped = weakref.ref(link)
    del link
    assert dropped() is None


async def test_no_query_is_logged(client, caplog):
    with caplog.at_level(logging.DEBUG):
        logging.getLogger("httpx").debug("This shows that its records are caught.")
        await client.post("/build", timeout=60, buildargs="hunter2")
    assert caplog.records and "hunter2" not in caplog.text


def test_connections_close_with_their_event_loop():
    async def connect_and_leave():
        with tempfile.TemporaryDirectory() as folder:
            listener = await asyncio.start_unix_server(Server().serve, f"{folder}/s")
            engine = await Engine.connect(Endpoint(f"unix://{folder}/s"), 60)
            listener.close()
            return engine

    before = leaks.descriptors()
    engine = asyncio.run(connect_and_leave())
    assert engine.api_version == (1, 47) and leaks.descriptors() == before


@pytest.mark.docker
async def test_a_sandbox_s_life_takes_few_connections(proxy):
    proxy.keeps_connections = True
    async with ar.create(DOCKER, docker_host=proxy.host, network="none"):
        proxy.requests.clear()
        async with ar.create(DOCKER, docker_host=proxy.host, network="none") as rt:
            assert await rt.read_bytes("/etc/passwd")
        assert [request.line for request in proxy.requests] == [f"POST /containers/{rt.id}/attach"]


@pytest.mark.docker
async def test_the_first_connection_does_not_wait_for_the_loops_executor(harness):
    program = harness(f"""
        import concurrent.futures, threading
        async def main():
            loop, done = asyncio.get_running_loop(), threading.Event()
            loop.set_default_executor(concurrent.futures.ThreadPoolExecutor(1))
            busy = loop.run_in_executor(None, done.wait, 60)
            await ar.list_sandboxes({source_of(DOCKER)})
            done.set()
            print(await busy)
        asyncio.run(main())
    """)
    assert await program.line() == "True"
    assert await program.wait() == 0


@pytest.mark.docker
async def test_the_first_connection_may_come_after_the_main_thread_has_returned(harness):
    program = harness(f"""
        import threading
        rt = ar.create({source_of(DOCKER)})
        async def main():
            threading.main_thread().join()
            async with rt:
                said = await rt.shell("echo late")
            print(said.stdout, end="")
        threading.Thread(target=lambda: asyncio.run(main())).start()
    """)
    assert await program.line() == "late"
    assert await program.wait() == 0


@pytest.mark.docker
@pytest.mark.parametrize("slow", ["httpx._api", "h11"])
async def test_a_child_that_is_forked_during_the_first_connection_can_connect(harness, slow):
    program = harness(f"""
        import threading, time, warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # Python warns of a fork with threads.
        config, began = {source_of(DOCKER)}, threading.Event()
        def slow_down(event, args):
            if event == "import" and args[0] == {slow!r} and not began.is_set():
                began.set()
                time.sleep(0.5)
        sys.addaudithook(slow_down)
        (first := threading.Thread(target=ar.sync.list_sandboxes, args=[config])).start()
        assert began.wait(60)
        if not (child := os.fork()):
            signal.alarm(30)
            ar.sync.list_sandboxes(config)
            os._exit(0)
        first.join()
        print(os.waitpid(child, 0)[1])
    """)
    assert await program.line() == "0"
    assert await program.wait() == 0


@pytest.mark.docker
async def test_the_command_line_of_httpx_is_loaded_only_when_it_is_called(harness):
    program = harness(f"""
        import sys
        asyncio.run(ar.list_sandboxes({source_of(DOCKER)}))
        print(sorted({{"httpx", "httpx._main", "click", "rich"}} & sys.modules.keys()))
        import httpx
        httpx.main(["--help"])
    """)
    assert await program.line() == "['httpx']"
    assert "HTTPX" in await program.line()
    assert await program.wait() == 0
