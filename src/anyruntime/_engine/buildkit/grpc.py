"""Serve gRPC on one connection that is open already, which gRPC's libraries cannot do.

Its few small messages are encoded here too, as a library would need code that is generated from
BuildKit's schemas.
"""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import ProtocolError

from ..._channel.link import Streams
from ..._core.tasks import cancel_all

_VARINT, _SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_OK, _UNIMPLEMENTED = "0", "12"
_PREFIX_SIZE = 5
_READ_SIZE = 256 * 1024


def encode(fields: Mapping[int, int | bytes]) -> bytes:
    """Encode a protobuf message, whose keys are the numbers of its fields."""
    parts = []
    for number, value in fields.items():
        if isinstance(value, int):
            parts += [_varint(number << 3 | _VARINT), _varint(value % 2**64)]
        else:
            parts += [_varint(number << 3 | _SIZED), _varint(len(value)), value]
    return b"".join(parts)


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


class Message:
    """Decode a message, whose fields are then read by number. Bad bytes raise ValueError."""

    def __init__(self, data: bytes) -> None:
        self._numbers: dict[int, int] = {}
        self._sized: defaultdict[int, list[bytes]] = defaultdict(list)
        at = 0
        while at < len(data):
            key, at = _read_varint(data, at)
            number, kind = key >> 3, key & 7
            if kind == _VARINT:
                self._numbers[number], at = _read_varint(data, at)
            elif kind == _SIZED:
                size, at = _read_varint(data, at)
                self._sized[number].append(data[at : at + size])
                at += size
            elif kind in _FIXED_SIZES:
                at += _FIXED_SIZES[kind]
            else:
                raise ValueError(f"a field is of the unknown kind {kind}")
        if at > len(data):
            raise ValueError("a field is cut short")

    def integer(self, number: int) -> int:
        return self._numbers.get(number, 0)

    def data(self, number: int) -> bytes:
        return next(reversed(self._sized[number]), b"")

    def text(self, number: int) -> str:
        return self.data(number).decode(errors="replace")

    def messages(self, number: int) -> list[Message]:
        return [Message(data) for data in self._sized[number]]


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise ValueError("a number is cut short, or too long")


class Call:
    """This is one call of the client's. Either side may send any number of messages."""

    def __init__(self, server: Server, stream: int, headers: list[tuple[bytes, bytes]]) -> None:
        self._server, self.stream, self._headers = server, stream, headers
        self.incoming = asyncio.StreamReader()
        self._sending = asyncio.Lock()

    def header(self, name: str) -> list[str]:
        wanted = name.encode()
        return [value.decode(errors="replace") for key, value in self._headers if key == wanted]

    async def receive(self) -> Message:
        prefix = await self.incoming.readexactly(_PREFIX_SIZE)
        return Message(await self.incoming.readexactly(int.from_bytes(prefix[1:])))

    async def send(self, *messages: Mapping[int, int | bytes]) -> None:
        data = b"".join(len(body).to_bytes(_PREFIX_SIZE) + body for body in map(encode, messages))
        async with self._sending:
            await self._server.send(self.stream, data)


Method = Callable[[Call], Awaitable[None]]


class Server:
    def __init__(self, streams: Streams, methods: Mapping[str, Method]) -> None:
        """`methods` are named by their paths. A call of any other is answered as unimplemented."""
        self._reader, self._writer = streams
        self._methods = methods
        self._http = H2Connection(H2Configuration(False, validate_inbound_headers=False))
        self._calls: dict[int, tuple[Call, asyncio.Task[None]]] = {}
        self._window_moved = asyncio.Event()
        self._failure: Exception | None = None

    async def serve(self) -> None:
        """Serve until the connection ends. An error of a method ends it, and is raised here."""
        try:
            with suppress(OSError):
                self._http.initiate_connection()
                self._flush()
                while data := await self._reader.read(_READ_SIZE):
                    self._feed(data)
        finally:
            self._writer.transport.abort()
            await cancel_all([task for _, task in self._calls.values()])
        if self._failure:
            raise self._failure

    def _feed(self, data: bytes) -> None:
        for event in self._http.receive_data(data):
            if isinstance(event, events.RequestReceived):
                call = Call(self, event.stream_id, list(event.headers))
                self._calls[call.stream] = call, asyncio.create_task(self._answer(call))
            elif isinstance(event, events.DataReceived):
                self._http.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                if event.stream_id in self._calls:
                    self._calls[event.stream_id][0].incoming.feed_data(event.data)
            elif isinstance(event, events.StreamReset) and event.stream_id in self._calls:
                self._calls[event.stream_id][1].cancel()
            elif isinstance(event, events.WindowUpdated | events.RemoteSettingsChanged):
                self._window_moved.set()
        self._flush()

    async def _answer(self, call: Call) -> None:
        method = self._methods.get("".join(call.header(":path")))
        try:
            headers = [(":status", "200"), ("content-type", "application/grpc")]
            self._http.send_headers(call.stream, headers)
            if method:
                await method(call)
            status = [("grpc-status", _OK if method else _UNIMPLEMENTED)]
            self._http.send_headers(call.stream, status, end_stream=True)
            self._flush()
        except (ProtocolError, ConnectionError):
            pass  # The client has left, and the reply to its build says why.
        except Exception as error:
            self._failure = self._failure or error
            self._writer.transport.abort()
        finally:
            del self._calls[call.stream]

    async def send(self, stream: int, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            window = self._http.local_flow_control_window(stream)
            if size := min(max(window, 0), self._http.max_outbound_frame_size, len(rest)):
                self._http.send_data(stream, bytes(rest[:size]))
                rest = rest[size:]
            else:
                self._flush()
                self._window_moved.clear()
                await self._window_moved.wait()
        self._flush()
        await self._writer.drain()

    def _flush(self) -> None:
        if (data := self._http.data_to_send()) and not self._writer.is_closing():
            self._writer.write(data)
