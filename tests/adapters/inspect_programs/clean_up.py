"""Does what `inspect sandbox cleanup anyruntime NAME` does for each name, with one import."""

import asyncio
import sys

from inspect_ai.util._sandbox.registry import registry_find_sandboxenv

for name in sys.argv[1:]:
    try:
        asyncio.run(registry_find_sandboxenv("anyruntime").cli_cleanup(name))
    except ValueError as error:
        print(error)
