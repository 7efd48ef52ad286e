"""The task's tools. The combination comes from the environment, which the agent cannot see."""

import os
import sys

from mcp.server import MCPServer

server = MCPServer("vault")


@server.tool()
def guess(number: int) -> str:
    """Say whether the combination is higher or lower than this number, or right."""
    combination = int(os.environ["COMBINATION"])
    return "right" if number == combination else "higher" if number < combination else "lower"


def main():
    server.run("streamable-http", port=int(sys.argv[1]))
