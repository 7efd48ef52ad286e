"""A program that uses the library, in a process of its own."""

import asyncio
import os
import signal
import subprocess
import sys
import textwrap

from . import leaks
from .waiting import until

# A shell starts its background jobs, and so perhaps these tests, with SIGINT ignored.
_PRELUDE = """
import asyncio, os, signal, sys
import anyruntime as ar
signal.signal(signal.SIGINT, signal.default_int_handler)
"""


class Harness:
    def __init__(self, program, env):
        self.process = subprocess.Popen(
            [sys.executable, "-u", "-W", "error", "-c", _PRELUDE + textwrap.dedent(program)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **env},
            text=True,
            start_new_session=True,
        )
        self.pid = self.process.pid
        self.helpers = {}

    async def line(self):
        line = await asyncio.to_thread(self.process.stdout.readline)
        assert line, "the harness ended without printing"
        return line.strip()

    async def wait(self):
        return await asyncio.to_thread(self.process.wait, 120)

    async def kill(self, helpers_too=False):
        """With `helpers_too`, as in a power cut: nothing is left to clean up."""
        self.helpers = leaks.descendants(self.pid)
        doomed = [self.pid, *(self.helpers if helpers_too else ())]
        # Each would clean up on seeing another die, so all are stopped first.
        for pid in doomed:
            os.kill(pid, signal.SIGSTOP)
        # Children die first, because the kernel wakes a stopped group that loses its parent.
        for pid in reversed(doomed):
            os.kill(pid, signal.SIGKILL)
        await self.wait()

    async def close(self):
        if self.process.poll() is None:
            await self.kill()
        with self.process:
            await until(lambda: not leaks.still_running(self.helpers))
