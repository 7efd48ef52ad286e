"""The Engine API on asyncio, so that every call can be cancelled and none takes a thread."""

from __future__ import annotations

import asyncio
import errno
import json
import re
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import IO, Any
from urllib.parse import quote, urlencode

import h11
import tenacity

from ..._core.errors import BackendUnavailable, MachineLacks, SandboxError, UnknownUser, printable
from ._endpoint import Endpoint, Streams
from ._tls import advice_on_tls

_OLDEST_API = (1, 41)  # Engine 20.10
_CHUNK = 256 * 1024


class EngineError(Exception):
    """The engine answered with an error."""

    def __init__(self, status: int, message: str, product: str = "Docker") -> None:
        super().__init__(printable(message).rstrip("."))
        self.status, self.product = status, product


def raise_if_error(message: dict[str, Any]) -> None:
    """A streamed reply begins with 200, and reports a failure in its body."""
    if error := (message.get("errorDetail") or {}).get("message") or message.get("error"):
        raise EngineError(200, str(error))


class EngineUnreachable(BackendUnavailable):
    """No answer came. `sent` says whether the engine may have acted on the request."""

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


class _Response:
    def __init__(self, streams: Streams) -> None:
        self.reader, self.writer = streams
        self.http = h11.Connection(h11.CLIENT)
        self.headers: dict[bytes, bytes] = {}

    async def send(self, event: h11.Event) -> None:
        self.writer.write(self.http.send(event) or b"")
        await self.writer.drain()

    async def next_event(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            data = await self.reader.read(_CHUNK)
            if not data and self.http.their_state is h11.SEND_RESPONSE:
                raise ConnectionResetError("it closed the connection")
            self.http.receive_data(data)
        return event

    async def chunks(self) -> AsyncIterator[bytes]:
        while isinstance(event := await self.next_event(), h11.Data):
            yield event.data

    async def body(self) -> bytes:
        return b"".join([chunk async for chunk in self.chunks()])

    async def messages(self) -> AsyncIterator[dict[str, Any]]:
        """A streamed reply, which is one JSON object a line."""
        pending = b""
        async for chunk in self.chunks():
            *lines, pending = (pending + chunk).split(b"\n")
            for line in filter(bytes.strip, lines):
                yield json.loads(line)


def is_gateway_error(error: BaseException) -> bool:
    """A proxy's answer, which does not say whether the engine acted."""
    return isinstance(error, EngineError) and error.status in (502, 503, 504)


repeated_on_gateway_errors = tenacity.retry(
    retry=tenacity.retry_if_exception(is_gateway_error),
    stop=tenacity.stop_after_attempt(3),
    wait=tenacity.wait_fixed(0.2),
    reraise=True,
)


class Engine:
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
        self.greeting: dict[bytes, bytes] = {}
        self.api_version: tuple[int, ...] = ()

    @classmethod
    async def connect(cls, endpoint: Endpoint, timeout: float) -> Engine:
        engine = cls(endpoint, timeout)
        try:
            headers, _ = await engine._get("/_ping", {})
            version = headers[b"api-version"].decode()
            engine.api_version = tuple(map(int, version.split(".")))
        except (EngineError, KeyError, ValueError) as error:
            cause = f"it does not answer as an engine does ({error})"
            raise engine._unreachable(cause, error=error) from None
        if engine.api_version < _OLDEST_API or headers.get(b"ostype", b"linux") != b"linux":
            raise BackendUnavailable(
                f"The engine at {endpoint.host} (API {version}) {cls._how_to_upgrade}"
            )
        engine._prefix, engine.greeting = f"/v{version}", headers
        return engine

    async def get(self, path: str, **query: object) -> Any:
        """Returns None for what does not exist."""
        try:
            _, body = await self._get(path, query)
        except EngineError as error:
            if error.status == 404:
                return None
            raise
        return json.loads(body)

    @repeated_on_gateway_errors
    async def _get(
        self, path: str, query: Mapping[str, object]
    ) -> tuple[dict[bytes, bytes], bytes]:
        async with self.deadline(), self.exchange("GET", path, query) as response:
            return response.headers, await response.body()

    async def call(
        self, method: str, path: str, body: object = None, *, timeout: float, **query: object
    ) -> Any:
        """A request that changes something. It is never repeated."""
        async with self.deadline(timeout), self.exchange(method, path, query, body) as response:
            return self._parse(await response.body())

    def _parse(self, answer: bytes) -> Any:
        return json.loads(answer or b"null")

    @repeated_on_gateway_errors
    async def upgrade(
        self, path: str, body: object = None, headers: Mapping[str, str] = {}, **query: object
    ) -> tuple[Streams, bytes]:
        """Turn a request into a raw stream. Also returns what has been read of it already."""
        headers = {"Connection": "Upgrade", "Upgrade": "tcp", **headers}
        async with self.deadline(), self.exchange("POST", path, query, body, headers) as response:
            if response.http.their_state is not h11.SWITCHED_PROTOCOL:
                raise self._unreachable("something on the way does not pass on raw streams")
            return (response.reader, response.writer), response.http.trailing_data[0]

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
    ) -> AsyncIterator[_Response]:
        """One request on a connection of its own, with no deadline."""
        try:
            response = _Response(await self.endpoint.dial())
        except (OSError, ValueError) as error:
            raise self._unreachable(_cause(error), sent=False, error=error) from None
        keep_open = False
        try:
            await self._send(response, method, self._target(path, query), body, headers, file)
            event = await response.next_event()
            if not isinstance(event, h11.Response | h11.InformationalResponse):
                raise ConnectionResetError("it closed the connection")
            response.headers = dict(event.headers)
            if event.status_code >= 400:
                text = _error_text(await response.body())
                raise EngineError(event.status_code, text, self.endpoint.product)
            yield response
            keep_open = response.http.their_state is h11.SWITCHED_PROTOCOL
        except TimeoutError:
            raise
        except (OSError, h11.ProtocolError, json.JSONDecodeError) as error:
            cause = f"the exchange broke off ({_cause(error)})"
            raise self._unreachable(cause, error=error) from None
        finally:
            if not keep_open and not response.writer.is_closing():
                response.writer.transport.abort()

    def _target(self, path: str, query: Mapping[str, object]) -> str:
        fields = {k: v if isinstance(v, str) else json.dumps(v) for k, v in query.items()}
        return f"{self._prefix}{quote(path, '/:@')}?{urlencode(fields)}".removesuffix("?")

    async def _send(
        self,
        response: _Response,
        method: str,
        target: str,
        body: object,
        headers: Mapping[str, str],
        file: IO[bytes] | None,
    ) -> None:
        data = b"" if body is None else json.dumps(body).encode()
        if file:
            content = {"Content-Type": "application/x-tar", "Transfer-Encoding": "chunked"}
        else:
            content = {"Content-Type": "application/json", "Content-Length": str(len(data))}
        fields = [*{"Host": "docker", **content, **headers}.items()]
        await response.send(h11.Request(method=method, target=target, headers=fields))
        if data:
            await response.send(h11.Data(data=data))
        while file and (chunk := await asyncio.to_thread(file.read, _CHUNK)):
            await response.send(h11.Data(data=chunk))
        if ending := response.http.send(h11.EndOfMessage()):
            response.writer.write(ending)

    def _unreachable(
        self, cause: str, sent: bool = True, error: Exception | None = None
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


_DENIED = "permission denied"
_NO_DESCRIPTORS = "this process is out of file descriptors"


def _cause(error: Exception) -> str:
    if isinstance(error, PermissionError):
        return _DENIED
    if isinstance(error, OSError) and error.errno == errno.EMFILE:
        return _NO_DESCRIPTORS
    return printable(getattr(error, "strerror", None) or str(error) or type(error).__name__, 300)


def _error_text(body: bytes) -> str:
    try:
        return str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        return body.decode(errors="replace")
