"""Servers that a test starts for itself."""

import asyncio
import functools
import http.server
import threading
from contextlib import asynccontextmanager, contextmanager, suppress

from .specs import DEBIAN


@asynccontextmanager
async def serving(handler, host="127.0.0.1"):
    """Runs `handler(reader, writer)` for each connection on loopback, and yields the port."""
    tasks = set()

    async def serve(reader, writer):
        tasks.add(asyncio.current_task())
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            await handler(reader, writer)
            writer.close()
            await writer.wait_closed()
        writer.transport.abort()

    server = await asyncio.start_server(serve, host, 0, backlog=1024)
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        server.close()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks)
        await asyncio.sleep(0)


async def echo(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)
        await writer.drain()


@asynccontextmanager
async def connected(endpoint):
    reader, writer = await asyncio.open_connection(endpoint.host, endpoint.port)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()
        await asyncio.sleep(0)


class _Files(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        answer = (
            f"{len(body)} {self.headers['Host']} {self.headers['Proxy-Authorization']}".encode()
        )
        self.send_response(200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, *args):
        pass


class _Server(http.server.ThreadingHTTPServer):
    daemon_threads = False

    def handle_error(self, request, client_address):
        pass


@contextmanager
def serving_files(folder, tls=None):
    with _Server(("127.0.0.1", 0), functools.partial(_Files, directory=folder)) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
            thread.join()


_OUTSIDE = """
import select, socket, sys
tcp, udp = socket.create_server((sys.argv[1], 0)), socket.socket(type=socket.SOCK_DGRAM)
udp.bind((sys.argv[1], 53))
print(tcp.getsockname()[1], flush=True)
while True:
    if tcp in select.select([tcp, udp], [], [])[0]:
        tcp.accept()[0].close()
        print("tcp", flush=True)
    else:
        query, sender = udp.recvfrom(512)
        print("udp", flush=True)
        record = bytes.fromhex("c00c 0001 0001 00000000 0004 7f000009")
        header = query[:2] + bytes.fromhex("8180 0001 0001 0000 0000")
        udp.sendto(header + query[12:] + record, sender)
"""
_TRY_ALL = """
import socket, sys
host, port = sys.argv[1], int(sys.argv[2])
def udp():
    s = socket.socket(type=socket.SOCK_DGRAM)
    s.settimeout(1)
    s.sendto(bytes(12), (host, 53))
    s.recv(99)
for name, attempt in {"tcp": lambda: socket.create_connection((host, port), 1), "udp": udp}.items():
    try:
        attempt()
        print(name)
    except OSError:
        pass
"""


class Outside:
    """A container beyond the sandboxes' network, with a TCP port and a DNS server."""

    def __init__(self, engine):
        (network,) = (n for n in engine.api.networks(["anyruntime"]) if n["Name"] == "anyruntime")
        self.address = network["IPAM"]["Config"][0]["Gateway"]
        self._container = engine.containers.run(
            DEBIAN, ["python3", "-c", _OUTSIDE, self.address], network_mode="host", detach=True
        )

    def lines(self):
        return self._container.logs().decode().split()

    async def reached_from(self, rt):
        """The protocols by which a root process that ignores the proxy gets through."""
        return (await self.reached_from_each([rt]))[0]

    async def reached_from_each(self, runtimes):
        port, *before = self.lines()
        argv = ["python3", "-c", _TRY_ALL, self.address, port]
        results = await asyncio.gather(*(rt.run(argv, check=True) for rt in runtimes))
        reached = [result.stdout.split() for result in results]
        assert any(reached) or self.lines()[1:] == before, "it arrived, though no answer came"
        return reached

    def remove(self):
        self._container.remove(force=True)
