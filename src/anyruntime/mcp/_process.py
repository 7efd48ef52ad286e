"""Installing a server, and running its process with the end of its output kept for errors."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress

from .._core.arguments import Seconds, StrPath
from .._core.errors import SandboxError, ServerFailed, printable
from .._core.excerpts import masked_end
from .._core.process import Process
from .._core.runtime import Runtime
from .._core.tasks import TaskSet, cancel_all
from .._install.environments import Installed, ensure
from .._install.progress import installing
from .._install.sources import Source

_KEPT_BYTES = 16 * 1024


async def install(
    rt: Runtime,
    source: StrPath,
    *,
    extras: Iterable[str] = (),
    refresh: bool = False,
    timeout: Seconds | None = 600,
) -> Installed:
    """Give a project's folder, a wheel, an sdist or a requirement an environment in the sandbox.

    It is built on the harness, once, so the sandbox needs no network. `refresh` resolves the
    dependencies anew, unless a lock file pins them. Raises InstallFailed, or ConfigError.
    """
    parsed = Source.parse(source, extras)
    async with installing(parsed.label, timeout):
        return await ensure(rt, await parsed.spec(), refresh)


async def installed(rt: Runtime, source: StrPath | Installed) -> Installed:
    return source if isinstance(source, Installed) else await install(rt, source)


class ServerProcess:
    def __init__(self, process: Process, name: str, secrets: list[str]) -> None:
        self.process, self._name, self._secrets = process, printable(name, 100), secrets
        self._output = b""
        self.tasks = TaskSet(quiet=True)
        """These are cancelled when the server's block ends."""
        self._capturing = self.tasks.start(self.capture(process.stderr))

    async def capture(self, chunks: AsyncIterator[bytes]) -> None:
        async for chunk in chunks:
            self._output = (self._output + chunk)[-_KEPT_BYTES:]

    def failure(self, what: str, advice: str = "") -> ServerFailed:
        is_cut = len(self._output) == _KEPT_BYTES
        output = masked_end(self._output.decode(errors="replace"), self._secrets, 4000, is_cut)
        ending = f"Its stderr ends:\n{output}" if output else "It said nothing."
        return ServerFailed(f"The MCP server {self._name} {what}. {advice}{advice and ' '}{ending}")

    async def wait(self) -> SandboxError:
        """Wait for the server to end, and return the error that says how it did."""
        try:
            code = await self.process.wait()
        except SandboxError as error:
            return error
        await asyncio.wait([self._capturing])
        return self.failure(f"exited with code {code}")

    async def let_exit(self, seconds: float) -> None:
        with suppress(SandboxError, TimeoutError):
            async with asyncio.timeout(seconds):
                await self.process.close_stdin()
                await self.process.wait()


@asynccontextmanager
async def run_server(
    rt: Runtime, argv: list[str], name: str, cwd: StrPath | None, env: Mapping[str, str] | None
) -> AsyncIterator[ServerProcess]:
    values = {**rt._defaults.env, **(env or {})}.values()
    async with await rt.spawn(argv, cwd=cwd, env=env) as process:
        server = ServerProcess(process, name, list(values))
        try:
            yield server
        finally:
            await cancel_all(server.tasks)
