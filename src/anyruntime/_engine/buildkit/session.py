"""The connection on which BuildKit calls back for a build's files and for logins.

A build also works without one, from an archive. But then its Dockerfile must lie among the files
that COPY sees, and an optional secret or SSH mount fails.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from ..._core.tasks import cancel_all, mark_retrieved
from ..._images.credentials import Login
from ..client import Engine
from .files import Folder, send_folder
from .grpc import Call, Server

_DOCKERFILE = "Dockerfile"
_IGNORE_RULES = ".dockerignore"
_DIFF_COPY = "/moby.filesync.v1.FileSync/DiffCopy"
_CREDENTIALS = "/moby.filesync.v1.Auth/Credentials"
_HEALTH = "/grpc.health.v1.Health/Check"
_SERVING = 1


@asynccontextmanager
async def build_session(
    engine: Engine,
    context: Folder,
    dockerfile: bytes,
    find_login: Callable[[str], Awaitable[Login | None]],
) -> AsyncIterator[dict[str, str]]:
    """Yields the part of the query that makes a build use this session."""

    async def diff_copy(call: Call) -> None:
        if call.header("dir-name") == ["dockerfile"]:
            folder = Folder.of_one_file(_DOCKERFILE, dockerfile)
        elif call.header("followpaths") == [_IGNORE_RULES]:  # It asks for that first, by itself.
            folder = context.only([_IGNORE_RULES])
        else:  # The rules are applied already, and it does no harm to send more than it wants.
            folder = context
        await send_folder(call, folder)

    async def credentials(call: Call) -> None:
        login = await find_login((await call.receive()).text(1))
        await call.send({1: login.username.encode(), 2: login.secret.encode()} if login else {})

    async def health(call: Call) -> None:
        await call.send({1: _SERVING})

    session = os.urandom(16).hex()
    headers = {
        "Upgrade": "h2c",
        "X-Docker-Expose-Session-Uuid": session,
        # Under a key that it knows, BuildKit keeps each file whose size and time are unchanged.
        "X-Docker-Expose-Session-Sharedkey": session,
        "X-Docker-Expose-Session-Grpc-Method": _DIFF_COPY,
    }
    streams = await engine.upgrade("/session", headers=headers)
    server = Server(streams, {_DIFF_COPY: diff_copy, _CREDENTIALS: credentials, _HEALTH: health})
    serving = asyncio.create_task(server.serve())
    serving.add_done_callback(mark_retrieved)
    try:
        yield {
            "version": "2",
            "session": session,
            "remote": "client-session",
            "dockerfile": _DOCKERFILE,
        }
    except Exception:
        if serving.done():  # An error of ours says more than what BuildKit made of it.
            serving.result()
        raise
    finally:
        streams[1].transport.abort()
        await cancel_all([serving])
