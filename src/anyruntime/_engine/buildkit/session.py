"""Serve the session, on which BuildKit calls back for a build's files and for logins.

A build also works without one, from an archive. But then its Dockerfile must lie among the files
that COPY sees, and an optional secret or SSH mount fails.
"""

from __future__ import annotations

import os
import stat
import tarfile
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import IO

from ..._core.tasks import cancel_all, gather_or_cancel, start_task
from ..._core.threads import in_thread
from ..._images.settings import Login
from ..client import Engine
from .grpc import Call, Server, encode

_DOCKERFILE = "Dockerfile"
_IGNORE_RULES = ".dockerignore"
_DIFF_COPY = "/moby.filesync.v1.FileSync/DiffCopy"
_CREDENTIALS = "/moby.filesync.v1.Auth/Credentials"
_HEALTH = "/grpc.health.v1.Health/Check"
_SERVING = 1
# These are the fields of a Packet, and its kinds.
_KIND, _STAT, _ID, _DATA = 1, 2, 3, 4
_ENTRY, _REQUEST, _CONTENT, _FINISH, _ERROR = range(5)
# These are the fields of a Stat.
_PATH, _MODE, _SIZE, _MODIFIED, _LINK = 1, 2, 5, 6, 7
# A mode is Go's FileMode, which keeps these in other bits than Unix does.
_GO_TYPES = {
    tarfile.REGTYPE: 0,
    tarfile.DIRTYPE: 1 << 31,
    tarfile.SYMTYPE: 1 << 27,
    tarfile.FIFOTYPE: 1 << 25,
}
_GO_BITS = {stat.S_ISUID: 1 << 23, stat.S_ISGID: 1 << 22, stat.S_ISVTX: 1 << 20}
_CHUNK = 256 * 1024
_ENTRIES_AT_ONCE = 256


@asynccontextmanager
async def build_session(
    engine: Engine,
    context: Folder,
    dockerfile: bytes,
    find_login: Callable[[str], Awaitable[Login | None]],
) -> AsyncIterator[dict[str, str]]:
    """Yield the part of the query that makes a build use this session."""

    async def diff_copy(call: Call) -> None:
        if call.header("dir-name") == ["dockerfile"]:
            folder = Folder.of_one_file(_DOCKERFILE, dockerfile)
        elif call.header("followpaths") == [_IGNORE_RULES]:  # It asks for that first, by itself.
            folder = Folder([e for e in context.entries if e.name == _IGNORE_RULES], context.read)
        else:  # The rules are applied already, and it does no harm to send more than it wants.
            folder = context
        # In BuildKit's DiffCopy we list the entries, and it asks for their content.
        await gather_or_cancel([_list_entries(call, folder), _serve_content(call, folder)])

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
    serving = start_task(server.serve())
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


@dataclass(frozen=True)
class Folder:
    entries: Sequence[tarfile.TarInfo]
    """Each folder is followed by what is in it, in the order of the names' bytes."""
    read: Callable[[int, int], bytes]
    """This takes a size and an offset, which starts from an entry's `offset_data`."""

    @classmethod
    def in_archive(cls, archive: IO[bytes]) -> Folder:
        with tarfile.open(fileobj=archive, mode="r:") as tar:
            entries = [entry for entry in tar if entry.type in _GO_TYPES]
        return cls(entries, lambda size, offset: os.pread(archive.fileno(), size, offset))

    @classmethod
    def of_one_file(cls, name: str, data: bytes) -> Folder:
        entry = tarfile.TarInfo(name)
        entry.size = len(data)
        return cls([entry], lambda size, offset: data[offset : offset + size])


async def _list_entries(call: Call, folder: Folder) -> None:
    for start in range(0, len(folder.entries), _ENTRIES_AT_ONCE):
        batch = folder.entries[start : start + _ENTRIES_AT_ONCE]
        await call.send(*map(_entry, batch))
    await call.send({_KIND: _ENTRY})


def _entry(entry: tarfile.TarInfo) -> dict[int, int | bytes]:
    special = sum(go for unix, go in _GO_BITS.items() if entry.mode & unix)
    described = encode(
        {
            _PATH: os.fsencode(entry.name),
            _MODE: _GO_TYPES[entry.type] | special | entry.mode & 0o777,
            _SIZE: entry.size,
            _MODIFIED: int(entry.mtime * 10**9),
            _LINK: os.fsencode(entry.linkname),
        }
    )
    return {_KIND: _ENTRY, _STAT: described}


async def _serve_content(call: Call, folder: Folder) -> None:
    while (packet := await call.receive()).integer(_KIND) not in (_FINISH, _ERROR):
        if packet.integer(_KIND) != _REQUEST:
            continue
        index = packet.integer(_ID)
        entry = folder.entries[index]
        for offset in range(0, entry.size, _CHUNK):
            size = min(_CHUNK, entry.size - offset)
            data = await in_thread(folder.read, size, entry.offset_data + offset)
            await call.send({_KIND: _CONTENT, _ID: index, _DATA: data})
        await call.send({_KIND: _CONTENT, _ID: index})
    await call.send({_KIND: _FINISH})
