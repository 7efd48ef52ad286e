"""The wire format, shared by both ends and free of I/O.

A call is one stream. The harness opens it, and the guest ends it with exactly one RESULT or ERROR.
In between, bytes flow on its substreams, and a sender never has more in flight on one than the
receiver has granted. Stream 0 carries HELLO, GOODBYE and RECEIVED alone.
"""

from __future__ import annotations

from _struct import Struct

if __package__ == "guest":  # It has this name in a sandbox, where messages can be trusted.
    from .accelerated import dumps, loads
else:
    from json import dumps, loads  # type: ignore[assignment]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterator, TypeAlias

Message: TypeAlias = "dict[str, Any]"

HELLO, GOODBYE, OPEN, STARTED, DATA, END, CREDIT, CANCEL, RESULT, ERROR = range(1, 11)
# On a resumable stream, this says how many bytes have come, which the other end may then forget.
RECEIVED = 11

# These are the substreams. A file travels on STDIN into the sandbox and on STDOUT out of it.
STDIN, STDOUT, STDERR, SCRIPT = range(4)
# On this descriptor a command finds a script that is too long to be an argument, and the shell of
# a session can write to the guest.
SCRIPT_FD = 9

CHUNK = 128 * 1024
# A larger read would have the C library map and unmap its buffer, however little then comes.
LARGEST_READ = 2 * CHUNK
# Each substream starts with this much credit, so that a small call needs one round trip.
INITIAL_CREDIT = 256 * 1024
# A receiver that consumes at once widens its window to this.
BULK_WINDOW = 4 * 1024 * 1024
# A full pipe can hold this much. It is sent without credit when a command exits.
EXIT_ALLOWANCE = 1024 * 1024

# Each end of a resumable stream confirms what it has received in steps of this size, and holds
# its bulk data back while the other has yet to confirm a whole buffer.
CONFIRM_EVERY = 256 * 1024
REPLAY_BUFFER = 4 * 1024 * 1024
# The nth harness that connects to a guest numbers its streams from n times this.
STREAMS_OF_A_HARNESS = 2**32

MAX_GUEST_FRAME = EXIT_ALLOWANCE
MAX_HARNESS_FRAME = 64 * 1024 * 1024
MAX_GUEST_MESSAGE = 64 * 1024

# The guest exits with one of these codes. Any other means that it was killed.
EXIT_CODES = {"crash": 1, "host_gone": 64, "lifetime": 65, "idle": 66}

# A root guest keeps its door here, with a link to the Python that a backend runs to reach it.
DOOR_FOLDER = "/dev/.anyruntime-door"
DOOR_PYTHON = DOOR_FOLDER + "/python3"

_HEADER = Struct(">QBBI")
_AMOUNT = Struct(">I")


class ProtocolError(Exception):
    """The other end broke the rules of the channel."""


def door_address(uid: int, sandbox: str) -> bytes:
    """Only root can enter its folder. A guest that is not root has no other users to keep out."""
    return (f"\0{sandbox}-door" if uid else f"{DOOR_FOLDER}/socket").encode()


def frame(stream: int, kind: int, substream: int = 0, payload: bytes | memoryview = b"") -> bytes:
    return _HEADER.pack(stream, kind, substream, len(payload)) + payload


def data_header(stream: int, substream: int, size: int) -> bytes:
    return _HEADER.pack(stream, DATA, substream, size)


def message_frame(stream: int, kind: int, message: Message) -> bytes:
    return frame(stream, kind, 0, dumps(message).encode())


def credit_frame(stream: int, substream: int, amount: int) -> bytes:
    return frame(stream, CREDIT, substream, _AMOUNT.pack(amount))


def received_frame(count: int) -> bytes:
    return frame(0, RECEIVED, 0, count.to_bytes(8, "big"))


def parse_message(payload: bytes | memoryview, limit: int = MAX_GUEST_MESSAGE) -> Message:
    if len(payload) > limit:
        raise ProtocolError(f"a message of {len(payload)} bytes")
    try:
        message = loads(str(payload, "utf-8"))
    except (ValueError, RecursionError):
        raise ProtocolError("a message that is not JSON") from None
    if not isinstance(message, dict):
        raise ProtocolError("a message that is not an object")
    return message


def parse_credit(payload: bytes | memoryview) -> int:
    if len(payload) != _AMOUNT.size:
        raise ProtocolError("a malformed credit")
    return int.from_bytes(payload, "big")


def field(message: Message, name: str, kind: type) -> Any:
    value = message.get(name)
    if type(value) is not kind:
        raise ProtocolError(f"a message without a valid {name}")
    return value


class Decoder:
    """Cuts a byte stream into frames. A bad header is refused before its payload is awaited.

    A DATA frame is passed on in pieces as they arrive, so that bulk data is never copied here.
    """

    def __init__(self, max_payload: int) -> None:
        self._max_payload = max_payload
        self._buffer = bytearray()
        self._header: tuple[int, int, int] | None = None
        self._missing = _HEADER.size

    def feed(self, data: bytes | memoryview) -> Iterator[tuple[int, int, int, memoryview]]:
        """Yield the stream, kind, substream and payload of each frame or piece that is now here."""
        rest = memoryview(data)
        while rest or not self._missing:
            part, rest = rest[: self._missing], rest[self._missing :]
            self._missing -= len(part)
            header = self._header
            if (self._missing or self._buffer) and not (header and header[1] == DATA):
                self._buffer += part
                if self._missing:
                    return
                part, self._buffer = memoryview(self._buffer), bytearray()
            if header is None:
                self._begin(*_HEADER.unpack(part))
                continue
            if not self._missing:
                self._header, self._missing = None, _HEADER.size
            yield (*header, part)

    def _begin(self, stream: int, kind: int, substream: int, size: int) -> None:
        if not HELLO <= kind <= RECEIVED or substream > SCRIPT:
            raise ProtocolError("bytes that are not a frame")
        if size > self._max_payload:
            raise ProtocolError(f"an oversized frame of {size} bytes")
        self._header, self._missing = (stream, kind, substream), size


class Replay:
    """What one end has sent and the other has not confirmed, to send again after a cut."""

    def __init__(self, start: int = 0) -> None:
        self.start = start
        """The count of bytes that were sent before the first of `data`."""
        self.data = bytearray()

    @property
    def end(self) -> int:
        return self.start + len(self.data)

    @property
    def is_full(self) -> bool:
        return len(self.data) > REPLAY_BUFFER

    def confirm(self, count: int) -> None:
        """Forget the first `count` bytes of the stream. A count may come late, or twice."""
        if count > self.end:
            raise ProtocolError("a receipt for more than was sent")
        if count > self.start:
            del self.data[: count - self.start]
            self.start = count


class Window:
    """The receiving side of one substream's flow control."""

    def __init__(self, size: int = INITIAL_CREDIT) -> None:
        self._granted = INITIAL_CREDIT
        self._widening = size - INITIAL_CREDIT
        self._consumed = 0
        self._batch = CHUNK

    def receive(self, size: int, allowance: int = 0) -> None:
        self._granted -= size
        if self._granted < -allowance:
            raise ProtocolError("more data than it had credit for")

    def consume(self, size: int, hurry: bool = False) -> int:
        """Return the credit to grant now: 0 until enough has built up to be worth a frame.

        That is a quarter of a wide window, and with `hurry` no more than a chunk.
        """
        self._consumed += size
        if self._consumed < (CHUNK if hurry else self._batch):
            return 0
        self._batch = max(self._batch, self._widening // 4)
        credit = self._consumed + self._widening
        self._consumed = self._widening = 0
        self._granted += credit
        return credit
