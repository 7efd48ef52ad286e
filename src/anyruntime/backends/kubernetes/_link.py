"""An exec's WebSocket as a Link. Each message begins with the number of its stream."""

from __future__ import annotations

import asyncio
import json
import socket
from contextlib import suppress

import aiohttp

from ..._channel.link import Link
from ..._core.forks import keep_from_forks
from ..._core.tasks import mark_retrieved

_STDIN, _STDOUT, _STDERR, _STATUS = b"\0", b"\1", b"\2", b"\3"
_LARGEST_MESSAGE = 256 * 1024
_KEPT_DIAGNOSTICS = 4096


class ExecLink(Link):
    def __init__(self, websocket: aiohttp.ClientWebSocketResponse) -> None:
        self._websocket, self._socket = websocket, websocket.get_extra_info("socket")
        self._queued, self._stderr, self._status = bytearray(), b"", b""
        self._has_data, self._has_room = asyncio.Event(), asyncio.Event()
        self._is_closed = self._has_ended = False
        if self._socket:
            keep_from_forks(self._socket.fileno())
        self.sending = asyncio.create_task(self._send_all())
        self.sending.add_done_callback(mark_retrieved)

    @property
    def exit_code(self) -> int | None:
        """None if the stream ended without the cluster saying that its program had."""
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

    async def _send_all(self) -> None:
        try:
            while await self._has_data.wait() and not self._is_closed:
                piece = self._queued[:_LARGEST_MESSAGE]
                del self._queued[:_LARGEST_MESSAGE]
                if not self._queued:
                    self._has_data.clear()
                self._has_room.set()
                with suppress(aiohttp.ClientError, OSError):  # The reader has the rest to tell.
                    await self._websocket.send_bytes(_STDIN + piece)
        finally:
            self.close()
            await self._websocket.close()

    async def read(self) -> bytes:
        with suppress(aiohttp.ClientError, OSError):
            while (message := await self._websocket.receive()).type is aiohttp.WSMsgType.BINARY:
                stream, data = message.data[:1], bytes(message.data[1:])
                if stream == _STDOUT and data:
                    return data
                if stream == _STDERR:
                    self._stderr = (self._stderr + data)[-_KEPT_DIAGNOSTICS:]
                elif stream == _STATUS and data:
                    self._status = data
        self._has_ended = True
        return b""

    def write(self, data: bytes) -> None:
        if not self._is_closed:
            self._queued += data
            self._has_data.set()

    async def drain(self) -> None:
        while len(self._queued) > _LARGEST_MESSAGE:
            self._has_room.clear()
            await self._has_room.wait()

    def close(self) -> None:
        if self._socket and not self._is_closed:
            with suppress(OSError):  # A closing handshake would wait for a server that is gone.
                self._socket.shutdown(socket.SHUT_RDWR)
        self._is_closed = True
        self._queued.clear()
        self._has_data.set()
        self._has_room.set()

    def diagnostics(self) -> str:
        return self._stderr.decode(errors="replace")
