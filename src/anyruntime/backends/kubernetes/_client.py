"""One API client for all the sandboxes of a cluster on an event loop.

The generated client's pool of 100 connections would be filled by our streams, and its WebSockets
ignore a kubeconfig's proxy and server name. So only its credentials are used.
"""

from __future__ import annotations

import asyncio
import json
import re
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import aiohttp
import tenacity

from .. import MessageLink
from ..errors import AuthError, BackendUnavailable, printable, without_login
from ..utils import SharedClient, cancel_all, keep_from_forks, split_lines
from . import _credentials
from ._credentials import Credentials, Source

T = TypeVar("T")

_EXEC_PROTOCOLS = ("v5.channel.k8s.io", "v4.channel.k8s.io")
_FAULTS = (None, 500, 502, 503, 504)
_ATTEMPTS_AFTER_FAULTS = 5
# A quota is being updated for another pod, or a new quota or namespace is not ready yet.
_NOT_YET = re.compile(
    r'Operation cannot be fulfilled on |status unknown for quota|serviceaccount "default" not found'
)
_BACKOFF = tenacity.wait_exponential(multiplier=0.1, max=3) + tenacity.wait_random(0, 0.2)
_STDIN, _STDOUT, _STDERR, _STATUS = b"\0", b"\1", b"\2", b"\3"
_LARGEST_MESSAGE = 256 * 1024


class ApiError(BackendUnavailable):
    """`status` is None if no answer came. `cause` is the cluster's reason."""

    retry_after: float | None = None
    """The answer asked us to wait this many seconds."""

    def __init__(self, message: str, status: int | None = None, cause: str = "") -> None:
        super().__init__(message)
        self.status, self.cause = status, cause

    @property
    def is_busy(self) -> bool:
        """Whether the cluster is working, and would take the same request later."""
        is_early = self.status in (403, 409) and bool(_NOT_YET.search(self.cause))
        return is_early or self.status == 429 or self.retry_after is not None


class Refusal(ApiError, AuthError):
    """The cluster rejected the credentials, or their role does not allow the request."""


async def with_retries(attempt: Callable[[], Awaitable[T]], seconds: float) -> T:
    """Retry until the deadline if the cluster is busy, but only a few times if it fails."""
    faults = 0

    def is_transient(error: BaseException) -> bool:
        nonlocal faults
        if not isinstance(error, ApiError):
            return False
        faults += not error.is_busy
        return error.is_busy or (error.status in _FAULTS and faults < _ATTEMPTS_AFTER_FAULTS)

    def pause(state: tenacity.RetryCallState) -> float:
        error = state.outcome and state.outcome.exception()
        assert isinstance(error, ApiError)
        return (error.retry_after or 0) + _BACKOFF(state)

    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(is_transient),
        stop=tenacity.stop_before_delay(seconds),
        wait=pause,
        reraise=True,
    )
    return await retrying(attempt)


def _new_session(*, keeps_connections: bool) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=not keeps_connections),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


class Client(SharedClient[Source]):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.source = source
        self._credentials: Credentials | None = None
        self._loading = asyncio.Lock()

    async def _open(self) -> None:
        self._session = _new_session(keeps_connections=True)
        # Whatever has cut a stream in silence has probably done so to the idle connections too.
        self._fresh_session = _new_session(keeps_connections=False)
        self._closer = asyncio.create_task(self._close_with_loop())

    async def _close(self) -> None:
        await cancel_all([self._closer])
        await self._close_sessions()

    async def _close_sessions(self) -> None:
        await self._session.close()
        await self._fresh_session.close()

    async def _close_with_loop(self) -> None:
        """An event loop that ends cancels this task, which then closes the session."""
        try:
            await asyncio.Event().wait()
        finally:
            self._stop_sharing()
            await self._close_sessions()

    async def credentials(self, rejected: Credentials | None = None) -> Credentials:
        async with self._loading:
            if self._credentials is None or self._credentials is rejected:
                self._credentials = await _credentials.load(self.source)
            return self._credentials

    async def pods_path(self, namespace: str | None) -> str:
        """The namespace defaults to that of the credentials."""
        return f"/api/v1/namespaces/{namespace or (await self.credentials()).namespace}/pods"

    async def call(
        self, method: str, path: str, seconds: float, body: object = None, **query: str
    ) -> Any:
        """Send a request that is safe to repeat, and retry it after a transient fault."""
        attempt = partial(self.call_once, method, path, seconds, body, **query)
        return await with_retries(attempt, seconds)

    async def call_once(
        self, method: str, path: str, seconds: float, body: object = None, **query: str
    ) -> Any:
        async def send(url: str, options: dict[str, Any]) -> Any:
            request = self._session.request(method, url, params=query, json=body, **options)
            async with request as response:
                return json.loads(await (await _checked(response)).read())

        return await self._send(path, seconds, send)

    async def get_afresh(self, path: str, seconds: float) -> Any:
        """Send a GET on a new connection, and retry it after a transient fault."""

        async def send(url: str, options: dict[str, Any]) -> Any:
            async with self._fresh_session.get(url, **options) as response:
                return json.loads(await (await _checked(response)).read())

        return await with_retries(partial(self._send, path, seconds, send), seconds)

    @asynccontextmanager
    async def watch(
        self, path: str, seconds: float, **query: str
    ) -> AsyncIterator[AsyncIterator[Any]]:
        """Yield a stream of events, which ends without an error if its connection is cut."""

        async def send(url: str, options: dict[str, Any]) -> aiohttp.ClientResponse:
            params = {"watch": "true", **query}
            return await _checked(await self._session.get(url, params=params, **options))

        async def events() -> AsyncIterator[Any]:
            with suppress(aiohttp.ClientError, OSError, ValueError):
                async for line in split_lines(response.content.iter_any()):
                    yield json.loads(line)

        response = await with_retries(partial(self._send, path, seconds, send), seconds)
        try:
            yield events()
        finally:
            response.close()

    async def exec(
        self, path: str, seconds: float, container: str, argv: Sequence[str], afresh: bool = False
    ) -> aiohttp.ClientWebSocketResponse:
        session = self._fresh_session if afresh else self._session
        params = [("container", container), *(("command", word) for word in argv)]
        params += [(stream, "true") for stream in ("stdin", "stdout", "stderr")]

        async def send(url: str, options: dict[str, Any]) -> aiohttp.ClientWebSocketResponse:
            websocket: aiohttp.ClientWebSocketResponse = await session.ws_connect(
                url, params=params, protocols=_EXEC_PROTOCOLS, **options
            )
            return websocket

        return await with_retries(partial(self._send, f"{path}/exec", seconds, send), seconds)

    async def _send(
        self, path: str, seconds: float, send: Callable[[str, dict[str, Any]], Awaitable[T]]
    ) -> T:
        async def once(credentials: Credentials) -> T:
            try:
                async with asyncio.timeout(seconds):
                    return await send(credentials.server + path, credentials.options)
            except aiohttp.ClientHttpProxyError as error:  # Its text would show the password.
                raise _api_error(credentials, None, f"the proxy said {error.status}") from None
            except aiohttp.ClientResponseError as error:
                refusal = _api_error(credentials, error.status, error.message)
                asked = error.headers.get("Retry-After", "") if error.headers else ""
                if error.status in (429, *_FAULTS) and re.fullmatch("[0-9]{1,9}", asked):
                    refusal.retry_after = int(asked)
                raise refusal from None
            except (aiohttp.ClientError, OSError, ValueError) as error:
                cause = str(error) or f"no answer in {seconds:g} s"
                raise _api_error(credentials, None, cause) from None

        if self._session.closed:
            raise ApiError("The event loop of this Kubernetes client has ended. Use a new runtime.")
        credentials = await self.credentials()
        try:
            return await once(credentials)
        except ApiError as error:
            if error.status != 401:
                raise
        return await once(await self.credentials(rejected=credentials))


async def _checked(response: aiohttp.ClientResponse) -> aiohttp.ClientResponse:
    if response.ok:
        return response
    async with response:
        text = await response.text(errors="replace")
    with suppress(ValueError, KeyError, TypeError):
        text = str(json.loads(text)["message"])
    raise aiohttp.ClientResponseError(
        response.request_info, (), status=response.status, message=text, headers=response.headers
    )


def _api_error(credentials: Credentials, status: int | None, cause: str) -> ApiError:
    cause, server = printable(cause, 1000).rstrip("."), without_login(credentials.server)
    # Quotas and admission rules answer 403 too. A refused WebSocket gives no reason.
    is_role = status == 403 and (" cannot " in cause or cause == "Invalid response status")
    if status == 401 or is_role:
        advice = "Log in again" if status == 401 else "Grant the role in kubernetes-rbac.yaml"
        if "cannot impersonate" in cause:
            advice = "Allow that, or take `as` out of the kubeconfig"
        return Refusal(f"The cluster at {server} said {status}: {cause}. {advice}.", status, cause)
    if proxy := credentials.options["proxy"]:
        server += f", through the proxy {without_login(proxy)},"
    return ApiError(
        f"The cluster at {server} cannot be used: {cause}. Check it with `kubectl get pods`.",
        status,
        cause,
    )


class ExecLink(MessageLink):
    def __init__(self, websocket: aiohttp.ClientWebSocketResponse) -> None:
        super().__init__(_LARGEST_MESSAGE)
        self._websocket, self._socket = websocket, websocket.get_extra_info("socket")
        self._status, self._has_ended = b"", False
        if self._socket:
            keep_from_forks(self._socket.fileno())

    @property
    def exit_code(self) -> int | None:
        """This is None unless the cluster has reported that the program exited."""
        with suppress(ValueError, LookupError, TypeError):
            status = json.loads(self._status)
            if status["status"] == "Success":
                return 0
            causes = status["details"]["causes"]
            return int({cause["reason"]: cause["message"] for cause in causes}["ExitCode"])
        return None

    @property
    def was_cut(self) -> bool:
        return self._has_ended and not self._status

    async def _send(self, data: bytes) -> None:
        with suppress(aiohttp.ClientError, OSError):  # `read` reports the failure.
            await self._websocket.send_bytes(_STDIN + data)

    async def _release(self) -> None:
        await self._websocket.close()

    async def read(self) -> bytes:
        with suppress(aiohttp.ClientError, OSError):
            while (message := await self._websocket.receive()).type is aiohttp.WSMsgType.BINARY:
                stream, data = message.data[:1], bytes(message.data[1:])
                if stream == _STDOUT and data:
                    return data
                if stream == _STDERR:
                    self._note_stderr(data)
                elif stream == _STATUS and data:
                    self._status = data
        self._has_ended = True
        return b""

    def close(self) -> None:
        if self._socket and not self._is_closed:
            with suppress(OSError):  # A closing handshake would wait for a server that is gone.
                self._socket.shutdown(socket.SHUT_RDWR)
        super().close()
