"""A proxy in front of the real engine, to stage faults and to stand in for a registry."""

import asyncio
import json
import re
import tempfile
from contextlib import suppress
from urllib.parse import parse_qsl, unquote, urlsplit

from anyruntime._engine.endpoint import find_endpoint

from . import leaks


class Request:
    def __init__(self, proxy, head, reader, writer):
        self._proxy, self._head, self._reader, self._writer = proxy, head, reader, writer
        first, *lines = head.decode().strip().split("\r\n")
        method, target, _ = first.split()
        url = urlsplit(target)
        self.line = f"{method} {re.sub(r'^/v[0-9.]+', '', unquote(url.path))}"
        self.query = dict(parse_qsl(url.query))
        self.headers = {k.lower(): v for k, _, v in (line.partition(": ") for line in lines)}
        self.body = b""

    async def read_body(self):
        self.body = await self._reader.readexactly(int(self.headers.get("content-length", 0)))

    @property
    def mounts_socket(self):
        return self.line == "POST /containers/create" and b'"/dev/.anyruntime"' in self.body

    def reply(self, status, body, headers=""):
        data = json.dumps(body).encode()
        headers += f"Connection: close\r\nContent-Length: {len(data)}\r\n"
        head = f"HTTP/1.1 {status} X\r\n{headers}\r\n"
        self._writer.write(head.encode() + data)

    def begin_stream(self):
        self._writer.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")

    def send(self, **message):
        self._writer.write(json.dumps(message).encode() + b"\r\n")

    def send_unfinished(self, text):
        self._writer.write(text.encode())

    async def hang(self):
        """Say nothing until the client leaves."""
        await self._reader.read()

    async def forward(self, lose_reply=False):
        assert self.line != "POST /images/create", "a test must never make the engine pull"
        reader, writer = await self._proxy.upstream.dial()
        try:
            # With one request to a connection, each meets the rules.
            keeps_open = self._proxy.keeps_connections or "upgrade" in self.headers
            ending = b"\r\n" if keeps_open else b"Connection: close\r\n\r\n"
            writer.write(self._head[:-2] + ending + self.body)
            if lose_reply:
                await reader.read(1)
                return
            pumps = [
                asyncio.create_task(self._pump(self._reader, writer, is_reply=False)),
                asyncio.create_task(self._pump(reader, self._writer, is_reply=True)),
            ]
            try:
                await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for pump in pumps:
                    pump.cancel()
        finally:
            writer.close()

    async def _pump(self, reader, writer, is_reply):
        with suppress(OSError):
            while data := await reader.read(65536):
                if not (is_reply and self._proxy.mute_streams and self.line.endswith("/attach")):
                    writer.write(data)
                    await writer.drain()


class EngineProxy:
    def __init__(self):
        self.upstream = find_endpoint()
        self.requests = []
        self.is_local = False
        """Let the harness's socket be mounted. Otherwise it is refused, as on another machine."""
        self.mute_streams = False
        """Drop what containers write on their attached streams."""
        self.keeps_connections = False
        """Let connections be used again. Only the first request of each is then seen."""
        self._rules = []
        self._serving = {}
        self._servers = []
        self._failures = []

    def on(self, pattern, handler, times=None):
        """Answer the requests whose "METHOD /path" matches with `await handler(request)`."""
        self._rules.append([pattern, handler, times])

    def fail(self, pattern, status, times=None):
        async def answer(request):
            request.reply(status, {"message": "staged failure"})

        self.on(pattern, answer, times)

    def seen(self, pattern):
        return [request for request in self.requests if re.fullmatch(pattern, request.line)]

    def cut_streams(self):
        for task, request in self._serving.items():
            if request and request.line.endswith("/attach"):
                task.cancel()

    async def listen_on_loopback(self, tls=None):
        self._servers.append(await asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=tls))
        return f"tcp://127.0.0.1:{self._servers[-1].sockets[0].getsockname()[1]}"

    async def __aenter__(self):
        self._folder = tempfile.TemporaryDirectory()
        self.socket = f"{self._folder.name}/engine.sock"
        self.host = f"unix://{self.socket}"
        self._servers.append(await asyncio.start_unix_server(self._serve, self.socket))
        return self

    async def __aexit__(self, *exc_info):
        await leaks.removals()
        for server in self._servers:
            server.close()
        tasks = list(self._serving)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks)
        await asyncio.sleep(0.01)  # Transports close on a later turn of the loop.
        self._folder.cleanup()
        assert not self._failures, self._failures

    async def _serve(self, reader, writer):
        task = asyncio.current_task()
        self._serving[task] = None
        try:
            request = Request(self, await reader.readuntil(b"\r\n\r\n"), reader, writer)
            await request.read_body()
            if request.mounts_socket and not self.is_local:
                return request.reply(400, {"message": "bind source path does not exist"})
            self.requests.append(request)
            self._serving[task] = request
            await self._handler_for(request)(request)
        except (asyncio.CancelledError, asyncio.IncompleteReadError, OSError):
            pass
        except Exception as error:
            self._failures.append(error)
        finally:
            del self._serving[task]
            writer.close()

    def _handler_for(self, request):
        for rule in self._rules:
            pattern, handler, times = rule
            if times != 0 and re.fullmatch(pattern, request.line):
                rule[2] = times and times - 1
                return handler
        return Request.forward
