"""A TCP relay before an API server or an engine, whose connections can be cut."""

import asyncio
from contextlib import suppress

from anyruntime._engine.endpoint import find_endpoint


class Relay:
    scheme = "https"

    def __init__(self, choose=lambda: 6443):
        """`choose` gives the port of the loopback that each new connection leads to."""
        self._choose = choose
        self._writers, self._silenced, self._tasks = set(), set(), []
        self.is_down = False
        """Whether new connections are ended at once."""

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"{self.scheme}://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.is_down = True
        self.cut()
        await asyncio.gather(*self._tasks)

    def cut(self):
        for writer in self._writers:
            writer.transport.abort()

    def silence(self):
        """Drop all that the open connections send, and tell neither end if the other leaves."""
        self._silenced |= self._writers

    async def _serve(self, reader, writer):
        self._tasks.append(asyncio.current_task())
        self._writers.add(writer)
        try:
            far_reader, far_writer = await self._open(reader, writer)
        except OSError:
            writer.transport.abort()
            return
        self._writers.add(far_writer)
        if self.is_down:
            writer.transport.abort()
        await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))
        for each in (writer, far_writer):
            each.close()

    async def _open(self, reader, writer):
        return await asyncio.open_connection("127.0.0.1", self._choose())

    async def _copy(self, reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                if writer not in self._silenced and not writer.is_closing():
                    writer.write(data)
                    await writer.drain()
        if writer not in self._silenced:
            writer.close()


class EngineRelay(Relay):
    """It makes the Docker engine of the tests a remote one."""

    scheme = "tcp"

    async def _open(self, reader, writer):
        return await find_endpoint().dial()


class Proxy(Relay):
    """An HTTP proxy whose every tunnel leads to the API server. `asked` has each request."""

    def __init__(self, status=200):
        super().__init__()
        self._status, self.asked = status, []

    async def _open(self, reader, writer):
        self.asked.append((await reader.readuntil(b"\r\n\r\n")).decode())
        writer.write(b"HTTP/1.1 %d Proxy\r\n\r\n" % self._status)
        return await super()._open(reader, writer)
