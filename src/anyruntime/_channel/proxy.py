"""The HTTP proxy that a sandbox under an egress list is pointed at. It runs in the harness."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager, suppress

import h11

from .._core.policy import Address, parse_host, split_port
from .._core.tasks import cancel_all
from .egress import Denied, Unreachable
from .ports import LOOPBACK
from .sockets import GuestSocket, Socket, splice

Dial = Callable[[str | Address, int], AbstractAsyncContextManager[Socket]]

_URL = re.compile(rb"http://(?:[^/?#@]*@)?([^/?#@]+)([^#]*)", re.IGNORECASE)
_HOP_BY_HOP = (
    b"connection",
    b"keep-alive",
    b"proxy-authorization",
    b"proxy-connection",
    b"upgrade",
)


def proxy_variables(port: int, direct: Iterable[str] = ()) -> dict[str, str]:
    url, bypassed = f"http://{LOOPBACK}:{port}", ",".join(("localhost", LOOPBACK, "::1", *direct))
    variables = {"http_proxy": url, "https_proxy": url, "no_proxy": bypassed}
    return variables | {name.upper(): value for name, value in variables.items()}


class _Peer:
    def __init__(self, socket: Socket, http: h11.Connection) -> None:
        self.socket, self.http = socket, http

    async def receive(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self.socket.read())
        return event

    async def send(self, event: h11.Event) -> None:
        if data := self.http.send(event):
            await self.socket.write(data)

    async def send_body_of(self, source: _Peer) -> None:
        while isinstance(event := await source.receive(), h11.Data):
            await self.send(event)
        await self.send(h11.EndOfMessage())


async def serve(dial: Dial, socket: GuestSocket) -> None:
    """Each request is checked and dialled afresh, as one connection may name many hosts."""
    client = _Peer(socket, h11.Connection(h11.SERVER))
    with suppress(OSError, h11.ProtocolError):
        try:
            while isinstance(request := await client.receive(), h11.Request):
                if request.method == b"CONNECT":
                    return await _tunnel(dial, client, socket, request)
                await _forward(dial, client, request)
                if set(client.http.states.values()) != {h11.DONE}:
                    break
                client.http.start_next_cycle()
        except Denied as denial:
            await _refuse(client, 403, str(denial))
        except Unreachable as failure:
            await _refuse(client, 502, str(failure))
        except (ValueError, h11.RemoteProtocolError):
            await _refuse(client, 400, "The proxy takes CONNECT host:port, and http:// URLs")
        await socket.write_end()
        while await socket.read():  # Closing on unread input would reset the answer away.
            pass
        await socket.wait_closed()
    return None


async def _refuse(client: _Peer, status: int, reason: str) -> None:
    """The reason is in the status line too, which is all that a CONNECT client shows."""
    body = f"{reason}.\n".encode()
    headers = [("Content-Length", str(len(body))), ("Connection", "close")]
    await client.send(h11.Response(status_code=status, reason=reason.encode(), headers=headers))
    with suppress(h11.LocalProtocolError):  # An answer to HEAD has no body.
        await client.send(h11.Data(data=body))


def _destination(authority: bytes, default_port: int) -> tuple[str | Address, int]:
    host, port = split_port(authority.decode("ascii"))
    return parse_host(host), port or default_port


async def _tunnel(dial: Dial, client: _Peer, socket: GuestSocket, request: h11.Request) -> None:
    destination = _destination(request.target, 443)
    if not isinstance(await client.receive(), h11.EndOfMessage):
        raise ValueError
    async with dial(*destination) as server:
        await client.send(h11.Response(status_code=200, reason=b"Connected", headers=[]))
        await server.write(client.http.trailing_data[0])
        await splice(socket, server)


def _end_to_end(message: h11.Request | h11.Response, *dropped: bytes) -> list[tuple[bytes, bytes]]:
    fields = message.headers.raw_items()
    names = {name.lower() for name, _ in fields}
    # Two ways to tell the length must not reach a peer that might choose the other.
    dropped += _HOP_BY_HOP + (b"content-length",) * (b"transfer-encoding" in names)
    return [(name, value) for name, value in fields if name.lower() not in dropped]


async def _forward(dial: Dial, client: _Peer, request: h11.Request) -> None:
    if not (url := _URL.fullmatch(request.target)):
        raise ValueError
    authority, path = url[1], url[2] if url[2].startswith(b"/") else b"/" + url[2]
    # The Host is the one that was checked, whatever the client's header says.
    headers = [(b"Host", authority), *_end_to_end(request, b"host"), (b"Connection", b"close")]
    async with dial(*_destination(authority, 80)) as socket:
        server = _Peer(socket, h11.Connection(h11.CLIENT))
        await server.send(h11.Request(method=request.method, target=path, headers=headers))
        # Both at once, as a server may answer early, or say "100 Continue".
        steps = [
            asyncio.create_task(_send_request_body(client, server)),
            answering := asyncio.create_task(_relay_response(server, client, authority.decode())),
        ]
        try:
            for step in asyncio.as_completed(steps):
                await step
                if answering.done():
                    return answering.result()
        finally:
            await cancel_all(steps)
    return None


async def _send_request_body(client: _Peer, server: _Peer) -> None:
    with suppress(BrokenPipeError):  # The server's answer says why it stopped reading.
        await server.send_body_of(client)
        # A client that gives up must not leave the server, and its slot, waiting.
        unread, has_ended = client.http.trailing_data
        if not unread and not has_ended:
            client.http.receive_data(await client.socket.read())
        if client.http.trailing_data == (b"", True):
            await server.socket.write_end()


async def _relay_response(server: _Peer, client: _Peer, authority: str) -> None:
    try:
        while isinstance(head := await server.receive(), h11.InformationalResponse):
            await client.send(head)
    except (OSError, h11.RemoteProtocolError):
        head = None
    if not isinstance(head, h11.Response):
        raise Unreachable(f"{authority} gave no HTTP answer")
    status, headers = head.status_code, _end_to_end(head)
    await client.send(h11.Response(status_code=status, reason=head.reason, headers=headers))
    await client.send_body_of(server)
