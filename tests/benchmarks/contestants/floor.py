"""The same work on the host, with no sandbox around it."""

import subprocess
import tempfile
from asyncio import to_thread
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path

from . import sdk


class Sandbox:
    def __init__(self, folder, threads):
        self.folder = folder
        self._threads = threads

    async def run(self, argv):
        if self._threads:
            done = await to_thread(subprocess.run, argv, stdout=subprocess.PIPE)
        else:
            # A pipe would slow the floor of `true`, which has nothing to say.
            done = subprocess.run(argv, stdout=None if argv == ["true"] else subprocess.PIPE)
        return done.returncode, done.stdout or b""

    @asynccontextmanager
    async def session(self):
        async def run(script):
            shell.stdin.write(f'{script}\necho "status $?"\n')
            output = ""
            while not (line := shell.stdout.readline()).startswith("status "):
                assert line, "the shell has exited"
                output += line
            return int(line.split()[1]), output

        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        with subprocess.Popen(["bash"], **pipes) as shell:
            yield run

    async def write(self, path, data):
        Path(path).write_bytes(data)

    async def read(self, path):
        return Path(path).read_bytes()


@asynccontextmanager
async def sandbox(image, network=None, threads=False):
    """Given a network, it also pays for a container, which it does not use."""
    async with sdk.sandbox(image, network) if network else nullcontext():
        with tempfile.TemporaryDirectory() as folder:
            yield Sandbox(folder, threads)
