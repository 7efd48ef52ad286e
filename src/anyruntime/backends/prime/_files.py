"""Files and trees, as any user. Reads go through the helper, as the SDK's act as root and buffer
a file of any size.
"""

from __future__ import annotations

import base64
import errno
import io
import os
import posixpath
import stat
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import IO

from ..._channel.failures import download_too_large, too_large
from ..._guest import tree
from ..._guest.framing import ProtocolError
from ..._guest.regular import open_regular
from .. import ReadRequest, TransferRequest, WriteRequest
from ..utils import in_thread, on_failure
from . import _archives
from ._helper import Helper, Identity, Reply, new_token
from ._lanes import Value, size_limit

_LONGEST_INLINE = 64 * 1024
# The helper is silent while it moves staged bytes into place.
_SLOWEST_DISK = 5 * 1024 * 1024
_ARCHIVE_OVERHEAD = 256 * 1024 * 1024
_OVERHEAD_PER_ENTRY = 16 * 1024


def _check(reply: Reply, path: str, max_bytes: int | None = None) -> None:
    if reply.trailer == ["too_large"]:
        raise too_large(path, max_bytes)
    if not reply.is_whole:
        raise reply.os_error(path)


async def read(helper: Helper, identity: Identity, request: ReadRequest) -> bytes:
    content, limit = io.BytesIO(), request.max_bytes

    def keep(data: bytes) -> None:
        content.write(data)
        if limit is not None and content.tell() > limit:
            raise too_large(request.path, limit)

    arguments = {"path": request.path, "limit": size_limit(limit)}
    _check(
        await helper.ask(identity, "read_file", arguments, sinks=(keep, None)), request.path, limit
    )
    return content.getvalue()


async def write(helper: Helper, identity: Identity, request: WriteRequest) -> None:
    await _write(helper, identity, request.path, io.BytesIO(request.data), request.mode)


async def _write(
    helper: Helper,
    identity: Identity,
    path: str,
    source: IO[bytes],
    mode: int | None,
    mtime: int | None = None,
) -> None:
    arguments = {"path": path, "mode": None if mode is None else f"{mode:o}", "mtime": mtime}
    beginning = await in_thread(source.read, _LONGEST_INLINE + 1)
    if len(beginning) > _LONGEST_INLINE:
        return await _deliver(helper, identity, "write_file", {**arguments, "inline": None}, source)
    inline = "=" + base64.b64encode(beginning).decode()  # Never empty.
    return _check(await helper.ask(identity, "write_file", {**arguments, "inline": inline}), path)


async def _deliver(
    helper: Helper, identity: Identity, verb: str, arguments: Mapping[str, Value], source: IO[bytes]
) -> None:
    token = new_token()
    async with on_failure(lambda: helper.forget(identity, token)):
        await helper.put(identity, token, "input", source)
        seconds = source.tell() / _SLOWEST_DISK
        reply = await helper.ask(identity, verb, arguments, token=token, extra_seconds=seconds)
        _check(reply, str(arguments["path"]))


async def upload(helper: Helper, identity: Identity, request: TransferRequest) -> None:
    local, remote = request.local, request.remote
    status = await in_thread(os.stat, local)
    if not stat.S_ISDIR(status.st_mode):
        with open(open_regular(local, os.O_RDONLY), "rb") as file:
            mode = stat.S_IMODE(status.st_mode)
            return await _write(helper, identity, remote, file, mode, int(status.st_mtime))
    entries = await in_thread(_archives.walk, local)
    folders = [name for name, is_folder in entries if is_folder]
    found = await helper.ask(identity, "find_folders", {"path": remote, "folders": folders})
    _check(found, remote)
    present = {name for name, flag in zip(folders, found.stdout, strict=False) if flag == ord("1")}
    if not (names := [name for name, _ in entries if name not in present]):
        return None
    others = [n for n, is_folder in entries if not is_folder and posixpath.dirname(n) in present]
    with tempfile.TemporaryFile() as archive:
        await in_thread(_archives.pack, local, names, archive)
        arguments = {"path": remote, "folders": folders, "others": others}
        return await _deliver(helper, identity, "unpack", arguments, archive)


async def download(helper: Helper, identity: Identity, request: TransferRequest) -> None:
    """A file goes straight to its place. A folder's archive is spooled, to resolve hard links."""
    remote, limit = request.remote, request.max_bytes
    header: list[str] = []
    opening: list[bytes] = []

    def begin(words: list[str]) -> None:
        header[:] = words
        if words[:1] == ["file"] and len(words) > 1:
            opening.append(_archives.file_entry(words))

    async def keep(data: bytes) -> None:
        if header == ["folder"]:
            await in_thread(spool.write, data)
            if limit is not None and spool.tell() > _largest_archive(limit):
                raise tree.TooLarge
        else:
            await in_thread(unpacker.feed, b"".join((*opening, *_archives.content(data))))
            opening.clear()

    arguments = {"path": remote, "limit": size_limit(limit)}
    try:
        with (
            tempfile.TemporaryFile() as spool,
            closing(tree.Unpacker(request.local, False, limit)) as unpacker,
        ):
            reply = await helper.ask(
                identity, "download", arguments, sinks=(keep, None), on_header=begin
            )
            # GNU tar exits with 1 for a file that changed or went away while it was at work.
            has_changed = reply.trailer == ["os", "1"] and reply.os_error("").errno == errno.EIO
            if not has_changed:
                _check(reply, remote, limit)
            is_folder = header == ["folder"]
            records = (
                _archives.records(spool, remote)
                if is_folder
                else iter([*opening, _archives.END_OF_ENTRY])
            )
            while await in_thread(_unpack_some, records, unpacker):
                pass
            unpacker.finish()
    except tree.TooLarge:
        raise download_too_large(remote, limit) from None
    except ProtocolError as violation:
        raise await helper.sandbox.explain(f"it sent {violation}") from None


def _largest_archive(max_bytes: int) -> int:
    """An archive is larger than the files in it. They are counted exactly when it is unpacked."""
    overhead = _OVERHEAD_PER_ENTRY * tree.max_entries(max_bytes)
    return 2 * max_bytes + min(overhead, _ARCHIVE_OVERHEAD)


def _unpack_some(records: Iterator[bytes], unpacker: tree.Unpacker) -> bool:
    """A little at a time, as a thread cannot be cancelled. Returns whether there may be more."""
    for _ in range(64):
        if (record := next(records, None)) is None:
            return False
        unpacker.feed(record)
    return True
