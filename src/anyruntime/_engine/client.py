"""Call the Engine API, and say what its failures mean.

httpx is slow to import, so that waits for the first connection. It holds the event loop once.
"""

from __future__ import annotations

import asyncio
import errno
import json
import re
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager
from typing import IO, TYPE_CHECKING, Any, Self
from urllib.parse import quote, urlencode

from .._channel.link import Streams
from .._core.errors import BackendUnavailable, MachineLacks, SandboxError, UnknownUser, printable
from .._core.forks import import_between_forks
from .._core.process import split_lines
from .._core.retries import retrying, unless_status
from .._core.tasks import on_failure
from .._kit.clients import import_httpx
from .endpoint import Endpoint, advice_on_tls

if TYPE_CHECKING:
    import httpx

    from .transport import Transport

_OLDEST_API = (1, 41)  # This is Engine 20.10.
_CHUNK = 256 * 1024
_DENIED = "permission denied"
_NO_DESCRIPTORS = "this process is out of file descriptors"
_NOT_JSON = (json.JSONDecodeError, UnicodeDecodeError)


class EngineError(Exception):
    """The engine answered with an error."""

    def __init__(self, status: int, message: str, product: str = "Docker") -> None:
        super().__init__(printable(message).rstrip("."))
        self.status, self.product = status, product


class EngineUnreachable(BackendUnavailable):
    """No usable answer came. `sent` says whether the engine may have acted on the request."""

    def __init__(self, message: str, sent: bool = True) -> None:
        super().__init__(message)
        self.sent = sent


@contextmanager
def engine_errors(kind: type[SandboxError], action: str) -> Iterator[None]:
    try:
        yield
    except EngineError as error:
        failure = f"{error.product} could not {action}: {error}."
        if re.search("unable to find (user|group)", str(error)):
            raise UnknownUser(f"{failure} Add it to the image.") from None
        if re.search("(error setting|could not set|setrlimit).*rlimit", str(error), re.IGNORECASE):
            raise MachineLacks(
                f"{failure} Lower `ulimits` to the engine's own.", "ulimits"
            ) from None
        advice = "Check the config against the engine's reason."
        if "could not select device driver" in str(error):
            advice = "Install the NVIDIA Container Toolkit, or leave `gpu` out."
        raise kind(f"{failure} {advice}") from None


async def messages(response: httpx.Response) -> AsyncIterator[dict[str, Any]]:
    """Yield the JSON objects of a streamed reply. It begins with 200, and may report a failure."""
    async for line in split_lines(response.aiter_bytes()):
        if not line.strip():
            continue
        message = json.loads(line)
        if error := (message.get("errorDetail") or {}).get("message") or message.get("error"):
            raise EngineError(200, str(error))
        yield message


def is_gateway_error(error: BaseException) -> bool:
    """Return whether a proxy gave the answer, which then does not say whether the engine acted."""
    return isinstance(error, EngineError) and error.status in (502, 503, 504)


repeated_on_gateway_errors = retrying(is_gateway_error, attempts=3, pause=0.2, growth=1).wraps


class Engine:
    """This is a client of one engine. It still works once it is closed, or unpickled."""

    how_to_isolate = (
        'Its firewall rules are missing or overridden: take `"iptables": false` out of its '
        "daemon.json and any ACCEPT rule out of DOCKER-USER, load br_netfilter, and restart it."
    )
    _how_to_start = (
        "Start Docker, or point DOCKER_HOST or `docker context use` at a running engine."
    )
    _how_to_get_in = "Join the group that owns its socket (usually `docker`), and log in again."
    _how_to_upgrade = (
        "is not a Linux Docker Engine of version 20.10 or newer. Upgrade it, or use another."
    )

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self.endpoint, self.timeout = endpoint, timeout
        self._prefix = ""
        self._transport: Transport | None = None
        self.greeting: dict[str, str] = {}
        """These are the headers of the engine's answer to a ping."""
        self.api_version: tuple[int, ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_transport": None}

    @classmethod
    async def connect(cls, endpoint: Endpoint, timeout: float) -> Self:
        """Return a client that keeps the event loop's connections open, until it is closed."""
        import_httpx()
        module = import_between_forks(".transport", __package__)
        engine = cls(endpoint, timeout)
        engine._transport = await module.Transport.acquire(endpoint)
        async with on_failure(engine.close):
            await engine._greet()
        return engine

    async def close(self) -> None:
        transport, self._transport = self._transport, None
        if transport:
            await transport.release()

    def drop_idle_connections(self) -> None:
        if self._transport:
            self._transport.drop_idle()

    async def _greet(self) -> None:
        try:
            answer = await repeated_on_gateway_errors(self.request)("GET", "/_ping", {})
            headers = dict(answer.headers.multi_items())  # httpx would join a repeated header.
            version = headers["api-version"]
            self.api_version = tuple(map(int, version.split(".")))
        except (EngineError, KeyError, ValueError) as error:
            cause = f"it does not answer as an engine does ({error})"
            raise self._unreachable(cause, error=error) from None
        if self.api_version < _OLDEST_API or headers.get("ostype", "linux") != "linux":
            raise BackendUnavailable(
                f"The engine at {self.endpoint.host} (API {version}) {self._how_to_upgrade}"
            )
        self._prefix, self.greeting = f"/v{version}", headers

    async def get(self, path: str, *, timeout: float | None = None, **query: object) -> Any:
        """Return the reply's JSON, or None for what does not exist."""
        return await unless_status(404, self._get(path, query, timeout))

    @repeated_on_gateway_errors
    async def _get(self, path: str, query: Mapping[str, object], timeout: float | None) -> Any:
        async with self.deadline(timeout), self.exchange("GET", path, query) as response:
            return json.loads(await response.aread())

    async def delete(self, path: str, *, timeout: float | None = None, **query: object) -> bool:
        """Delete something, and return whether there was such a thing."""
        return bool(await unless_status(404, self._delete(path, query, timeout)))

    async def _delete(self, path: str, query: Mapping[str, object], timeout: float | None) -> bool:
        async with self.deadline(timeout), self.exchange("DELETE", path, query) as response:
            self._parse(await response.aread())  # A proxy's page must not pass for a removal.
        return True

    async def post(
        self,
        path: str,
        body: object = None,
        *,
        timeout: float | None = None,
        repeatable: bool = False,
        **query: object,
    ) -> Any:
        """Return the reply's JSON. The request is sent only once, unless it is `repeatable`."""
        exchange = self.exchange("POST", path, query, body, repeatable=repeatable)
        async with self.deadline(timeout), exchange as response:
            return self._parse(await response.aread())

    async def request(
        self, method: str, path: str, query: Mapping[str, object], timeout: float | None = None
    ) -> httpx.Response:
        """Make one request that has no body, and read the whole response."""
        async with self.deadline(timeout), self.exchange(method, path, query) as response:
            await response.aread()
            return response

    @repeated_on_gateway_errors
    async def upgrade(
        self, path: str, body: object = None, headers: Mapping[str, str] = {}, **query: object
    ) -> Streams:
        """Turn a request into a raw stream."""
        headers = {"Connection": "Upgrade", "Upgrade": "tcp", **headers}
        async with self.deadline(), self.exchange("POST", path, query, body, headers) as response:
            streams: Streams | None = response.extensions.get("streams")
            if not streams:
                raise self._unreachable("something on the way does not pass on raw streams")
            return streams

    @asynccontextmanager
    async def deadline(self, seconds: float | None = None) -> AsyncIterator[None]:
        seconds = seconds or self.timeout
        try:
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError:
            raise self._unreachable(f"it gave no answer in {seconds:g} s") from None

    @asynccontextmanager
    async def exchange(
        self,
        method: str,
        path: str,
        query: Mapping[str, object],
        body: object = None,
        headers: Mapping[str, str] = {},
        file: IO[bytes] | None = None,
        repeatable: bool = False,
    ) -> AsyncIterator[httpx.Response]:
        """Make one request with no deadline, and yield its response before the body is read."""
        import h11
        import httpx

        from .transport import Transport

        request = httpx.Request(
            method,
            "http://docker",
            headers={"Content-Type": f"application/{'x-tar' if file else 'json'}", **headers},
            content=_chunks(file) if file else b"" if body is None else json.dumps(body).encode(),
            extensions={
                "target": self._target(path, query).encode(),
                "repeatable": repeatable or method != "POST",
            },
        )
        # An httpx client would log each URL, and that of a build holds its arguments.
        try:
            async with (
                Transport.using(self.endpoint) as transport,
                aclosing(await transport.handle_async_request(request)) as response,
            ):
                if response.has_redirect_location:
                    raise self._unreachable("something on the way redirects its requests")
                if response.status_code >= httpx.codes.BAD_REQUEST:
                    text = _error_text(await response.aread())
                    raise EngineError(response.status_code, text, self.endpoint.product)
                yield response
        except httpx.ConnectError as error:
            cause = error.__cause__ or error
            raise self._unreachable(_cause(cause), sent=False, error=cause) from None
        except TimeoutError:
            raise
        except (OSError, h11.ProtocolError, httpx.DecodingError, *_NOT_JSON) as error:
            broke_off = f"the exchange broke off ({_cause(error)})"
            raise self._unreachable(broke_off, error=error) from None

    def _parse(self, answer: bytes) -> Any:
        return json.loads(answer or b"null")

    def _target(self, path: str, query: Mapping[str, object]) -> str:
        fields = {k: v if isinstance(v, str) else json.dumps(v) for k, v in query.items()}
        return f"{self._prefix}{quote(path, '/:@')}?{urlencode(fields)}".removesuffix("?")

    def _unreachable(
        self, cause: str, sent: bool = True, error: BaseException | None = None
    ) -> EngineUnreachable:
        advice = self._how_to_start
        # Once the engine has answered, its TLS is known to work.
        if error and not self.greeting and not self.endpoint.host.startswith(("unix:", "ssh:")):
            advice = advice_on_tls(self.endpoint.tls_folder, error) or advice
        if cause == _DENIED:
            advice = self._how_to_get_in
        elif cause == _NO_DESCRIPTORS:
            advice = "Raise `ulimit -n`: each sandbox holds one."
        subject = f"The {self.endpoint.product} engine at {self.endpoint.host}"
        return EngineUnreachable(f"{subject} cannot be used: {cause}. {advice}", sent)


async def _chunks(file: IO[bytes]) -> AsyncIterator[bytes]:
    while chunk := await asyncio.to_thread(file.read, _CHUNK):
        yield chunk


def _cause(error: BaseException) -> str:
    if isinstance(error, PermissionError):
        return _DENIED
    if isinstance(error, OSError) and error.errno == errno.EMFILE:
        return _NO_DESCRIPTORS
    if isinstance(error, _NOT_JSON):
        return "its answer is not valid JSON"
    return printable(getattr(error, "strerror", None) or str(error) or type(error).__name__, 300)


def _error_text(body: bytes) -> str:
    try:
        return str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        return body.decode(errors="replace")
