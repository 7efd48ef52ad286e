"""The file calls of `Runtime`, and their hooks."""

from __future__ import annotations

import errno
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from operator import attrgetter
from typing import Self

from . import arguments, paths
from .arguments import MAX_READ, Data, StrPath, User
from .event_types import FileEvent
from .files import FileInfo
from .listeners import reported
from .operations import Operations
from .requests import ReadRequest, TransferRequest, WriteRequest

_NOTHING_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


class FileCalls(ABC):
    """A part of `Runtime`. A path is relative to the workdir, or after `~/` to the user's home."""

    __slots__ = ()
    _twin: Self

    @abstractmethod
    async def _read(self, request: ReadRequest) -> bytes: ...

    @abstractmethod
    async def _write(self, request: WriteRequest) -> None: ...

    @abstractmethod
    async def _upload(self, request: TransferRequest) -> None: ...

    @abstractmethod
    async def _download(self, request: TransferRequest) -> None: ...

    @abstractmethod
    async def _file_operations(self) -> Operations: ...

    @abstractmethod
    def _user(self, user: User | None) -> str | None: ...

    @abstractmethod
    async def _absolute(self, path: StrPath, user: str | None, what: str = "path") -> str: ...

    @reported(FileEvent)
    async def read_bytes(
        self,
        path: StrPath,
        *,
        user: User | None = None,
        max_bytes: int | None = MAX_READ,
        offset: int = 0,
        length: int | None = None,
    ) -> bytes:
        """Read a regular file, or up to `length` bytes of it from `offset` on.

        Raises FileTooLarge if that is over `max_bytes`, or the OSError that open() would.
        """
        limit, name = arguments.check_limit(max_bytes, "max_bytes"), self._user(user)
        start = arguments.check_limit(offset, "offset") or 0
        arguments.check_limit(length, "length")
        request = ReadRequest(user=name, max_bytes=limit, path=await self._absolute(path, name))
        if start or length is not None:
            return await (await self._twin._file_operations()).read_part(request, start, length)
        return await self._twin._read(request)

    async def read_text(
        self,
        path: StrPath,
        *,
        user: User | None = None,
        max_bytes: int | None = MAX_READ,
        encoding: str = "utf-8",
        errors: str = "strict",
    ) -> str:
        """Read a regular file and decode it. It raises what `read_bytes` and decoding do."""
        data = await self.read_bytes(path, user=user, max_bytes=max_bytes)
        return data.decode(encoding, errors)

    @reported(FileEvent)
    async def write_bytes(
        self, path: StrPath, data: Data, *, user: User | None = None, mode: int | None = None
    ) -> None:
        """Create or overwrite a file, and create its parents."""
        request = WriteRequest(
            data=arguments.check_bytes(data, "data", "Pass bytes, or use write_text()."),
            mode=arguments.check_mode(mode),
            user=(name := self._user(user)),
            path=await self._absolute(path, name),
        )
        await self._twin._write(request)

    async def write_text(
        self,
        path: StrPath,
        data: str,
        *,
        user: User | None = None,
        mode: int | None = None,
        encoding: str = "utf-8",
    ) -> None:
        """Encode the text, and write it as `write_bytes` does."""
        arguments.check_type(data, str, "data", "Pass text, or use write_bytes().")
        content = arguments.text_as_bytes(data, "data", encoding)
        await self.write_bytes(path, content, user=user, mode=mode)

    @reported(FileEvent)
    async def upload(
        self,
        local: StrPath,
        remote: StrPath,
        *,
        user: User | None = None,
        exclude: str | Iterable[str] | None = None,
    ) -> None:
        """Copy a file or a tree in. `remote` names the copy; a folder there is merged into.

        `exclude` holds gitignore patterns for what to leave out of a tree.
        """
        patterns = arguments.check_patterns(exclude)
        request = await self._transfer(local, remote, user, None)
        if patterns:
            await (await self._twin._file_operations()).upload(request, patterns)
        else:
            await self._twin._upload(request)

    @reported(FileEvent)
    async def download(
        self,
        remote: StrPath,
        local: StrPath,
        *,
        user: User | None = None,
        max_bytes: int | None = None,
        exclude: str | Iterable[str] | None = None,
    ) -> None:
        """Copy a file or a tree out. `local` names the copy; nothing is written outside it.

        `exclude` holds gitignore patterns for what to leave out of a tree.
        """
        patterns = arguments.check_patterns(exclude)
        request = await self._transfer(local, remote, user, max_bytes)
        if patterns:
            await (await self._twin._file_operations()).download(request, patterns)
        else:
            await self._twin._download(request)

    @reported(FileEvent)
    async def stat(
        self, path: StrPath, *, user: User | None = None, follow_symlinks: bool = False
    ) -> FileInfo:
        """Describe an entry. A link is described itself, unless `follow_symlinks` is set."""
        return await self._describe(path, user, follow_symlinks)

    @reported(FileEvent)
    async def exists(
        self, path: StrPath, *, user: User | None = None, follow_symlinks: bool = False
    ) -> bool:
        """Whether `stat` finds an entry. Raises PermissionError if the user may not look."""
        try:
            await self._describe(path, user, follow_symlinks)
        except OSError as error:
            if error.errno not in _NOTHING_THERE:
                raise
            return False
        return True

    @reported(FileEvent)
    async def list_dir(self, path: StrPath = ".", *, user: User | None = None) -> list[FileInfo]:
        """Describe each entry of a folder, sorted by name. Links among them are not followed.

        Raises FileTooLarge for more than a million entries.
        """
        name = self._user(user)
        folder = paths.tidied(await self._absolute(path, name))
        entries = await (await self._twin._file_operations()).list_dir(folder, name)
        entries.sort(key=attrgetter("name"))
        return entries

    @reported(FileEvent)
    async def make_dir(
        self,
        path: StrPath,
        *,
        user: User | None = None,
        mode: int | None = None,
        exist_ok: bool = True,
    ) -> None:
        """Create a folder and its parents. One that exists keeps its mode, or raises
        FileExistsError if `exist_ok` is false.
        """
        name, mode = self._user(user), arguments.check_mode(mode)
        arguments.check_switch(exist_ok, "exist_ok")
        folder = paths.tidied(await self._absolute(path, name))
        await (await self._twin._file_operations()).make_dir(folder, name, mode, exist_ok)

    @reported(FileEvent)
    async def move(self, source: StrPath, target: StrPath, *, user: User | None = None) -> None:
        """Rename an entry, also across file systems. `target` is its new path.

        Missing parents are created. A file replaces a file, and a folder an empty folder.
        """
        name = self._user(user)
        old = await self._entry(source, name, "source")
        new = await self._absolute(target, name, "target")
        paths.check_names_entry(os.fspath(target))
        await (await self._twin._file_operations()).move(old, new, name)

    @reported(FileEvent)
    async def remove(
        self,
        path: StrPath,
        *,
        user: User | None = None,
        recursive: bool = False,
        missing_ok: bool = False,
    ) -> None:
        """Remove a file, a link or an empty folder, or with `recursive` a whole tree.

        A link is removed itself, and never followed.
        """
        name = self._user(user)
        arguments.check_switch(recursive, "recursive")
        arguments.check_switch(missing_ok, "missing_ok")
        entry = await self._entry(path, name, "path")
        try:
            await (await self._twin._file_operations()).remove(entry, name, recursive)
        except FileNotFoundError:
            if not missing_ok:
                raise

    async def _entry(self, path: StrPath, user: str | None, what: str) -> str:
        paths.check_names_entry(arguments.check_path(path, what))
        return (await self._absolute(path, user, what)).rstrip("/")

    async def _describe(self, path: StrPath, user: User | None, follows: bool) -> FileInfo:
        name = self._user(user)
        arguments.check_switch(follows, "follow_symlinks")
        given = await self._absolute(path, name)
        info = await (await self._twin._file_operations()).stat(given, name, follows)
        tidy = paths.tidied(given)
        return replace(info, name=tidy.rpartition("/")[2], path=tidy)

    async def _transfer(
        self, local: StrPath, remote: StrPath, user: User | None, max_bytes: int | None
    ) -> TransferRequest:
        return TransferRequest(
            local=paths.local(arguments.check_path(local, "local")),
            user=(name := self._user(user)),
            max_bytes=arguments.check_limit(max_bytes, "max_bytes"),
            remote=await self._absolute(remote, name, "remote"),
        )
