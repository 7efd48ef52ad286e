"""An origin for `reach_url`, and ways to ask through its endpoints. All are on loopback."""

import asyncio
from contextlib import asynccontextmanager
from typing import NamedTuple

import h11

from ..support.servers import connected, serving

KEY = "sk-n0t-for-the-sandbox"
HEADERS = {"Authorization": f"Bearer {KEY}"}
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


class Seen(NamedTuple):
    line: str
    headers: list[tuple[str, str]]
    body: bytes

    def values(self, name):
        return [value for each, value in self.headers if each == name]


class Origin:
    """It notes each request, and gives `answer`: bytes, or a function of the request for them."""

    def __init__(self, answer=OK, tls=None):
        self.answer, self.tls = answer, tls
        self.seen, self.connections, self.open = [], 0, 0

    async def __call__(self, reader, writer):
        self.connections += 1
        self.open += 1
        try:
            if self.tls:
                await writer.start_tls(self.tls)
            unread = b""
            while True:
                request, unread = await _read_request(reader, unread)
                self.seen.append(request)
                writer.write(self.answer(request) if callable(self.answer) else self.answer)
        finally:
            self.open -= 1


async def _read_request(reader, data):
    http, events = h11.Connection(h11.SERVER), []
    while True:
        if data:
            http.receive_data(data)
        while (event := http.next_event()) is not h11.NEED_DATA:
            if isinstance(event, h11.EndOfMessage):
                head, *pieces = events
                headers = [(n.decode(), v.decode()) for n, v in (*head.headers, *event.headers)]
                line = f"{head.method.decode()} {head.target.decode()}"
                return Seen(line, headers, b"".join(p.data for p in pieces)), http.trailing_data[0]
            events.append(event)
        if not (data := await reader.read(65536)):
            raise ConnectionResetError


@asynccontextmanager
async def reached(rt, url, headers=HEADERS):
    """An endpoint on the harness that leads into the sandbox, and on to that of `reach_url`."""
    async with await rt.reach_url(url, headers) as inside, await rt.expose(inside.port) as outside:
        yield outside


@asynccontextmanager
async def reaching(rt, handler, url="http://127.0.0.1:{}", headers=HEADERS):
    """The same, for a server that runs `handler`. Its port goes into `url`."""
    async with serving(handler) as port, reached(rt, url.format(port), headers) as outside:
        yield outside


def request(line="GET /", *headers, body=b""):
    return "\r\n".join([f"{line} HTTP/1.1", "Host: inside", *headers, "", ""]).encode() + body


async def ask(endpoint, data):
    """Send everything, close that half, and return all that comes back."""
    async with connected(endpoint) as (reader, writer):
        writer.write(data)
        writer.write_eof()
        return await asyncio.wait_for(reader.read(), 60)
