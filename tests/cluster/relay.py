"""A TCP relay before the API server, whose connections can be cut."""

import asyncio
from contextlib import suppress


class Relay:
    def __init__(self, choose=lambda: 6443):
        """`choose` gives the port of the loopback that each new connection leads to."""
        self._choose = choose
        self._writers, self._tasks = [], []

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"https://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()
        await asyncio.gather(*self._tasks)

    def cut(self):
        for writer in self._writers:
            writer.transport.abort()

    async def _serve(self, reader, writer):
        self._tasks.append(asyncio.current_task())
        far_reader, far_writer = await self._open(reader, writer)
        self._writers += [writer, far_writer]
        await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))

    async def _open(self, reader, writer):
        return await asyncio.open_connection("127.0.0.1", self._choose())


class Proxy(Relay):
    """An HTTP proxy whose every tunnel leads to the API server. `asked` has each request."""

    def __init__(self, status=200):
        super().__init__()
        self._status, self.asked = status, []

    async def _open(self, reader, writer):
        self.asked.append((await reader.readuntil(b"\r\n\r\n")).decode())
        writer.write(b"HTTP/1.1 %d Proxy\r\n\r\n" % self._status)
        return await super()._open(reader, writer)


async def _copy(reader, writer):
    with suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()
    writer.close()
