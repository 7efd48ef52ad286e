"""A tool server in one sandbox, a scripted agent in another, and a grade. Neither has a network.

Run it as: python examples/harness.py [IMAGE]
"""

import asyncio
import random
import sys
from pathlib import Path

import anyruntime as ar

TOOLS = Path(__file__).with_name("tool_server")
AGENT = """
# /// script
# dependencies = ["mcp>=2.3,<3"]
# ///
import asyncio, pathlib, sys
from mcp import Client

async def main():
    low, high = 0, 999
    async with Client(sys.argv[1]) as tools:
        while True:
            number = (low + high) // 2
            hint = (await tools.call_tool("guess", {"number": number})).content[0].text
            if hint == "right":
                return pathlib.Path("answer").write_text(str(number))
            low, high = (number + 1, high) if hint == "higher" else (low, number - 1)

asyncio.run(main())
"""


async def rollout(image):
    combination = str(random.randrange(1000))
    config = ar.DockerConfig(image=image, network="none", user="nobody", workdir="/task")
    async with (
        ar.create(config) as tools,
        ar.create(config) as agent,
        ar.mcp.serve(
            tools, TOOLS, ["vault-tools", "{port}"], env={"COMBINATION": combination}
        ) as server,
    ):
        result = await ar.scripts.run_script(
            agent, AGENT, [await server.url_for(agent)], timeout=120
        )
        return float(result.ok and await agent.read_text("answer") == combination)


if __name__ == "__main__":
    image = sys.argv[1] if len(sys.argv) > 1 else "python:3.12-slim"
    print("reward:", asyncio.run(rollout(image)))
