"""MCP's stdio transport, one JSON message a line, in which no request goes unanswered."""

from __future__ import annotations

import asyncio
import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp import types
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

from .._core.errors import ConfigError, SandboxError, printable
from .._core.process import split_lines
from .._core.tasks import as_tasks
from ._process import ServerProcess

Streams = tuple[
    MemoryObjectReceiveStream[SessionMessage | Exception], MemoryObjectSendStream[SessionMessage]
]

LONGEST_MESSAGE = 64 * 1024 * 1024
# It is answered only when the subscription ends.
_OPEN_ENDED = ("subscriptions/listen",)
_CANCELLED = "notifications/cancelled"
# The answers to requests that an ended server has left open are on their way for this long.
_WAIT_FOR_FAILURES = 0.05
_CLIENT_LEFT = (anyio.BrokenResourceError, anyio.ClosedResourceError)
_by_stream: dict[int, Transport] = {}


async def receive(
    read: MemoryObjectReceiveStream[SessionMessage | Exception],
) -> SessionMessage | Exception:
    """Like `read.receive()`, but raise the error that has ended the server once all is read.

    The stream itself stays open, so that a later request can still be answered with that error.
    """
    if (transport := _by_stream.get(id(read))) is None:
        return await read.receive()
    async with as_tasks(read.receive()) as (receiving,), as_tasks(transport.is_over.wait()) as over:
        await asyncio.wait([receiving, *over], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([receiving], timeout=_WAIT_FOR_FAILURES)
        if receiving.done():
            return receiving.result()
    assert transport._ended
    raise copy.copy(transport._ended)


class Transport:
    def __init__(self, server: ServerProcess, call_timeout: float | None) -> None:
        self._server, self._call_timeout = server, call_timeout
        self._to_client, self._read = anyio.create_memory_object_stream[
            SessionMessage | Exception
        ]()
        self._write, self._from_client = anyio.create_memory_object_stream[SessionMessage]()
        self._to_server: asyncio.Queue[bytes] = asyncio.Queue()
        self._waiting: dict[types.RequestId, asyncio.TimerHandle | None] = {}
        self._ended: SandboxError | None = None
        self.is_over = asyncio.Event()
        self.reported: SandboxError | None = None
        """The error that ended the server, once a request has failed because of it."""

    @contextmanager
    def streams(self) -> Iterator[Streams]:
        for work in (self._receive(), self._accept(), self._send()):
            self._server.tasks.start(work)
        with self._to_client, self._read, self._write, self._from_client:
            _by_stream[id(self._read)] = self
            try:
                yield self._read, self._write
            finally:
                del _by_stream[id(self._read)]
                for request in list(self._waiting):
                    self._forget(request)

    async def _receive(self) -> None:
        server = self._server
        try:
            with suppress(SandboxError):  # `wait` returns the same error.
                async for line in split_lines(server.process.stdout, LONGEST_MESSAGE):
                    await self._deliver(line)
            self._ended = await server.wait()
        except OverflowError:
            self._ended = server.failure("sent a message of more than 64 MiB")
        for request in list(self._waiting):
            self._fail_as_ended(request)
        self.is_over.set()

    async def _deliver(self, line: bytes) -> None:
        try:  # Unlike pydantic's parser, this one takes half of a surrogate pair.
            parsed = json.loads(line.decode(errors="replace"))
            message = jsonrpc_message_adapter.validate_python(parsed)
        except (ValueError, RecursionError):  # The line is a banner or a stray print().
            return
        if isinstance(message, types.JSONRPCResponse | types.JSONRPCError):
            self._forget(message.id)
        with suppress(*_CLIENT_LEFT):
            await self._to_client.send(SessionMessage(message))

    async def _accept(self) -> None:
        """This is apart from `_send`, so that a request has a deadline even if stdin is full."""
        async for outgoing in self._from_client:
            message = outgoing.message
            if isinstance(message, types.JSONRPCRequest):
                self._await_answer(message)
            elif isinstance(message, types.JSONRPCNotification) and message.method == _CANCELLED:
                self._forget((message.params or {}).get("requestId"))
            try:
                self._queue(message)
            except ValueError:
                if isinstance(message, types.JSONRPCRequest):
                    error = ConfigError(
                        "The request holds text that UTF-8 cannot encode. Remove it."
                    )
                    self._fail(message.id, types.INVALID_PARAMS, error)

    def _queue(self, message: types.JSONRPCMessage) -> None:
        if not self._ended:
            text = message.model_dump_json(by_alias=True, exclude_unset=True)
            self._to_server.put_nowait(f"{text}\n".encode())

    async def _send(self) -> None:
        with suppress(BrokenPipeError, SandboxError):  # `_receive` says why.
            while True:
                await self._server.process.write(await self._to_server.get())

    def _await_answer(self, request: types.JSONRPCRequest) -> None:
        self._waiting[request.id] = None
        if self._ended:
            self._fail_as_ended(request.id)
        elif self._call_timeout is not None and request.method not in _OPEN_ENDED:
            loop = asyncio.get_running_loop()
            self._waiting[request.id] = loop.call_later(self._call_timeout, self._time_out, request)

    def _time_out(self, request: types.JSONRPCRequest) -> None:
        what = f"did not answer {printable(request.method, 100)} in {self._call_timeout:g} s"
        error = self._server.failure(what, "Raise `call_timeout` if it needs longer.")
        self._fail(request.id, types.REQUEST_TIMEOUT, error)
        params = {"requestId": request.id}
        self._queue(types.JSONRPCNotification(jsonrpc="2.0", method=_CANCELLED, params=params))

    def _fail_as_ended(self, request: types.RequestId) -> None:
        assert self._ended
        self.reported = self._ended
        self._fail(request, types.CONNECTION_CLOSED, self._ended)

    def _fail(self, request: types.RequestId, code: int, error: SandboxError) -> None:
        self._forget(request)
        details = types.ErrorData(code=code, message=str(error))
        answer = types.JSONRPCError(jsonrpc="2.0", id=request, error=details)
        self._server.tasks.start(self._to_client.send(SessionMessage(answer)))

    def _forget(self, request: types.RequestId | None) -> None:
        if request is not None and (timer := self._waiting.pop(request, None)):
            timer.cancel()
