"""The calls that no backend's hook stands for, over the channel."""

from __future__ import annotations

import asyncio
import errno
import os
from dataclasses import dataclass
from typing import Any

from .._core.files import MAX_ENTRIES, FileInfo, file_info, too_many_entries
from .._core.requests import ReadRequest, TransferRequest
from .._core.usage import Usage
from .._guest.framing import BULK_WINDOW, STDOUT, ProtocolError
from . import files
from .call import Receiver, Refused
from .channel import Channel
from .files import file_call

# It holds three numbers and a name.
_LONGEST_RECORD = 1100
# So much of a listing is parsed at a time, so that other tasks do not wait long.
_STEP = 64 * 1024


@dataclass(frozen=True)
class GuestOperations:
    channel: Channel

    async def _ask(
        self, operation: str, path: str, user: str | None, **more: Any
    ) -> dict[str, Any]:
        async with file_call(self.channel, operation, path, user, **more) as call:
            return await call.result()

    async def _entries(
        self, operation: str, path: str, user: str | None, **more: Any
    ) -> list[FileInfo]:
        entries: list[FileInfo] = []
        receiver, rest = Receiver(window=BULK_WINDOW), b""
        async with file_call(self.channel, operation, path, user, receiver, **more) as call:
            while data := await call.read(STDOUT):
                for start in range(0, len(data), _STEP):
                    if start:
                        await asyncio.sleep(0)
                    *records, rest = (rest + data[start : start + _STEP]).split(b"\0")
                    if max(map(len, (rest, *records))) > _LONGEST_RECORD:
                        raise ProtocolError("an entry that is too long")
                    entries += [_parse(path, record, operation == "list_dir") for record in records]
                    if len(entries) > MAX_ENTRIES:
                        raise too_many_entries(path)
            if rest or (operation == "stat" and len(entries) != 1):
                raise ProtocolError("no whole description of a file")
        return entries

    async def home(self, user: str | None) -> str:
        return str((await self._ask("home", "~", user)).get("home"))

    async def stat(self, path: str, user: str | None, follows: bool) -> FileInfo:
        return (await self._entries("stat", path, user, follows=follows))[0]

    async def list_dir(self, path: str, user: str | None) -> list[FileInfo]:
        return await self._entries("list_dir", path, user)

    async def make_dir(self, path: str, user: str | None, mode: int | None, exist_ok: bool) -> None:
        await self._ask("make_dir", path, user, mode=mode, exist_ok=exist_ok)

    async def move(self, source: str, target: str, user: str | None) -> None:
        try:
            await self._ask("move", source, user, target=target)
        except OSError as error:
            number = error.errno or errno.EIO
            raise OSError(number, os.strerror(number), error.filename, None, target) from None

    async def remove(self, path: str, user: str | None, recursive: bool) -> None:
        await self._ask("remove", path, user, recursive=recursive)

    async def read_part(self, request: ReadRequest, offset: int, length: int | None) -> bytes:
        return await files.read(self.channel, request, offset, length)

    async def upload(self, request: TransferRequest, exclude: list[str]) -> None:
        await files.upload(self.channel, request, exclude)

    async def download(self, request: TransferRequest, exclude: list[str]) -> None:
        await files.download(self.channel, request, exclude)

    async def usage(self) -> Usage:
        try:
            answer = await self.channel.open({"op": "usage"}, is_activity=False).result()
        except Refused:  # It is out of descriptors.
            return Usage()

        def figure(name: str, *kinds: type) -> Any:
            value: Any = answer.get(name)
            return value if type(value) in kinds and 0 <= value < 2**63 else None

        seconds = figure("cpu_seconds", int, float)
        counts = (figure(n, int) for n in ("memory_bytes", "peak_memory_bytes", "processes"))
        return Usage(None if seconds is None else float(seconds), *counts)


def _parse(path: str, record: bytes, has_name: bool) -> FileInfo:
    try:
        mode, size, modified, name = record.split(b" ", 3)
        if b"/" in name or name in (b".", b"..") or bool(name) != has_name:
            raise ValueError
        text = name.decode(errors="surrogateescape")
        return file_info(path, text, int(mode), int(size), int(modified) / 1e9)
    except (ValueError, OverflowError):
        raise ProtocolError("an impossible description of a file") from None
