"""HTTP as a registry needs it: Docker's certificates, proxies, and careful redirects.

Requests go straight to httpx's transports. Its client would log each URL, and those that a
registry redirects to are signed. It would also show one host's client certificate to every other.
"""

from __future__ import annotations

import asyncio
import ipaddress
import os
import ssl
import urllib.request
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import httpx

from .._core.tasks import as_tasks, gather_all, in_turn, on_failure, uninterrupted
from .._core.threads import in_thread
from .._images.settings import settings_folder
from .documents import BadImage, check_document_size
from .layers import names_in

_REDIRECTS = 10
_TIME_TO_CONNECT = 1.0
_HEADERS = {"User-Agent": "anyruntime", "Accept-Encoding": "identity"}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def may_visit(url: httpx.URL, registry: httpx.URL) -> bool:
    """Plain HTTP is only for what stays on this machine from the start."""
    is_local = is_loopback(url.host) and is_loopback(registry.host)
    return bool(url.host) and (url.scheme == "https" or (url.scheme == "http" and is_local))


def same_origin(one: httpx.URL, other: httpx.URL) -> bool:
    return (one.scheme, one.netloc) == (other.scheme, other.netloc)


def proxy_for(url: httpx.URL) -> str | None:
    if is_loopback(url.host) or urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    proxies = urllib.request.getproxies()
    proxy = (proxies.get(url.scheme) or proxies.get("all") or "").strip()
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy or None


def certificate_folders(host: str) -> list[Path]:
    """These are where Docker Desktop, rootless Docker and Docker look."""
    config = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))
    bases = (settings_folder(), config / "docker", Path("/etc/docker"))
    return [base / "certs.d" / host for base in bases]


def _tls_context(host: str) -> ssl.SSLContext:
    context = ssl.create_default_context()  # OpenSSL reads SSL_CERT_FILE and SSL_CERT_DIR.
    for folder in reversed(certificate_folders(host)):
        for path in map(folder.joinpath, names_in(folder) if os.access(folder, os.R_OK) else ()):
            try:
                if path.suffix == ".crt":
                    context.load_verify_locations(path)
                elif path.suffix == ".cert":  # With a password given, OpenSSL does not prompt.
                    context.load_cert_chain(path, path.with_suffix(".key"), password="")
            except OSError as error:
                raise BadImage(
                    f"{path} cannot be used ({error.strerror})",
                    "A .crt holds a CA in PEM, and a .cert needs an unencrypted .key beside it.",
                ) from None
    return context


def is_distrust(error: BaseException | None) -> bool:
    """Whether a certificate that could not be verified led to this error."""
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None


async def read_document(response: httpx.Response) -> bytes:
    data = bytearray()
    async for chunk in response.aiter_raw():
        data += chunk
        check_document_size(len(data))
    return bytes(data)


class Web:
    """These are the connections of one pull."""

    def __init__(self, registry: httpx.URL, timeout: float) -> None:
        self._registry, self._timeout = registry, timeout
        self._transports: dict[tuple[str, bytes], httpx.AsyncHTTPTransport] = {}

    async def aclose(self) -> None:
        """httpx would forget a connection whose closing is cancelled, and leave it open."""
        await uninterrupted(gather_all(each.aclose() for each in self._transports.values()))

    async def _transport(self, url: httpx.URL) -> httpx.AsyncHTTPTransport:
        async with in_turn(self):
            if (origin := (url.scheme, url.netloc)) not in self._transports:
                context, proxy = await in_thread(_tls_context, url.netloc.decode()), proxy_for(url)
                try:
                    self._transports[origin] = httpx.AsyncHTTPTransport(
                        verify=context, proxy=httpx.Proxy(proxy) if proxy else None
                    )
                except (ValueError, ImportError, httpx.InvalidURL):  # Its text may hold a password.
                    raise BadImage(
                        "the proxy in HTTPS_PROXY or ALL_PROXY cannot be used",
                        "Give an http:// URL. A SOCKS proxy needs `pip install httpx[socks]`.",
                    ) from None
            return self._transports[origin]

    @asynccontextmanager
    async def request(
        self,
        url: httpx.URL,
        headers: Mapping[str, str],
        authorization: str | None = None,
        form: Mapping[str, str] | None = None,
    ) -> AsyncIterator[httpx.Response]:
        """Yield the response before its body is read. Only `url`'s origin gets `authorization`.

        With a `form`, it is a POST, and follows no redirect.
        """
        first = url
        for _ in range(_REDIRECTS):
            if not may_visit(url, self._registry):
                raise BadImage(
                    f"its registry points to {url.scheme}://{url.host}, which is not HTTPS",
                    "Only a registry on this machine's loopback may do without TLS.",
                )
            sent = {**_HEADERS, **headers}
            if authorization and same_origin(url, first):
                sent["Authorization"] = authorization
            request = httpx.Request("POST" if form else "GET", url, headers=sent, data=form)
            request.extensions["timeout"] = httpx.Timeout(self._timeout).as_dict()
            transport = await self._transport(url)
            response = await _send(transport, request)
            try:
                response.request = request
                if form or not response.has_redirect_location:
                    yield response
                    return
            finally:
                await uninterrupted(response.aclose())
            url = join_url(url, response.headers["Location"])
        raise BadImage("its registry redirects without end", "Check the registry.")


async def _send(transport: httpx.AsyncHTTPTransport, request: httpx.Request) -> httpx.Response:
    """httpx loses a socket if it is cancelled just as that connects, so a cancellation waits."""
    is_connected = asyncio.Event()

    async def trace(event: str, _: object) -> None:
        if event.endswith(".send_request_headers.started"):
            is_connected.set()

    async def let_it_connect() -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(is_connected.wait(), _TIME_TO_CONNECT)

    request.extensions["trace"] = trace
    async with as_tasks(transport.handle_async_request(request)) as (sending,):
        sending.add_done_callback(lambda _: is_connected.set())
        async with on_failure(lambda: uninterrupted(let_it_connect())):
            await asyncio.wait([sending])
    return sending.result()


def join_url(base: httpx.URL, text: str) -> httpx.URL:
    """Read an address that a registry gave."""
    try:
        url = base.join(text)
        if url.host and (url.port or 0) < 2**16:
            return url
    except (httpx.InvalidURL, ValueError):
        pass
    raise BadImage("its registry points to a malformed address", "Check the registry.")
