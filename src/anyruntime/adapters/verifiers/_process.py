from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress

from verifiers.v1.errors import SandboxError
from verifiers.v1.runtimes import RuntimeProcess

import anyruntime as ar

from ._network import HostRoutes


@contextmanager
def as_sandbox_error(action: str) -> Iterator[None]:
    """verifiers blames the task or the harness for any other type of error."""
    try:
        yield
    except BrokenPipeError:  # The command closed its stdin, which is its own doing.
        raise
    except (ar.SandboxError, OSError) as error:
        raise SandboxError(f"{action}: {error}") from error


class Process(RuntimeProcess):
    def __init__(self, process: ar.Process, routes: HostRoutes) -> None:
        self._process, self._routes = process, routes
        self.stdout, self.stderr = _chunks(process.stdout), _chunks(process.stderr)
        # Unlike `returncode`, this tells a poll that the sandbox has died.
        self._exit = asyncio.create_task(process.wait())
        # Its error counts as seen, or asyncio would log it when nobody waits.
        self._exit.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def write(self, data: bytes) -> None:
        with as_sandbox_error("write to a process"):
            await self._routes.ready()  # The data may hold a new `host_url`.
            await self._process.write(data)

    async def wait(self) -> int:
        with as_sandbox_error("wait for a process"):
            return await asyncio.shield(self._exit)

    async def poll(self) -> int | None:
        await asyncio.sleep(0)  # A loop of polls must let the exit arrive.
        return await self.wait() if self._exit.done() else self._process.returncode

    async def terminate(self) -> None:
        with as_sandbox_error("terminate a process"), suppress(ar.SandboxGone):
            await self._process.terminate()

    async def kill(self) -> None:
        with as_sandbox_error("kill a process"), suppress(ar.SandboxGone):
            await self._process.kill()


async def _chunks(stream: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    with as_sandbox_error("read from a process"):
        async for chunk in stream:
            yield chunk
