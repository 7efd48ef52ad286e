"""Listening on one side of the channel, and relaying each connection to the other."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import closing, suppress
from typing import Any

from .._core.errors import SandboxError
from .._core.events import log
from .._core.forks import keep_from_forks
from .._core.tasks import TaskSet, cancel_all
from .._guest.framing import ProtocolError
from .admission import MAX_OUTBOUND, Clients
from .call import Call, Refused
from .channel import Channel
from .failures import translate
from .sockets import GuestSocket, HarnessSocket, splice

LOOPBACK = "127.0.0.1"
LOOPBACKS = (LOOPBACK, "::1")
_BACKLOG = 1024
# A wide window speeds up downloads. A sandbox cannot multiply it, as it opens no such connection.
_EXPOSED_WINDOW = 1024 * 1024
# How long a server gets to take what a client sent before it left.
_GRACE_AFTER_DISCONNECT = 30.0
_PAUSE_AFTER_FAILED_ACCEPT = 0.1


class Port:
    """A listening port and its connections."""

    number = 0

    def __init__(self) -> None:
        self._tasks = TaskSet()

    async def close(self) -> None:
        await cancel_all(self._tasks)


class Exposure(Port):
    """Forwards a loopback port of the harness, or a Unix socket, to one in the sandbox."""

    def __init__(
        self, target: int | str, channel: Callable[[], Awaitable[Channel]], path: str | None = None
    ) -> None:
        super().__init__()
        self._channel = channel
        hosts, port = ((target,), 0) if isinstance(target, str) else (LOOPBACKS, target)
        self._request = {"op": "connect", "hosts": hosts, "port": port, "keeps_awake": not path}
        try:
            self._listener = socket.create_server(
                path or (LOOPBACK, 0),
                family=socket.AF_UNIX if path else socket.AF_INET,
                backlog=_BACKLOG,
            )
        except OSError as error:
            raise SandboxError(
                f"No port could be opened on the harness: {error.strerror}. "
                "Close some endpoints, or raise `ulimit -n`."
            ) from None
        self._listener.setblocking(False)
        keep_from_forks(self._listener.fileno())
        self.number = 0 if path else self._listener.getsockname()[1]
        self._loop = asyncio.get_running_loop()
        self._resume: asyncio.TimerHandle | None = None
        self._watch()

    def _watch(self) -> None:
        self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        try:
            client = HarnessSocket(self._listener.accept()[0])
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:
            log.warning("Port %d cannot accept a connection: %s", self.number, error.strerror)
            self._loop.remove_reader(self._listener)
            self._resume = self._loop.call_later(10 * _PAUSE_AFTER_FAILED_ACCEPT, self._watch)
            return
        # A callback closes it, because a task that is cancelled at once never runs its `finally`.
        self._tasks.start(self._relay(client)).add_done_callback(lambda _: client.close())

    async def _relay(self, client: HarnessSocket) -> None:
        with suppress(OSError, SandboxError):
            channel = await self._channel()
            with closing(await GuestSocket.open(channel, self._request, _EXPOSED_WINDOW)) as server:
                await splice(server, client)

    async def close(self) -> None:
        if self._listener.fileno() >= 0:
            if self._resume:
                self._resume.cancel()
            self._loop.remove_reader(self._listener)
            self._listener.close()
        await super().close()


class Listener(Port):
    """Listens on the sandbox's loopback. `handler` serves each connection in the harness."""

    def __init__(
        self,
        handler: Callable[[GuestSocket], Coroutine[Any, Any, None]],
        number: int = 0,
        host: str = LOOPBACK,
        clients: Clients | None = None,
        is_proxy: bool = False,
        grace: float | None = None,
    ) -> None:
        """Without `clients` to keep their number down, those past MAX_OUTBOUND wait.

        `grace` is how long a handler may go on after its client has left.
        """
        super().__init__()
        self._handler, self.number, self._host, self._clients = handler, number, host, clients
        self._channel: Channel | None = None
        self._accepting: asyncio.Task[None] | None = None
        self._closed, self._is_proxy = False, is_proxy
        self._grace = _GRACE_AFTER_DISCONNECT if grace is None else grace

    async def listen(self, channel: Channel) -> None:
        """With a new guest, this takes the same number again."""
        try:
            answer = await self._call(channel, "listen").result()
        except Refused as refused:
            cause = translate(refused, channel, path=LOOPBACK, user=None)
            if self.number:
                raise SandboxError(
                    f"Port {self.number} could not be opened in sandbox {channel.name}: {cause}. "
                    "End what holds it, or choose another."
                ) from None
            raise SandboxError(
                f"No port could be opened in sandbox {channel.name}: {cause}. "
                "End some of its processes, or create a new one."
            ) from None
        number = answer.get("port")
        if type(number) is not int or not 0 < number < 65536:
            raise channel.reject(ProtocolError("an impossible port"))
        self.number, self._channel = number, channel
        if self._closed:
            return await self.close()
        self._accepting = self._tasks.start(self._accept_all(channel))
        return None

    def _request(self, operation: str) -> dict[str, Any]:
        return {"op": operation, "host": self._host, "port": self.number}

    def _call(self, channel: Channel, operation: str) -> Call:
        """What a sandbox's own lookups open and close must not keep it from idling out."""
        is_ours = self._host == LOOPBACK
        request = {
            **self._request(operation),
            "is_service": not is_ours,
            "is_proxy": self._is_proxy,
        }
        return channel.open(request, is_activity=is_ours)

    async def _accept_all(self, channel: Channel) -> None:
        slots = asyncio.Semaphore(MAX_OUTBOUND)
        with suppress(SandboxError):
            while await slots.acquire():
                try:
                    client = await GuestSocket.open(channel, self._request("accept"))
                except OSError:
                    slots.release()
                    await asyncio.sleep(_PAUSE_AFTER_FAILED_ACCEPT)
                else:
                    self._serve(client, slots)

    def _serve(self, client: GuestSocket, slots: asyncio.Semaphore) -> None:
        task = self._tasks.start(self._handler(client))
        watcher = self._tasks.start(_end_after_disconnect(client, task, self._grace))
        task.add_done_callback(lambda _: client.close())
        task.add_done_callback(lambda _: watcher.cancel())
        if self._clients:
            self._clients.admit(task)
            slots.release()
        else:
            task.add_done_callback(lambda _: slots.release())

    async def stop_listening(self) -> None:
        """Free the port. Its connections go on."""
        self._closed = True
        await cancel_all([self._accepting] if self._accepting else [])
        channel, self._channel = self._channel, None
        if channel:
            with suppress(SandboxError):
                call = self._call(channel, "unlisten")
                try:
                    await call.settle()
                finally:
                    call.cancel()

    async def drained(self) -> None:
        """Wait until its connections have ended."""
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def close(self) -> None:
        self._closed = True
        await super().close()
        await self.stop_listening()


async def _end_after_disconnect(
    client: GuestSocket, serving: asyncio.Task[None], grace: float
) -> None:
    await client.wait_broken()
    await asyncio.sleep(grace)
    serving.cancel()


async def relay_to_harness(port: int, client: GuestSocket) -> None:
    for address in LOOPBACKS:
        try:
            server = await HarnessSocket.dial(address, port)
        except OSError:
            continue
        with closing(server):
            return await splice(client, server)
    return None
