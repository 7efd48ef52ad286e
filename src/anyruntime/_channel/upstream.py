"""The proxy through which the harness itself must go out, if its variables name one."""

from __future__ import annotations

import base64
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address, ip_network
from urllib.parse import unquote_to_bytes, urlsplit

from .._core.endpoint import authority
from .._core.policy import Address
from .sockets import Socket

_MAX_ANSWER = 64 * 1024
_WANTS_LOGIN = 407
_STATUS_LINE = re.compile(rb"HTTP/1\.[01] (\d{3})\b")


class UpstreamFailed(Exception):
    """The message goes to the sandbox, so it holds neither the proxy's address nor its login."""


@dataclass(frozen=True)
class Upstream:
    host: str
    port: int
    needs_tls: bool
    headers: tuple[tuple[bytes, bytes], ...] = field(repr=False)

    @classmethod
    def find(cls, host: str | Address, port: int, is_plain: bool) -> Upstream | None:
        """HTTP_PROXY is for plain requests and for port 80, and HTTPS_PROXY for the rest."""
        scheme = "http" if is_plain or port == 80 else "https"
        url = proxy_from_environment(f"{scheme}://{authority(host, port)}", os.environ)
        try:
            # We cannot speak SOCKS, and a direct connection may well work.
            return cls._parse(url) if url and not url.lower().startswith("socks") else None
        except ValueError:
            fault = f"the harness's {scheme.upper()}_PROXY is no http:// or https:// URL"
            raise UpstreamFailed(fault) from None

    @classmethod
    def _parse(cls, text: str) -> Upstream:
        url = urlsplit(text)
        if url.scheme not in ("http", "https") or not url.hostname:
            raise ValueError
        login = unquote_to_bytes(f"{url.username or ''}:{url.password or ''}")
        header = (b"Proxy-Authorization", b"Basic " + base64.b64encode(login))
        needs_tls = url.scheme == "https"
        port = url.port or (443 if needs_tls else 80)
        return cls(url.hostname, port, needs_tls, (header,) if login != b":" else ())

    @staticmethod
    def may_quote(status: int, headers: Iterable[tuple[bytes, bytes]]) -> bool:
        """Whether an answer is a proxy's error page, which can quote the logins that we added.

        Squid's do (CVE-2025-62168).
        """
        return status == _WANTS_LOGIN or any(n.lower() == b"x-squid-error" for n, _ in headers)

    async def tunnel(self, socket: Socket, host: str | Address, port: int) -> Socket:
        """Ask the proxy at the far end of `socket` for a connection."""
        target = authority(host, port).encode()
        fields = b"".join(b"%b: %b\r\n" % pair for pair in ((b"Host", target), *self.headers))
        await socket.write(b"CONNECT %b HTTP/1.1\r\n%b\r\n" % (target, fields))
        answer = b""
        while not (end := re.search(rb"\r?\n\r?\n", answer)) and len(answer) < _MAX_ANSWER:
            if not (data := await socket.read()):
                break
            answer += data
        if not end or not (status := _STATUS_LINE.match(answer)):
            raise UpstreamFailed("the harness's own proxy gave no HTTP answer")
        if not status[1].startswith(b"2"):
            raise UpstreamFailed(f"the harness's own proxy answered {status[1].decode()}")
        return _Tunnel(socket, answer[end.end() :])


class _Tunnel(Socket):
    """A server that speaks first may have its first bytes arrive with the proxy's answer."""

    def __init__(self, inner: Socket, first_bytes: bytes) -> None:
        self._inner, self._unread = inner, first_bytes

    async def read(self) -> bytes:
        unread, self._unread = self._unread, b""
        return unread or await self._inner.read()

    async def write(self, data: bytes) -> None:
        await self._inner.write(data)

    async def write_end(self) -> None:
        await self._inner.write_end()

    async def wait_closed(self) -> None:
        await self._inner.wait_closed()


def proxy_from_environment(server: str, environ: Mapping[str, str]) -> str | None:
    """Python's own rules for NO_PROXY know no CIDRs, which is how clusters are often named."""

    def variable(name: str) -> str:
        return (environ.get(name.upper()) or environ.get(name) or "").strip()

    url = urlsplit(server)
    host, port = url.hostname or "", url.port or (80 if url.scheme == "http" else 443)
    proxy = variable(f"{url.scheme}_proxy")
    exempt = ("127.0.0.0/8", "::1", "localhost", *variable("no_proxy").lower().split(","))
    if not proxy or any(_covers(entry.strip(), host, port) for entry in exempt):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _covers(entry: str, host: str, port: int) -> bool:
    name = entry.removesuffix(f":{port}") if entry.count(":") == 1 or "]:" in entry else entry
    with suppress(ValueError):
        return ip_address(host) in ip_network(name.strip("[]"), strict=False)
    if name.startswith((".", "*.")):
        return host.endswith(name.removeprefix("*"))
    return name == "*" or (bool(name) and f".{host}".endswith(f".{name}"))
