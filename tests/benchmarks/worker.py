"""One contestant's process. For each line of JSON on stdin, it answers with a sample.

A line of `null` ends the workloads that are under way. So does the end of stdin, which is how the
sandboxes go when the benchmark is interrupted.
"""

import asyncio
import importlib
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, aclosing
from functools import partial

from . import workloads


async def serve(contestant, image, answers):
    # A thread for each sandbox of a blocking library, and one for stdin.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(workloads.SANDBOXES + 1))
    under_way = {}

    async def answer(value):
        if hasattr(contestant, "removals"):  # They would slow the next contestant.
            await contestant.removals()
        print(json.dumps(value), file=answers, flush=True)

    async with AsyncExitStack() as stack:
        while line := await asyncio.to_thread(sys.stdin.readline):
            if not (request := json.loads(line)):
                await stack.aclose()
                under_way.clear()
                await answer(None)
                continue
            if line not in under_way:
                sandbox = partial(contestant.sandbox, **{"image": image, **request["sandbox"]})
                samples = getattr(workloads, request["workload"])(sandbox, **request["arguments"])
                under_way[line] = await stack.enter_async_context(aclosing(samples))
            await answer(await anext(under_way[line]))


if __name__ == "__main__":
    module, image = sys.argv[1:]
    with open(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # What a library prints is no answer.
        contestant = importlib.import_module(f".contestants.{module}", __package__)
        asyncio.run(serve(contestant, image, answers))
