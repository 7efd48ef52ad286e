"""The Docker runtime of verifiers. It is always named, as the default is Prime."""

from contextlib import asynccontextmanager

from verifiers.v1.runtimes import DockerConfig, provision_runtime

from ..workloads import fresh_shells


class Sandbox:
    folder = "/tmp"
    session = fresh_shells

    def __init__(self, runtime):
        self.write, self.read = runtime.write, runtime.read
        self._runtime = runtime

    async def run(self, argv):
        return await self.run_as(None, argv)

    async def run_as(self, user, argv):
        result = await self._runtime.with_user(user).run(argv, {})
        return result.exit_code, result.stdout


@asynccontextmanager
async def sandbox(image):
    async with provision_runtime(DockerConfig(image=image)) as runtime:
        yield Sandbox(runtime)
