"""Running a server that speaks MCP over its stdin and stdout."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from importlib import import_module
from typing import TYPE_CHECKING

from .._core.arguments import Seconds, StrPath, check_argv, parse_duration
from .._core.errors import ServerFailed, Unsupported
from .._core.runtime import Runtime
from .._core.tasks import in_thread
from .._install.environments import Installed
from ._process import installed, run_server

if TYPE_CHECKING:
    from ._transport import Streams, Transport

_TIME_TO_EXIT = 2.0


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
        module = await in_thread(import_module, "._transport", __package__)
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
