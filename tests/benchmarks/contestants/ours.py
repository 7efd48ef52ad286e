"""anyruntime, with its defaults."""

import asyncio
from contextlib import asynccontextmanager

import anyruntime as ar

from ...support import leaks

removals = leaks.removals


class Sandbox:
    folder = "/tmp"

    def __init__(self, rt):
        self.write, self.read = rt.write_bytes, rt.read_bytes
        self._rt = rt

    async def run(self, argv):
        return await self.run_as(None, argv)

    async def run_as(self, user, argv):
        result = await self._rt.run(argv, user=user, max_output=100 << 20)
        return result.exit_code, result.stdout_bytes

    @asynccontextmanager
    async def session(self):
        async def run(script):
            result = await shell.run(script)
            return result.exit_code, result.stdout_bytes

        async with await self._rt.session() as shell:
            yield run

    @asynccontextmanager
    async def fork(self, count):
        copies = await self._rt.fork(count)
        try:
            yield [Sandbox(rt) for rt in copies]
        finally:
            await asyncio.gather(*(rt.stop() for rt in copies))


@asynccontextmanager
async def sandbox(backend="docker", **options):
    async with ar.create(backend, pull="never", **options) as rt:
        yield Sandbox(rt)


def pool(backend="docker", **options):
    return ar.Pool(ar.create(backend, pull="never", **options).config, size=1)
