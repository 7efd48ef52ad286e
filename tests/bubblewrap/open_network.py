"""Prints what a sandbox reaches. It runs in a network namespace that the test has made."""

import asyncio
import json
import socket
import sys

import anyruntime as ar

HOST, ARCHIVE = sys.argv[1:]
DIAL = """
import socket, sys
try:
    print(socket.create_connection((sys.argv[1], int(sys.argv[2])), 2).recv(9).decode())
except OSError:
    pass
"""


async def main():
    def greet(reader, writer):
        writer.write(b"hello")
        writer.close()

    server = await asyncio.start_server(greet, "0.0.0.0", 0, family=socket.AF_INET)
    port = str(server.sockets[0].getsockname()[1])

    async def reached():
        hosts = (HOST, "server.test", "127.0.0.1", "10.0.2.2", "10.0.2.3")
        answers = await asyncio.gather(*(rt.run(["python3", "-c", DIAL, h, port]) for h in hosts))
        return [host for host, said in zip(hosts, answers, strict=True) if said.stdout == "hello\n"]

    async with ar.create("bubblewrap", image=ARCHIVE) as rt:
        seen = [await reached()]
        for policy in ("none", "open"):
            await rt.set_network(policy)
            seen.append(await reached())
    print(json.dumps(seen))


asyncio.run(main())
