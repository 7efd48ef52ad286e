"""A registry on loopback, whose every reply a test can change."""

import asyncio
import base64
import inspect
import json
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import parse_qsl

from .making import digest


@dataclass
class Request:
    method: str
    path: str
    fields: dict
    headers: dict


@dataclass
class Reply:
    status: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    cut_after: int | None = None


def basic(pair):
    return base64.b64encode(pair.encode()).decode()


class FakeRegistry:
    def __init__(self):
        self.content, self.requests, self.tokens = {}, [], []
        self.intercept = lambda request: None
        """It may return a Reply in place of the usual one, and may be a coroutine function."""
        self._tasks = set()

    async def start(self, tls):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=tls)
        self.host = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self.url = f"{'https' if tls else 'http'}://{self.host}"
        return self

    async def close(self):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks)
        await self._server.wait_closed()
        await asyncio.sleep(0)

    def push(self, image, tag="latest"):
        self.content |= {**image.blobs, tag: image.manifest}
        return f"{self.host}/team/task:{tag}"

    def asked_for(self, data):
        return [request for request in self.requests if request.path.endswith(digest(data))]

    def require_tokens(self, accepts=lambda request: True, key="token"):
        """Only the newest token is valid."""

        def intercept(request):
            if request.path == "/token":
                if not accepts(request):
                    return Reply(401)
                self.tokens.append(f"token-{len(self.requests)}")
                return Reply(body=json.dumps({key: self.tokens[-1]}).encode())
            if self.tokens and request.headers.get("authorization") == f"Bearer {self.tokens[-1]}":
                return None
            challenge = (
                f'Bearer realm="{self.url}/token",service="fake",scope="repository:a:push,x"'
            )
            return Reply(401, headers={"WWW-Authenticate": challenge})

        self.intercept = intercept
        return intercept

    def usual(self, request):
        data = self.content.get(request.path.rpartition("/")[2])
        if data is None:
            return Reply(404, b'{"errors": [{"code": "UNKNOWN", "message": "manifest unknown"}]}')
        if wanted := request.headers.get("range"):
            return Reply(206, data[int(wanted.removeprefix("bytes=").rstrip("-")) :])
        return Reply(200, data, {"Docker-Content-Digest": digest(data)})

    async def _serve(self, reader, writer):
        self._tasks.add(asyncio.current_task())
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            if (first := await reader.readexactly(1)).isalpha():  # Or else it is TLS.
                self.requests.append(request := await _read_request(first, reader))
                reply = self.intercept(request)
                reply = (await reply if inspect.isawaitable(reply) else reply) or self.usual(
                    request
                )
            else:
                reply = Reply(400)
            headers = {"Content-Length": len(reply.body), "Connection": "close", **reply.headers}
            lines = [f"HTTP/1.1 {reply.status} X", *(f"{k}: {v}" for k, v in headers.items())]
            writer.write("\r\n".join([*lines, "", ""]).encode() + reply.body[: reply.cut_after])
            writer.close()
            return await writer.wait_closed()
        return writer.transport.abort()


async def _read_request(first, reader):
    start, *lines = (first + await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
    method, target, _ = start.split()
    headers = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
    body = await reader.readexactly(int(headers.get("content-length", 0)))
    path, _, query = target.partition("?")
    return Request(method, path, dict(parse_qsl(query or body.decode())), headers)
