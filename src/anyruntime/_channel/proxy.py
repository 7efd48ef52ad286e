"""The HTTP proxy that a sandbox under an egress list is pointed at. It runs in the harness."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import h11

from .._core.endpoint import authority
from .._core.policy import Address, parse_host, split_port
from .._core.tasks import as_tasks
from .._guest.network_files import OWN_ADDRESS
from .egress import Denied, Dial, Route, Unreachable
from .peer import MAX_HEAD, Peer
from .ports import LOOPBACK
from .sockets import GuestSocket, Socket, TlsSocket, splice

_REQUEST_LINE = re.compile(rb"(\S+) ([^\x00-\x20\x7f]+) (.*)", re.DOTALL)
_URL = re.compile(rb"(https?)://(?:[^/?#@]*@)?([^/?#@]+)([/?#].*)?", re.IGNORECASE)
_HOP_BY_HOP = (b"keep-alive", b"proxy-authorization", b"proxy-connection")
_ONLY_FOR_UPGRADES = (b"connection", b"upgrade")
_SWITCHING_PROTOCOLS = 101


class BadRequest(Exception):
    pass


@dataclass(frozen=True)
class Request:
    head: h11.Request
    """Its target is a placeholder, as h11 refuses bytes that clients send and servers take."""
    host: str | Address
    port: int
    authority: bytes
    path: bytes = b""
    needs_tls: bool = False


class RequestParser:
    """Reads one request's head. `http` then goes on with its body."""

    def __init__(self) -> None:
        self.http = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD)
        self._line = bytearray()
        self._target = b""

    def feed(self, data: bytes) -> Request | None:
        """Return the request once its head is whole, and None until then. Raises BadRequest."""
        try:
            if data := data if self._target else self._take_target(data):
                self.http.receive_data(data)
                if isinstance(head := self.http.next_event(), h11.Request):
                    return _interpret(head, self._target)
        except (ValueError, h11.RemoteProtocolError):
            raise BadRequest from None
        return None

    def _take_target(self, data: bytes) -> bytes:
        """What h11 is to see, which is nothing until the request line is whole."""
        data = data if self._line else data.lstrip(b"\r\n")
        self._line += data
        if b"\n" not in data:
            if len(self._line) > MAX_HEAD:
                raise BadRequest
            return b""
        if not (line := _REQUEST_LINE.fullmatch(bytes(self._line))):
            raise BadRequest
        method, self._target, rest = line.groups()
        self._line.clear()
        return b"%b / %b" % (method, rest)


def _interpret(head: h11.Request, target: bytes) -> Request:
    if head.method == b"CONNECT":
        return Request(head, *_destination(target, 443), target)
    if not (url := _URL.fullmatch(target)):
        raise BadRequest
    needs_tls, authority, path = url[1].lower() == b"https", url[2], url[3] or b""
    host, port = _destination(authority, 443 if needs_tls else 80)
    return Request(
        head, host, port, authority, path if path[:1] == b"/" else b"/" + path, needs_tls
    )


def _destination(authority: bytes, default_port: int) -> tuple[str | Address, int]:
    host, port = split_port(authority.decode("ascii"))
    return parse_host(host), port or default_port


def proxy_variables(port: int, direct: Iterable[str] = ()) -> dict[str, str]:
    url = f"http://{LOOPBACK}:{port}"
    bypassed = ",".join(("localhost", LOOPBACK, "::1", "0.0.0.0", OWN_ADDRESS, *direct))
    variables = {"http_proxy": url, "https_proxy": url, "no_proxy": bypassed}
    return variables | {name.upper(): value for name, value in variables.items()}


async def serve(dial: Dial, socket: GuestSocket) -> None:
    """Each request is checked and dialled afresh, as one connection may name many hosts."""
    unread = b""
    with suppress(OSError, h11.ProtocolError):
        try:
            while True:
                parser = RequestParser()
                client = Peer(socket, parser.http)
                if not (request := await _read_head(parser, socket, unread)):
                    break
                if request.head.method == b"CONNECT":
                    return await _tunnel(dial, client, socket, request)
                await _forward(dial, client, socket, request)
                if client.http.our_state is h11.SWITCHED_PROTOCOL:
                    return None
                if set(client.http.states.values()) != {h11.DONE}:
                    break
                unread = client.http.trailing_data[0]
        except Denied as denial:
            await client.refuse(403, str(denial))
        except Unreachable as failure:
            await client.refuse(502, str(failure))
        except (BadRequest, h11.RemoteProtocolError):
            await client.refuse(400, "The proxy takes CONNECT host:port, and absolute URLs")
        await client.hang_up()
    return None


async def _read_head(parser: RequestParser, socket: Socket, data: bytes) -> Request | None:
    """Read the head of the next request, or return None if the client has no more to ask."""
    while not (request := parser.feed(data)):
        if not (data := await socket.read()):
            break
    return request


async def _tunnel(dial: Dial, client: Peer, socket: GuestSocket, request: Request) -> None:
    if not isinstance(await client.receive(), h11.EndOfMessage):
        raise BadRequest
    async with dial(request.host, request.port, False) as route:
        await client.send(h11.Response(status_code=200, reason=b"Connected", headers=[]))
        await route.socket.write(client.http.trailing_data[0])
        await splice(socket, route.socket)


def _end_to_end(message: h11.Request | h11.Response, *dropped: bytes) -> list[tuple[bytes, bytes]]:
    fields = message.headers.raw_items()
    names = {name.lower() for name, _ in fields}
    # Two ways to tell the length must not reach a peer that might choose the other.
    dropped += _HOP_BY_HOP + (b"content-length",) * (b"transfer-encoding" in names)
    return [(name, value) for name, value in fields if name.lower() not in dropped]


def _asks_for_upgrade(request: Request) -> bool:
    return any(name == b"upgrade" for name, _ in request.head.headers)


async def _forward(dial: Dial, client: Peer, socket: GuestSocket, request: Request) -> None:
    # Another proxy would drop an upgrade, and may answer TRACE with the login that we gave it.
    is_plain = not (
        request.needs_tls or _asks_for_upgrade(request) or request.head.method.upper() == b"TRACE"
    )
    async with dial(request.host, request.port, is_plain) as route:
        stream = await _secured(route.socket, request) if request.needs_tls else route.socket
        server = Peer(stream, h11.Connection(h11.CLIENT, max_incomplete_event_size=MAX_HEAD))
        await _send_head(server, request, route)
        # Both at once, as a server may answer early, or say "100 Continue".
        sending = _send_request_body(client, socket, server)
        async with as_tasks(sending, _relay_response(server, client, request, route)) as steps:
            await asyncio.wait(steps, return_when=asyncio.FIRST_COMPLETED)
        errors = [step.exception() for step in reversed(steps) if not step.cancelled()]
        if errors[0]:
            raise errors[0]
        if steps[1].result():
            await socket.write(server.http.trailing_data[0])
            if early := client.http.trailing_data[0]:  # With none, its half may have ended.
                await stream.write(early)
            await splice(socket, stream)


async def _secured(socket: Socket, request: Request) -> Socket:
    """BusyBox's wget and some libraries leave the TLS of an https:// URL to their proxy."""
    try:
        return await TlsSocket.over(socket, str(request.host))
    except OSError as error:
        where = authority(request.host, request.port)
        raise Unreachable(f"TLS with {where} failed: {type(error).__name__}") from None


async def _send_head(server: Peer, request: Request, route: Route) -> None:
    # The Host is the one that was checked, whatever the client's header says.
    headers = [(b"Host", request.authority)]
    if _asks_for_upgrade(request):
        headers += _end_to_end(request.head, b"host")
    else:
        headers += _end_to_end(request.head, b"host", *_ONLY_FOR_UPGRADES)
        headers.append((b"Connection", b"close"))
    method, target = request.head.method, request.path
    if route.proxy:
        origin = authority(request.host, request.port).removesuffix(":80")
        target = b"http://%b%b" % (origin.encode(), target)
        headers += route.proxy.headers
    head = server.http.send(h11.Request(method=method, target=b"/", headers=headers))
    await server.socket.write(b"%b %b%b" % (method, target, head[len(method) + 2 :]))


async def _send_request_body(client: Peer, socket: GuestSocket, server: Peer) -> bool:
    """Send the body, then raise once the client leaves, so that its connection is freed."""
    with suppress(BrokenPipeError):  # The server's answer says why it stopped reading.
        await server.send_body_of(client)
        unread, has_ended = client.http.trailing_data
        if not unread and not has_ended:
            client.http.receive_data(await socket.read())
        if client.http.trailing_data == (b"", True):
            await server.socket.write_end()
    await socket.wait_broken()
    raise ConnectionResetError


async def _relay_response(server: Peer, client: Peer, request: Request, route: Route) -> bool:
    """Returns whether the two have switched to another protocol."""
    try:
        while isinstance(head := await server.receive(), h11.InformationalResponse):
            if head.status_code == _SWITCHING_PROTOCOLS:
                await client.send(head)
                return True
            if request.head.http_version != b"1.0":
                await client.send(head)
    except (OSError, ValueError, h11.RemoteProtocolError):
        head = None
    if not isinstance(head, h11.Response):
        raise Unreachable(f"{request.authority.decode()} gave no HTTP answer")
    if route.proxy and route.proxy.may_quote(head.status_code, head.headers):
        raise Unreachable(f"The harness's own proxy answered {head.status_code}")
    status, headers = head.status_code, _end_to_end(head, *_ONLY_FOR_UPGRADES)
    await client.send(h11.Response(status_code=status, reason=head.reason, headers=headers))
    await client.send_body_of(server)
    return False
