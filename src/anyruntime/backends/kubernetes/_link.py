"""An exec's WebSocket as a Link. Each message begins with the number of its stream."""

from __future__ import annotations

import json
import socket
from contextlib import suppress

import aiohttp

from .. import MessageLink
from ..utils import keep_from_forks

_STDIN, _STDOUT, _STDERR, _STATUS = b"\0", b"\1", b"\2", b"\3"
_LARGEST_MESSAGE = 256 * 1024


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
