"""The HTTP server behind a `reach_url` endpoint. It runs in the harness.

It serves the connections that the guest accepts, so the harness's host has no port for it.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import cast

import h11
import httpx

from .._core.tasks import as_tasks
from .admission import Clients, OutboundSlots
from .origin import Origin, OriginConnection, UpgradedSocket
from .peer import MAX_HEAD, Peer
from .rewriting import NotForwarded, Outgoing, incoming, outgoing
from .sockets import GuestSocket, splice

_log = logging.getLogger("anyruntime.network")

# Many servers hang up after 5 s, and a request that crossed that would be lost.
_KEEP_ALIVE = 4.0
_MAX_LOGGED_FAILURES = 20


class _ClientLeft(Exception):
    """It is no OSError, which would pass for the origin's."""


async def _body_of(client: Peer) -> AsyncGenerator[bytes]:
    try:
        if client.http.they_are_waiting_for_100_continue:
            go_on = h11.InformationalResponse(status_code=100, reason=b"Continue", headers=[])
            await client.send(go_on)
        while isinstance(event := await client.receive(), h11.Data):
            yield bytes(event.data)
    except OSError:
        raise _ClientLeft from None


class ReverseProxy:
    """`clients` and `slots` are the sandbox's, so more endpoints give it no more connections."""

    def __init__(self, origin: Origin, clients: Clients, slots: OutboundSlots) -> None:
        self._origin, self._clients, self._slots = origin, clients, slots
        self._logged: set[str] = set()

    async def serve(self, socket: GuestSocket) -> None:
        """An error in the middle of an answer resets the client, so that it sees no false end."""
        client = Peer(socket, h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD))
        with suppress(OSError, _ClientLeft, h11.ProtocolError, httpx.TransportError):
            try:
                while head := await self._next_request(client):
                    await self._burst(client, socket, head)
            except NotForwarded as refusal:
                self._note(refusal)
                await client.refuse(refusal.status, str(refusal))
            except h11.RemoteProtocolError as error:
                await client.refuse(error.error_status_hint, "The request is not valid HTTP/1.1")
            if client.http.our_state is not h11.SWITCHED_PROTOCOL:
                await client.hang_up()

    async def _next_request(self, client: Peer) -> Outgoing | None:
        """None if the client has no more to ask, or if its connection can carry no more."""
        states = set(client.http.states.values())
        if states == {h11.DONE}:
            client.http.start_next_cycle()
        elif states != {h11.IDLE}:
            return None
        head = await client.receive()
        return outgoing(head, self._origin.to) if isinstance(head, h11.Request) else None

    async def _burst(self, client: Peer, socket: GuestSocket, head: Outgoing | None) -> None:
        """Forward requests on one connection while they follow closely. An idle client has none."""
        async with (
            self._slots.take(self._origin.to.origin),
            aclosing(self._origin.connection()) as server,
        ):
            while head:
                with self._clients.served():
                    if not await self._forward(client, socket, server, head):
                        return
                try:
                    async with asyncio.timeout(_KEEP_ALIVE):
                        head = await self._next_request(client)
                except TimeoutError:
                    return

    async def _forward(
        self, client: Peer, socket: GuestSocket, server: OriginConnection, head: Outgoing
    ) -> bool:
        """Returns whether `server` may carry another request."""
        if not head.has_body:
            await client.receive()  # It is the request's end.
            return await self._answer(client, socket, server, head)
        async with (
            aclosing(_body_of(client)) as body,
            as_tasks(server.send_body(body, head.is_chunked)) as (sending,),
            as_tasks(self._answer(client, socket, server, head, sending)) as (answering,),
        ):
            await asyncio.wait([sending, answering], return_when=asyncio.FIRST_COMPLETED)
            if not answering.done():
                sending.result()
            await answering
        # A server that ignores a body reads it as a request, which could swallow the next one's
        # head and quote it, key and all.
        return False

    async def _answer(
        self,
        client: Peer,
        socket: GuestSocket,
        server: OriginConnection,
        head: Outgoing,
        sending: asyncio.Task[None] | None = None,
    ) -> bool:
        async with server.send(head) as response:
            # After a refusal the rest of a body is dropped, and the client's connection with it.
            is_last = client.http.their_state is h11.SEND_BODY and not response.is_success
            await client.send(answer := incoming(response, self._origin.to, is_last))
            if isinstance(answer, h11.InformationalResponse):
                upgraded = UpgradedSocket(response)
                await upgraded.write(client.http.trailing_data[0])
                await splice(socket, upgraded)
                return False
            # `aiter_raw` would close the connection, on which an accepted body may be on its way.
            async for data in cast(httpx.AsyncByteStream, response.stream):
                await client.send(h11.Data(data))
            if sending and not is_last:
                await sending
            await client.send(h11.EndOfMessage())
        return True

    def _note(self, failure: NotForwarded) -> None:
        """Each cause is logged once, as the sandbox decides how often it happens."""
        is_new = str(failure) not in self._logged and len(self._logged) < _MAX_LOGGED_FAILURES
        if failure.status == httpx.codes.BAD_GATEWAY and is_new:
            self._logged.add(str(failure))
            _log.warning("A request to %s failed. %s.", self._origin.to.origin, failure)
