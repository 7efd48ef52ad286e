"""An MCP server to install in sandboxes. It serves HTTP if it is given a port."""

import os
import subprocess
import sys

import anyio
from mcp.server import MCPServer

server = MCPServer("toolbox")


@server.tool()
def shell(script: str) -> str:
    return subprocess.run(["sh", "-c", script], stdout=subprocess.PIPE, text=True).stdout


@server.tool()
def repeat(text: str, times: int) -> str:
    return text * times


@server.tool()
async def hang() -> str:
    print("hanging", file=sys.stderr, flush=True)
    await anyio.sleep_forever()


@server.tool()
def crash() -> str:
    print("last words", file=sys.stderr, flush=True)
    os._exit(9)


def main():
    print("Welcome to the toolbox!\n{not: json}", flush=True)
    if sys.argv[1:]:
        server.run("streamable-http", port=int(sys.argv[1]))
    else:
        server.run()
