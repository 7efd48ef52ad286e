"""One end of an HTTP/1.1 connection that the harness serves or has dialled."""

from __future__ import annotations

from contextlib import suppress

import h11

from .sockets import Socket

MAX_HEAD = 128 * 1024


class Peer:
    def __init__(self, socket: Socket, http: h11.Connection) -> None:
        self.socket, self.http = socket, http

    async def receive(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self.socket.read())
        return event

    async def send(self, event: h11.Event) -> None:
        if data := self.http.send(event):
            await self.socket.write(data)

    async def send_body_of(self, source: Peer) -> None:
        while isinstance(event := await source.receive(), h11.Data):
            await self.send(event)
        takes_trailers = self.http.their_http_version != b"1.0"
        is_end = isinstance(event, h11.EndOfMessage) and takes_trailers
        await self.send(event if is_end else h11.EndOfMessage())  # type: ignore[arg-type]

    async def refuse(self, status: int, reason: str) -> None:
        """The reason is in the status line too, which is all that a CONNECT client shows."""
        body = f"{reason}.\n".encode()
        headers = [("Content-Length", str(len(body))), ("Connection", "close")]
        await self.send(h11.Response(status_code=status, reason=reason.encode(), headers=headers))
        with suppress(h11.LocalProtocolError):  # An answer to HEAD has no body.
            await self.send(h11.Data(data=body))

    async def hang_up(self) -> None:
        """End our half, and wait for the peer to end its own."""
        await self.socket.write_end()
        while await self.socket.read():  # Closing on unread input would reset the answer away.
            pass
        await self.socket.wait_closed()
