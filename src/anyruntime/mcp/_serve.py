"""Running a server in a sandbox, on streamable HTTP or on its stdin and stdout."""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import TYPE_CHECKING

from .._core.arguments import Seconds, StrPath, check_argv, check_env, parse_duration
from .._core.endpoint import Endpoint
from .._core.errors import (
    ConfigError,
    SandboxError,
    SandboxGone,
    ServerFailed,
    Unsupported,
    printable,
)
from .._core.forks import import_between_forks
from .._core.runtime import Runtime
from .._core.tasks import as_tasks, in_turn
from .._core.threads import in_thread
from .._install.environments import Installed
from ._process import ServerProcess, installed, run_server

_PORT = "{port}"
# The port is below the ephemeral range, so that no connection takes it before the server does.
_FIND_PORT = """
import random, socket
for port in random.sample(range(20000, 32000), 100):
    try:
        socket.socket().bind(("", port))
    except OSError:
        continue
    print(port)
    break
"""
_EXIT_TIMEOUT = 10.0
if TYPE_CHECKING:
    from ._transport import Streams, Transport

_TIME_TO_EXIT = 2.0


class Server:
    """A running streamable-HTTP server."""

    def __init__(self, rt: Runtime, port: int, path: str, endpoint: Endpoint) -> None:
        self.port = port
        """The port that it listens on in its own sandbox."""
        self.url = endpoint.url + path
        """The URL at which the harness reaches it."""
        self._path, self._endpoint = path, endpoint
        self._urls = {rt.id: f"http://127.0.0.1:{port}{path}"}
        self._routes: AsyncExitStack | None = AsyncExitStack()

    async def url_for(self, rt: Runtime) -> str:
        """Return its URL for any sandbox, even one with no network. It lasts until it stops."""
        async with in_turn((self, rt.id)):
            if self._routes and rt.id not in self._urls:
                route = await rt.reach_host(self._endpoint.port)
                if self._routes:
                    self._routes.push_async_callback(route.close)
                    self._urls[rt.id] = route.url + self._path
                else:
                    await route.close()
            if not self._routes:
                raise SandboxError("The MCP server has stopped. Call url_for() inside its block.")
            return self._urls[rt.id]

    async def _close(self) -> None:
        routes, self._routes = self._routes, None
        if routes:
            await routes.aclose()


@asynccontextmanager
async def serve(
    rt: Runtime,
    source: StrPath | Installed,
    argv: Sequence[StrPath],
    *,
    path: str = "/mcp",
    cwd: StrPath | None = None,
    env: Mapping[str, str] | None = None,
    start_timeout: Seconds | None = 120,
) -> AsyncIterator[Server]:
    """Install and start a streamable-HTTP server, and yield it once it answers.

    "{port}" in `argv` or in a value of `env` stands for a free port. Raises ServerFailed, with
    the server's stderr, if it exits or stays silent.
    """
    words, variables = check_argv(argv), check_env(env)
    seconds = parse_duration(start_timeout, "start_timeout")
    if not any(_PORT in text for text in (*words, *variables.values())):
        raise ConfigError('Tell the server where to listen, with "{port}" in argv or in env.')
    if not isinstance(path, str) or not re.fullmatch(r"/[!-~]*", path):
        raise ConfigError(f"path must be a URL's path such as '/mcp', not {path!r}.")
    environment = await installed(rt, source)
    port = await _free_port(rt, environment, seconds)
    command = environment.command([word.replace(_PORT, str(port)) for word in words])
    variables = {name: value.replace(_PORT, str(port)) for name, value in variables.items()}
    async with (
        await rt.expose(port) as endpoint,
        run_server(rt, command, words[0], cwd, variables) as process,
    ):
        process.tasks.start(process.capture(process.process.stdout))
        await _until_ready(process, endpoint, port, seconds)
        server = Server(rt, port, path, endpoint)
        try:
            yield server
        except Exception as error:
            if end := await _end_so_far(rt, process):  # It says more than a client's reset.
                raise end from error
            raise
        else:
            end = await _end_so_far(rt, process)
            was_stopped = isinstance(end, SandboxGone) and end.reason == "stopped"
            if end and not was_stopped and not isinstance(end, ServerFailed):
                raise end  # A client may have taken the sandbox's fault for a tool's failure.
        finally:
            await server._close()


async def _end_so_far(rt: Runtime, process: ServerProcess) -> SandboxError | None:
    if process.process.returncode is not None or not await rt.alive():
        with suppress(TimeoutError):
            return await asyncio.wait_for(process.wait(), _EXIT_TIMEOUT)
    return None


async def _free_port(rt: Runtime, environment: Installed, seconds: float | None) -> int:
    found = await rt.run(
        [environment.python, "-I", "-S", "-c", _FIND_PORT], cwd="/", timeout=seconds
    )
    if not re.fullmatch(r"[0-9]{5}\n", found.stdout):
        raise ServerFailed(
            f"The installed Python does not run in sandbox {rt.name}: "
            f"{printable(found.stderr, 500)}. Check that this user may run the image's Python."
        )
    return int(found.stdout)


async def _until_ready(
    process: ServerProcess, endpoint: Endpoint, port: int, seconds: float | None
) -> None:
    # httpx takes a tenth of a second to import, which the event loop is spared.
    readiness = await in_thread(import_between_forks, "._readiness", __package__)
    async with as_tasks(process.wait(), readiness.until_it_answers(endpoint)) as (ending, asking):
        await asyncio.wait([ending, asking], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        if ending.done():
            raise ending.result()
        if not asking.done():
            raise process.failure(
                f"did not answer HTTP on port {port} in {seconds:g} s",
                "Check that it listens on 127.0.0.1, or raise `start_timeout`.",
            )
        asking.result()


@asynccontextmanager
async def stdio(
    rt: Runtime,
    source: StrPath | Installed,
    argv: Sequence[StrPath],
    *,
    cwd: StrPath | None = None,
    env: Mapping[str, str] | None = None,
    call_timeout: Seconds | None = 300,
) -> AsyncIterator[Streams]:
    """Install and start a server, and yield the two streams that `mcp.ClientSession` takes.

    A request that is not answered in `call_timeout`, or whose server has exited, fails with the
    server's stderr. If it failed because the sandbox did, leaving the block raises that fault.
    """
    name, seconds = check_argv(argv)[0], parse_duration(call_timeout, "call_timeout")
    try:
        module = await in_thread(import_between_forks, "._transport", __package__)
    except ImportError:
        raise Unsupported(
            "stdio() needs version 2 of the mcp package: install anyruntime[mcp]."
        ) from None
    command = (await installed(rt, source)).command(argv)
    async with run_server(rt, command, name, cwd, env) as server:
        transport: Transport = module.Transport(server, seconds)
        try:
            with transport.streams() as streams:
                yield streams
        except Exception as error:
            if transport.reported:
                raise transport.reported from error
            raise
        if transport.reported and not isinstance(transport.reported, ServerFailed):
            raise transport.reported  # The client took it for a tool's failure.
        await server.let_exit(_TIME_TO_EXIT)
