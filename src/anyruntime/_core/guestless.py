"""The newer calls on a backend with no guest: through its hooks, or refused by name."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from .errors import FileTooLarge, Unsupported, needs_guest, printable
from .files import MAX_ENTRIES, FileInfo, file_info, too_large, too_many_entries
from .paths import tidied
from .process import Process, run_to_completion
from .requests import CommandRequest, ReadRequest, TransferRequest
from .results import Result
from .usage import Usage

_RECORD = re.compile(rb"([0-9a-f]{1,8}) (\d{1,20}) (-?\d{1,20}) (?:\./([^/\0]+)/\n)?")
_LONGEST_LISTING = 100 * MAX_ENTRIES
_SMALL_FILE, _LARGEST = 1024 * 1024, 2**62
_STAT = 'stat $2 -c "%f %s %Y " -- "$1"'
# An entry that has gone since it was listed makes `stat` fail, and so gives the code 104.
_LIST = """
stat -c %n "$1/." >/dev/null && cd -P "$1" || exit
find . -prune >/dev/null && true <. || exit
find . ! -name . -prune -exec stat -c "%f %s %Y %n/" {} + || exit 104
"""
_PART = 'command -v tail >/dev/null || exit 127; tail -c "+$2" "$1" | head -c "$3"'
_MAKE = """
[ -d "${1%/*}/" ] || [ -e "${1%/*}" ] || mkdir -p "${1%/*}" || exit
[ "$3" ] && [ -d "$1" ] || mkdir ${2:+-m "$2"} "$1" || { [ "$3" ] && [ -d "$1" ]; }
"""
# `mv` has words of its own for some faults, so those are found first.
_MOVE = """
stat "$1" >/dev/null || exit
is_folder() { [ -d "$1" ] && ! [ -L "$1" ]; }
if is_folder "$1"; then
    case $2 in "$1"/*) exit 101; esac
    is_folder "$2" || ! { [ -e "$2" ] || [ -L "$2" ]; } || exit 102
else
    [ -z "$3" ] || exit 102
    ! is_folder "$2" || exit 103
fi
[ "$(stat -c %d.%i "$1")" != "$(stat -c %d.%i "$2" 2>&-)" ] || exit 0
[ -e "${2%/*}/" ] || mkdir -p "${2%/*}" && mv -fT "$1" "$2"
"""
_REMOVE = """
stat "$1" >/dev/null || exit
if [ -z "$2" ] && [ -d "$1" ] && ! [ -L "$1" ]; then rmdir "$1"; else rm -rf "$1"; fi
"""
_OWN_CODES = {101: errno.EINVAL, 102: errno.ENOTDIR, 103: errno.EISDIR}
_CANNOT_RUN = (126, 127)
_BAD_USAGE = re.compile(r"usage:|(?:illegal|invalid|unrecognized) option", re.IGNORECASE)
_BY_WORDS = {os.strerror(number): number for number in errno.errorcode}


async def run(
    backend: str,
    own_run: Callable[[CommandRequest], Awaitable[Result]],
    spawn: Callable[[CommandRequest], Awaitable[Process]],
    request: CommandRequest,
) -> Result:
    """Run a command with options that the backend's own `_run` knows nothing of."""
    if request._grace:
        raise needs_guest(backend, "timeout_grace", "Leave it out")
    if request._merges_stderr:
        request = replace(request, argv=("sh", "-c", 'exec "$@" 2>&1', "sh", *request.argv))
    if request._on_output is None:
        return await own_run(request)
    return await run_to_completion(await spawn(request), request)


@dataclass(frozen=True)
class ThroughHooks:
    """File calls as scripts. They take the programs of GNU or BusyBox."""

    backend: str
    run: Callable[[CommandRequest], Awaitable[Result]]
    read: Callable[[ReadRequest], Awaitable[bytes]]

    async def _script(
        self,
        call: str,
        script: str,
        user: str | None,
        *arguments: str,
        most: int = _LONGEST_LISTING,
    ) -> bytes:
        argv = ("sh", "-c", script, "sh", *arguments)
        result = await self.run(
            CommandRequest(
                argv=argv, cwd="/", env={"LC_ALL": "C"}, user=user, max_output=max(most, 4096)
            )
        )
        if result.truncated:
            raise too_many_entries(arguments[0])
        causes = [line.rpartition(": ")[2] for line in result.stderr.splitlines()]
        if result.ok or (result.exit_code == 104 and {*causes} == {os.strerror(errno.ENOENT)}):
            return result.stdout_bytes
        named = next(filter(None, map(_BY_WORDS.get, causes)), None)
        if result.exit_code not in _CANNOT_RUN and (
            number := _OWN_CODES.get(result.exit_code, named)
        ):
            raise OSError(number, os.strerror(number), arguments[0])
        if result.exit_code not in _CANNOT_RUN and not _BAD_USAGE.search(result.stderr):
            cause = printable(result.stderr, 200) or f"exit code {result.exit_code}"
            raise OSError(errno.EIO, f"The program for {call} failed ({cause})", arguments[0])
        raise Unsupported(
            f"The {self.backend} backend has no guest, so {call} runs the image's programs, which "
            f"failed: {printable(result.stderr, 200)}. Use an image with GNU's or BusyBox's."
        )

    async def home(self, user: str | None) -> str:
        return os.fsdecode(await self._script("a path with ~", 'printf %s "$HOME"', user, "~"))

    async def stat(self, path: str, user: str | None, follows: bool) -> FileInfo:
        output = await self._script("stat()", _STAT, user, path, "-L" * follows)
        if not (found := _parse(path, output)):
            raise OSError(errno.EIO, "The image's stat printed something else", path)
        return found[0]

    async def list_dir(self, path: str, user: str | None) -> list[FileInfo]:
        return _parse(path, await self._script("list_dir()", _LIST, user, path))

    async def make_dir(self, path: str, user: str | None, mode: int | None, exist_ok: bool) -> None:
        bits = "" if mode is None else f"{mode:o}"
        await self._script("make_dir()", _MAKE, user, path, bits, "yes" * exist_ok)

    async def move(self, source: str, target: str, user: str | None) -> None:
        await self._script(
            "move()", _MOVE, user, tidied(source), tidied(target), "yes" * target.endswith("/")
        )

    async def remove(self, path: str, user: str | None, recursive: bool) -> None:
        await self._script("remove()", _REMOVE, user, path, "yes" * recursive)

    async def read_part(self, request: ReadRequest, offset: int, length: int | None) -> bytes:
        limit = request.max_bytes
        try:  # This also raises the right error for a file that cannot be read.
            part = (await self.read(replace(request, max_bytes=_SMALL_FILE)))[offset:][:length]
        except FileTooLarge:
            most = min(
                n for n in (length, None if limit is None else limit + 1, _LARGEST) if n is not None
            )
            numbers = (str(min(offset, _LARGEST) + 1), str(most))
            part = await self._script(
                "read_bytes()", _PART, request.user, request.path, *numbers, most=most
            )
        if limit is not None and len(part) > limit:
            raise too_large(request.path, limit)
        return part

    async def upload(self, request: TransferRequest, exclude: list[str]) -> None:
        raise needs_guest(self.backend, "`exclude`", "Leave it out, and copy only what you need")

    download = upload

    async def usage(self) -> Usage:
        raise needs_guest(self.backend, "usage()", "Ask its platform instead")


def _parse(path: str, output: bytes) -> list[FileInfo]:
    return [
        file_info(path, name.decode(errors="surrogateescape"), int(mode, 16), int(size), float(at))
        for mode, size, at, name in _RECORD.findall(output)
    ]
