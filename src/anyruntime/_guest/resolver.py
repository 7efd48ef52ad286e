"""A name server for a sandbox that has no route. It answers at once, or asks the harness."""

from __future__ import annotations

import _socket

from .loop import READABLE, Callback, Loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

ADDRESS = "127.0.53.53"
ENGINES_ADDRESS = "127.0.0.11"
_PORT = 53
_HEADER = 12
_MAX_WAITING = 1024
# The harness repeats nothing, so a name's queries wait together, and only so many.
_MAX_WAITING_EACH = 256
_NO_ERROR, _SERVER_FAILURE, _NO_SUCH_NAME = 0, 2, 3
_TYPE_A = b"\0\1\0\1"
# It points at the question's name, and may not be cached.
_RECORD = b"\xc0\x0c" + _TYPE_A + b"\0\0\0\0\0\4"


def parse_question(packet: bytes) -> tuple[str, bytes] | None:
    """The name, and the packet up to the end of its one question."""
    labels, at = [], _HEADER
    while at < len(packet) and 0 < packet[at] < 64:
        labels.append(packet[at + 1 : at + 1 + packet[at]])
        at += 1 + packet[at]
    if packet[4:6] != b"\0\1" or at + 5 > len(packet) or packet[at] or at > _HEADER + 255:
        return None
    return b".".join(labels).lower().decode("latin-1"), packet[: at + 5]


def reply(query: bytes, code: int, address: str | None = None) -> bytes:
    record = _RECORD + _socket.inet_aton(address) if address and query.endswith(_TYPE_A) else b""
    flags = bytes([0x80 | query[2] & 1, 0x80 | code])
    counts = bytes([0, 1, 0, bool(record), 0, 0, 0, 0])
    return query[:2] + flags + counts + query[_HEADER:] + record


class Resolver:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._socket: _socket.socket | None = None
        self._asks_harness = False
        self._neighbours: set[str] = set()
        self._domains: tuple[str, ...] = ()
        self._waiting: dict[str, list[tuple[bytes, Any]]] = {}
        self._forwarded: dict[bytes, Any] = {}
        self.unasked: list[str] = []  # The harness has yet to hear of these names.
        self.on_unasked: Callback | None = None

    def configure(self, asks_harness: bool, neighbours: list[str]) -> bool:
        """Returns whether it listens. The engine's resolver answers for `neighbours`.

        One that starts with a dot stands for the names below it.
        """
        self._asks_harness, self._neighbours = asks_harness, set(neighbours)
        self._domains = tuple(name for name in neighbours if name[0] == ".")
        if not asks_harness:
            self.stop_asking()
        if asks_harness or neighbours:
            self._socket = self._socket or self._listen()
        elif self._socket:  # The port is left to the sandbox's own programs.
            self._loop.unwatch(self._socket.fileno())
            self._socket.close()
            self._socket = None
        return self._socket is not None

    def stop_asking(self) -> None:
        """Deny each name that the harness would have answered for. The port stays ours."""
        self._asks_harness = False
        for name in list(self._waiting):
            self.answer(name, None, False)
        del self.unasked[:]

    def _listen(self) -> _socket.socket | None:
        server = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
        try:
            server.setblocking(False)
            server.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
            server.bind((ADDRESS.encode(), _PORT))
        except OSError:
            server.close()
            return None
        self._loop.watch(server.fileno(), READABLE, self._receive)
        return server

    def _receive(self) -> None:
        assert self._socket
        try:
            packet, sender = self._socket.recvfrom(4096)
        except OSError:
            return
        question = parse_question(packet)
        if question is None:
            return
        name, query = question
        key = query[:2] + query[_HEADER:].lower()
        if packet[2] & 0x80:
            if sender == (ENGINES_ADDRESS, _PORT) and key in self._forwarded:
                self._send(packet, self._forwarded.pop(key))
        elif name in self._neighbours or name.endswith(self._domains):
            self._forwarded[key] = sender
            if len(self._forwarded) > _MAX_WAITING:
                del self._forwarded[next(iter(self._forwarded))]
            self._send(packet, (ENGINES_ADDRESS, _PORT))
        elif self._asks_harness and not name.endswith(".arpa"):
            self._ask_harness(name, query, sender)
        else:
            self._send(reply(query, _NO_SUCH_NAME), sender)

    def _ask_harness(self, name: str, query: bytes, sender: Any) -> None:
        if name not in self._waiting and len(self._waiting) < _MAX_WAITING:
            self._waiting[name] = []
            self.unasked.append(name)
        waiting = self._waiting.get(name)
        if waiting is None or len(waiting) >= _MAX_WAITING_EACH:
            self._send(reply(query, _SERVER_FAILURE), sender)
        else:
            waiting.append((query, sender))
        if self.unasked and self.on_unasked:
            self.on_unasked()

    def answer(self, name: str, address: str | None, has_failed: bool) -> None:
        code = _NO_ERROR if address else _SERVER_FAILURE if has_failed else _NO_SUCH_NAME
        for query, sender in self._waiting.pop(name, ()):
            self._send(reply(query, code, address), sender)

    def _send(self, packet: bytes, to: Any) -> None:
        try:
            if self._socket:  # The address is bytes, because text would make Python import a codec.
                self._socket.sendto(packet, (to[0].encode(), to[1]))
        except OSError:
            pass
