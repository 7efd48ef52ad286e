"""Runs every check of Inspect's in one sandbox, and prints each outcome as JSON."""

import asyncio
import json
import sys
import traceback

from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv


async def main(config):
    provider = registry_find_sandboxenv("anyruntime")
    environments = await provider.sample_init("checks", config, {})
    outcomes = {}

    async def run(names):
        for name in names:
            try:
                await getattr(self_check, name)(environments["default"])
            except Exception:
                outcomes[name] = traceback.format_exc()
            else:
                outcomes[name] = "passed"

    # These only wait, and touch no file, so they run beside the others.
    waiting = [name for name in self_check.__all__ if name.startswith("test_exec_timeout")]
    others = [name for name in self_check.__all__ if name not in waiting]
    try:
        await asyncio.gather(run(others), *(run([name]) for name in waiting))
    finally:
        await provider.sample_cleanup("checks", config, environments, False)
    print(json.dumps(outcomes))


asyncio.run(main(sys.argv[1]))
