"""What `reach_url` changes in the head of a request and of a response. It does no I/O.

The origin comes from the harness alone. Of the sandbox's request only the method, the path, the
query and the headers that no hop acts on are passed on, and its body is framed anew.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from urllib.parse import unquote, unquote_plus

import h11
import httpx

from .._core.urls import CONNECTION_HEADERS, UrlRequest

Headers = list[tuple[bytes, bytes]]

# CONNECT asks for another host. The answer to the others quotes the request, with the key.
_REFUSED_METHODS = {b"connect", b"trace", b"track"}
_METHOD_OVERRIDES = {b"x-http-method", b"x-http-method-override", b"x-method-override"}
# A gateway in front of the origin may choose its server by one of these.
_ROUTING = {
    b"forwarded",
    b"host",
    b"x-forwarded-host",
    b"x-forwarded-server",
    b"x-host",
    b"x-original-url",
    b"x-rewrite-url",
}
_WEBSOCKET = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
_QUERY = re.compile(r"\?([^#>\s]*)")


class NotForwarded(Exception):
    """The message goes to the sandbox, so it quotes neither a request nor an answer."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


@dataclass(frozen=True)
class Outgoing:
    """A request's head, as it goes to the origin."""

    method: str
    url: httpx.URL = field(repr=False)
    headers: Headers = field(repr=False)
    has_body: bool
    is_chunked: bool


def outgoing(head: h11.Request, to: UrlRequest) -> Outgoing:
    """Raises NotForwarded."""
    overrides = [value for name, value in head.headers if _folded(name) in _METHOD_OVERRIDES]
    if _REFUSED_METHODS & _tokens([head.method, *overrides]):
        raise NotForwarded(405, "CONNECT, TRACE and TRACK are not forwarded")
    framing = [(n, v) for n, v in head.headers if n in (b"content-length", b"transfer-encoding")]
    if len(framing) > 1:
        raise NotForwarded(400, "A request cannot have both Content-Length and Transfer-Encoding")
    has_body = any(value != b"0" for _, value in framing)
    url, ours = _url(head.target.decode(), to), {_folded(name) for name, _ in to.headers}
    headers = [] if b"host" in ours else [(b"Host", url.netloc)]
    headers += _end_to_end(head.headers.raw_items(), ours | _ROUTING)
    headers += [*to.headers, *((name.title(), value) for name, value in framing)]
    # Another protocol, such as h2c, would let the sandbox name hosts. Its offer is ignored.
    offers = _tokens(value for name, value in head.headers if name == b"upgrade")
    if b"websocket" in offers and head.method == b"GET" and not has_body:
        headers += _WEBSOCKET
    is_chunked = any(name == b"transfer-encoding" for name, _ in framing)
    return Outgoing(head.method.decode().upper(), url, headers, has_body, is_chunked)


def _url(target: str, to: UrlRequest) -> httpx.URL:
    refusal = NotForwarded(400, "A request's target must be a path, with one slash at its start")
    if not target.startswith("/") or "#" in target:
        raise refusal
    if to.query:
        path, _, query = target.partition("?")
        target = f"{path}?{'&'.join([to.query, *_other_parameters(query, to)])}"
    try:
        url = httpx.URL(to.origin + target)
    except httpx.InvalidURL:
        raise NotForwarded(414, "The request's target is too long") from None
    # Some servers read a host from such a path. httpx has resolved its dots by now.
    if url.raw_path.startswith((b"//", b"/\\")):
        raise refusal
    return url


def incoming(
    response: httpx.Response, to: UrlRequest, is_last: bool
) -> h11.Response | h11.InformationalResponse:
    """The head of a response, as it goes to the sandbox."""
    headers = _end_to_end(response.headers.raw, {b"alt-svc"})
    if to.query:
        cleaned = ((name, _without_query(value, to)) for name, value in headers)
        headers = [(name, value) for name, value in cleaned if not _holds_query(value, to)]
    status, reason = response.status_code, response.extensions["reason_phrase"]
    if status == httpx.codes.SWITCHING_PROTOCOLS:
        headers += _WEBSOCKET
        return h11.InformationalResponse(status_code=status, reason=reason, headers=headers)
    if "transfer-encoding" not in response.headers:
        headers += [pair for pair in response.headers.raw if pair[0].lower() == b"content-length"]
    headers += [(b"Connection", b"close")] * is_last
    return h11.Response(status_code=status, reason=reason, headers=headers)


def _without_query(value: bytes, to: UrlRequest) -> bytes:
    """A redirect or a link to the next page usually repeats the query, with what we added."""

    def others(query: re.Match[str]) -> str:
        kept = "&".join(_other_parameters(query[1], to))
        return kept and f"?{kept}"

    if not _holds_query(value, to):
        return value
    return _QUERY.sub(others, value.decode("latin-1")).encode("latin-1")


def _holds_query(value: bytes, to: UrlRequest) -> bool:
    """A redirect to a login page may hold it encoded once more, inside a parameter."""

    def decoded(text: str) -> str:
        return unquote(unquote(unquote(text))).replace("+", " ")

    text = decoded(value.decode("latin-1"))
    ours = (re.escape(decoded(each)) for each in to.query.split("&") if each)
    return any(re.search(rf"[?&]{each}(?![\w-])", text) for each in ours)


def _other_parameters(query: str, to: UrlRequest) -> list[str]:
    def name(parameter: str) -> str:
        return unquote_plus(parameter.partition("=")[0])

    ours = {*map(name, to.query.split("&"))}
    return [each for each in query.split("&") if each and name(each) not in ours]


def _end_to_end(headers: Headers, dropped: Collection[bytes]) -> Headers:
    named = _tokens(value for name, value in headers if name.lower() == b"connection")
    unwanted = {*CONNECTION_HEADERS, *named, *dropped}
    return [(name, value) for name, value in headers if _folded(name) not in unwanted]


def _folded(name: bytes) -> bytes:
    """CGI and WSGI servers take an underscore in a header's name for a dash."""
    return name.lower().replace(b"_", b"-")


def _tokens(values: Iterable[bytes]) -> set[bytes]:
    return {_folded(token.strip()) for value in values for token in value.split(b",")}
