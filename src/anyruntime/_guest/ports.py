"""The ports on which the guest listens for its harnesses."""

from __future__ import annotations

import _socket
from _struct import pack

from .loop import READABLE, Loop

RESET_ON_CLOSE = pack("ii", 1, 0)
_BACKLOG = 1024


def stream_socket(host: str = "", fd: int | None = None) -> _socket.socket:
    family = _socket.AF_INET6 if ":" in host else _socket.AF_INET
    made = _socket.socket(
        _socket.AF_UNIX if host[:1] == "/" else family, _socket.SOCK_STREAM, 0, fd
    )
    made.setblocking(False)
    return made


class Ports:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self.listeners: dict[tuple[str, int], _socket.socket] = {}
        self._proxy: tuple[str, int] | None = None

    def open(self, host: str, port: int, is_proxy: bool) -> int:
        if is_proxy and (host, port) == self._proxy:  # An earlier owner has left it.
            self._loop.unwatch(self.listeners[host, port].fileno())
            return port
        listener = stream_socket(host)
        try:
            listener.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
            listener.bind((host.encode(), port))
            listener.listen(_BACKLOG)
        except OSError:
            listener.close()
            raise
        port = int(listener.getsockname()[1])
        self.listeners[host, port] = listener
        if is_proxy:
            self._proxy = host, port
        return port

    def close(self, address: tuple[str, int]) -> None:
        listener = self.listeners.pop(address)
        self._loop.unwatch(listener.fileno())
        listener.close()
        if address == self._proxy:
            self._proxy = None

    def abandon(self, address: tuple[str, int]) -> None:
        """Commands still name the proxy's port, so no other program may take it meanwhile."""
        if address == self._proxy:
            listener = self.listeners[address]
            self._loop.watch(listener.fileno(), READABLE, lambda: self._turn_away(listener))
        else:
            self.close(address)

    def _turn_away(self, listener: _socket.socket) -> None:
        try:
            client = stream_socket(fd=listener._accept()[0])  # type: ignore[attr-defined]
            client.setsockopt(_socket.SOL_SOCKET, _socket.SO_LINGER, RESET_ON_CLOSE)
            client.close()
        except OSError:
            pass
