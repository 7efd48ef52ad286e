"""Reading the head of a request to the proxy. Free of I/O."""

from __future__ import annotations

import re
from dataclasses import dataclass

import h11

from .._core.policy import Address, parse_host, split_port

MAX_HEAD = 128 * 1024

_REQUEST_LINE = re.compile(rb"(\S+) ([^\x00-\x20\x7f]+) (.*)", re.DOTALL)
_URL = re.compile(rb"(https?)://(?:[^/?#@]*@)?([^/?#@]+)([/?#].*)?", re.IGNORECASE)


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
