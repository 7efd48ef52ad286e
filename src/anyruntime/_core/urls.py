"""Checks of the arguments of `reach_url`.

A header's value, a login and a query may each be a key, so no error or `repr` quotes any of them.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import SplitResult, quote, unquote_to_bytes, urlsplit

from .arguments import check_type
from .endpoint import authority
from .errors import ConfigError
from .policy import parse_host

CONNECTION_HEADERS = frozenset(
    b"connection content-length expect keep-alive proxy-authenticate proxy-authorization "
    b"proxy-connection te trailer transfer-encoding upgrade".split()
)
"""These describe one connection or how it frames a body, so each hop writes its own."""

_DEFAULT_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443}
_LONGEST_URL = 8192
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t -~]*")
_URL_PUNCTUATION = "%/?:@!$&'()*+,;=[]"
_ADVICE = 'Pass one such as "https://api.example.com/v1".'


@dataclass(frozen=True, kw_only=True)
class UrlRequest:
    """Where an endpoint of `reach_url` leads, and what is added to each of its requests."""

    host: str
    port: int
    needs_tls: bool
    is_websocket: bool
    path: str = field(repr=False)
    query: str = field(repr=False)
    headers: tuple[tuple[bytes, bytes], ...] = field(repr=False)

    @property
    def origin(self) -> str:
        return f"{'https' if self.needs_tls else 'http'}://{authority(self.host, self.port)}"

    def url_at(self, host: str, port: int) -> str:
        """The URL as the sandbox spells it, which is without its login and its query."""
        return f"{'ws' if self.is_websocket else 'http'}://{authority(host, port)}{self.path}"


def url_request(url: str, headers: Mapping[str, str] | None) -> UrlRequest:
    check_type(url, str, "url", _ADVICE)
    parts, host, port = _split(url.strip())
    # A slash in a password ends the host early, and leaves the rest of the password in the path.
    is_cut_login = "@" in parts.path and parts.port and "@" not in parts.netloc
    if parts.path.startswith("//") or is_cut_login:
        raise ConfigError(
            "url's path begins with //, or has an @ that may end a login. Percent-encode that @, "
            "or the punctuation in the login."
        )
    fields = _check_headers({} if headers is None else headers)
    if parts.username or parts.password:
        from base64 import b64encode

        login = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
        fields.setdefault("authorization", (b"Authorization", b"Basic " + b64encode(login)))
    return UrlRequest(
        host=host,
        port=port,
        needs_tls=parts.scheme in ("https", "wss"),
        is_websocket=parts.scheme in ("ws", "wss"),
        path="" if parts.path == "/" else quote(parts.path, _URL_PUNCTUATION),
        query=quote(parts.query, _URL_PUNCTUATION),
        headers=tuple(fields.values()),
    )


def _split(url: str) -> tuple[SplitResult, str, int]:
    if len(url) > _LONGEST_URL:
        raise ConfigError(f"url is longer than {_LONGEST_URL} characters. {_ADVICE}")
    if not url.isprintable() or " " in url or "#" in url or "\\" in url:
        raise ConfigError(
            "url holds a space, a control character, a backslash or '#'. "
            "Remove it, or percent-encode it."
        )
    if not url.lower().startswith(tuple(f"{scheme}://" for scheme in _DEFAULT_PORTS)):
        raise ConfigError(f"url must begin with http://, https://, ws:// or wss://. {_ADVICE}")
    with suppress(ValueError):  # Its text could quote a password, so it is not chained.
        parts = urlsplit(url)
        # The two versions of IDNA turn some names into different hosts, so we choose neither.
        if parts.hostname and parts.hostname.isascii() and parts.port != 0:
            parse_host(parts.hostname)
            return parts, parts.hostname, parts.port or _DEFAULT_PORTS[parts.scheme]
    raise ConfigError(
        "url has no valid host and port. Write the host in ASCII, "
        "and percent-encode any punctuation in a login."
    )


def _check_headers(headers: Mapping[str, str]) -> dict[str, tuple[bytes, bytes]]:
    """Map each name in lower case to the name and the value that are sent."""
    check_type(headers, Mapping, "headers", "Pass a dict of names and values.")
    fields = {}
    for name, value in headers.items():
        check_type(name, str, "A name in headers", "Pass text.")
        if not _HEADER_NAME.fullmatch(name):  # It may be a whole line, with its value.
            raise ConfigError(
                "A name in headers is empty, or holds a space, a colon or another character that "
                'HTTP forbids there. Pass names such as "Authorization".'
            )
        what = f"headers[{name!r}]"
        check_type(value, str, what, "Pass text.")
        if name.lower() in fields:
            raise ConfigError(f"{what} is given twice, in different cases. Keep one.")
        if name.lower().encode() in CONNECTION_HEADERS:
            raise ConfigError(f"{what} belongs to the connection, and cannot be set. Leave it out.")
        # A key that was read from a file often ends in a newline.
        if not _HEADER_VALUE.fullmatch(value := value.strip()):
            raise ConfigError(
                f"{what} holds a line break, a control character or one that is not ASCII. "
                "Remove it, or encode the value."
            )
        fields[name.lower()] = name.encode(), value.encode()
    return fields
