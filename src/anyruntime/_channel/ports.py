"""Listening on one side of the channel, and relaying each connection to the other."""

from __future__ import annotations

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import closing, suppress
from typing import Any

from .._core.errors import SandboxError
from .._core.forks import keep_from_forks
from .._core.tasks import cancel_all
from .._guest.framing import ProtocolError
from .call import Refused
from .channel import Channel
from .failures import translate
from .sockets import GuestSocket, HostSocket, splice

LOOPBACK = "127.0.0.1"
LOOPBACKS = (LOOPBACK, "::1")
_BACKLOG = 1024
# Each takes one of the harness's descriptors, so a sandbox may have only so many. The rest wait.
MAX_OUTBOUND = 256
_PAUSE_AFTER_FAILED_ACCEPT = 0.1

_log = logging.getLogger("anyruntime")


class Port:
    """A listening port and its connections."""

    number = 0

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def _run(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self) -> None:
        await cancel_all(list(self._tasks))


class Exposure(Port):
    """On the harness's loopback, and leads to the sandbox's. Or, between two paths of sockets."""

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
            client = HostSocket(self._listener.accept()[0])
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:
            _log.warning("Port %d cannot accept a connection: %s", self.number, error.strerror)
            self._loop.remove_reader(self._listener)
            self._resume = self._loop.call_later(10 * _PAUSE_AFTER_FAILED_ACCEPT, self._watch)
            return
        # In a callback, because a task that is cancelled at once never runs its `finally`.
        self._run(self._relay(client)).add_done_callback(lambda _: client.close())

    async def _relay(self, client: HostSocket) -> None:
        with suppress(OSError, SandboxError):
            channel = await self._channel()
            with closing(await GuestSocket.open(channel, self._request)) as server:
                await splice(server, client)

    async def close(self) -> None:
        if self._listener.fileno() >= 0:
            if self._resume:
                self._resume.cancel()
            self._loop.remove_reader(self._listener)
            self._listener.close()
        await super().close()


class Listener(Port):
    """On the sandbox's loopback. `handler` serves each connection, from the harness."""

    def __init__(
        self, handler: Callable[[GuestSocket], Coroutine[Any, Any, None]], number: int = 0
    ) -> None:
        super().__init__()
        self._handler, self.number = handler, number
        self._channel: Channel | None = None
        self._closed = False

    async def listen(self, channel: Channel) -> None:
        """With a new guest, this takes the same number again."""
        try:
            answer = await channel.open({"op": "listen", "port": self.number}).result()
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
        self._run(self._accept_all(channel))
        return None

    async def _accept_all(self, channel: Channel) -> None:
        slots = asyncio.Semaphore(MAX_OUTBOUND)
        with suppress(SandboxError):
            while await slots.acquire():
                try:
                    client = await GuestSocket.open(channel, {"op": "accept", "port": self.number})
                except OSError:
                    slots.release()
                    await asyncio.sleep(_PAUSE_AFTER_FAILED_ACCEPT)
                else:
                    self._serve(client, slots)

    def _serve(self, client: GuestSocket, slots: asyncio.Semaphore) -> None:
        task = self._run(self._handler(client))
        task.add_done_callback(lambda _: client.close())
        task.add_done_callback(lambda _: slots.release())

    async def close(self) -> None:
        self._closed = True
        await super().close()
        channel, self._channel = self._channel, None
        if channel:
            with suppress(SandboxError):
                await channel.open({"op": "unlisten", "port": self.number}).settle()


async def relay_to_harness(port: int, client: GuestSocket) -> None:
    for address in LOOPBACKS:
        try:
            server = await HostSocket.dial(address, port)
        except OSError:
            continue
        with closing(server):
            return await splice(client, server)
    return None
