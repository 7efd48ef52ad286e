"""Calls to the bash helper in a sandbox, each a short live process of the SDK's."""

from __future__ import annotations

import asyncio
import errno
import hashlib
import io
import os
import shlex
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import IO

from prime_sandboxes import AsyncSandboxProcess, ProcessOutputLostError

from ..._channel.call import CANCEL_WAIT
from ..._core.results import OutputBuffer
from ..errors import SandboxError, SandboxUnreachable, Unsupported, printable
from ..utils import gather_or_cancel, in_thread, uninterrupted
from ._lanes import Lane, Value, assignments
from ._sandbox import Sandbox

Sink = Callable[[bytes], Awaitable[None] | None]

# Linux takes 128 KiB in one variable.
_LONGEST_CALL = 120 * 1024
# The platform's limit on one write to stdin is not known.
STDIN_PIECE = 256 * 1024
_UPLOAD_PIECE, _UPLOADS_AT_ONCE = 4 * 1024 * 1024, 4
_PATIENCE_WITH_UPLOADS = 5
_LONGEST_REPLY = 16 * 1024 * 1024
_STARTING_A_COMMAND = ("verb=job ", "verb=detach_job ", "verb=spawn ")

_ERRNOS = {
    "No such file or directory": errno.ENOENT,
    "Permission denied": errno.EACCES,
    "Operation not permitted": errno.EPERM,
    "Not a directory": errno.ENOTDIR,
    "Is a directory": errno.EISDIR,
    "File exists": errno.EEXIST,
    "Invalid argument": errno.EINVAL,
    "Read-only file system": errno.EROFS,
    "No space left on device": errno.ENOSPC,
    "Text file busy": errno.ETXTBSY,
    "name too long": errno.ENAMETOOLONG,
    "Too many levels of symbolic links": errno.ELOOP,
    "Symbolic link loop": errno.ELOOP,
}


class OutputLost(SandboxUnreachable):
    """The stream broke, and the platform could not replay it."""


class NoReply(SandboxUnreachable):
    """The helper could not be started, or was killed."""


@dataclass(frozen=True, kw_only=True)
class Identity:
    """How to start a process as one user."""

    uid: int | None
    """The helper does nothing as anyone else. None until it is known."""
    gid: int = 0
    account: str | None = None
    """The name to give the platform. None is its default user, who alone can take uploads."""
    prefix: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Reply:
    header: list[str]
    trailer: list[str]
    stdout: bytes
    stderr: bytes
    is_whole: bool
    """Whether both streams ended well."""

    def word(self, index: int) -> str:
        return self.header[index] if index < len(self.header) else ""

    def os_error(self, path: str) -> OSError:
        return os_error(self.stderr, path)


def os_error(said: bytes, path: str) -> OSError:
    """Programs say in words what the kernel told them in numbers."""
    lines = said.decode(errors="replace").splitlines()
    for line in lines:
        for text, number in _ERRNOS.items():
            if line.endswith(text):
                is_special = number == errno.EINVAL
                return OSError(
                    number, "Not a regular file" if is_special else os.strerror(number), path
                )
    return OSError(errno.EIO, printable(lines[0] if lines else "", 200) or "I/O error", path)


def new_token() -> str:
    return os.urandom(14).hex()


@cache
def _source() -> str:
    parts = sorted(Path(__file__).with_name("_bash").glob("*.sh"))
    return "\n".join([*(part.read_text(encoding="utf-8") for part in parts), "main\n"])


class Helper:
    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self.base = ""
        """Its folder in the sandbox. Until it has one, each call brings it along."""
        self.abilities: frozenset[str] = frozenset()
        self.controller = Identity(uid=None)
        """Root, where the platform allows it."""
        self._seed = new_token()

    def program(self, name: str) -> str:
        """Not by the image's PATH, where any user may be able to put one for root to run."""
        found = (
            word for word in self.abilities if word.startswith("/") and word.endswith(f"/{name}")
        )
        return next(found, f"/usr/bin/{name}")

    def secret(self, identity: Identity) -> str:
        """What only this user can read, in their private folder."""
        return hashlib.sha256(f"{self._seed} {identity.uid}".encode()).hexdigest()[:24]

    def command_line(self, identity: Identity, call: str) -> str:
        # The platform starts a job with SIGINT and SIGHUP ignored, which bash cannot undo.
        resets = "reset_signals" in self.abilities and call.startswith(_STARTING_A_COMMAND)
        reset = (self.program("env"), "--default-signal") if resets else ()
        program = (f"{self.base}/helper",) if self.base else ("-c", _source())
        return shlex.join((*identity.prefix, *reset, "/bin/bash", "-p", *program))

    async def prepare(
        self,
        identity: Identity,
        verb: str,
        token: str,
        arguments: Mapping[str, Value],
        longest: int = _LONGEST_CALL,
    ) -> str:
        """The value of ANYRUNTIME_CALL. Arguments that take more than `longest` go by file."""
        common = {"verb": verb, "token": token, "base": self.base, "uid": identity.uid}
        text = assignments(arguments)
        if len(text) <= longest:
            return f"{assignments({**common, 'staged': False})} {text}"
        await self.put(identity, token, "call", io.BytesIO(text.encode()))
        return assignments({**common, "staged": True})

    async def open(self, identity: Identity, call: str) -> AsyncSandboxProcess:
        """Within `Sandbox.calling`."""
        return await self.sandbox.client.open_process(
            self.sandbox.id,
            f"exec {self.command_line(identity, call)}",
            working_dir="/" if self.base or identity.account else None,
            env={"ANYRUNTIME_CALL": call},
            user=identity.account,
        )

    async def ask(
        self,
        identity: Identity,
        verb: str,
        arguments: Mapping[str, Value] = {},
        *,
        token: str | None = None,
        secret: str = "",
        sinks: tuple[Sink | None, Sink | None] = (None, None),
        on_header: Callable[[list[str]], None] | None = None,
        stdin: IO[bytes] | None = None,
        extra_seconds: float = 0.0,
    ) -> Reply:
        """Run a verb to its end. It may be silent for `response_timeout` and `extra_seconds`."""
        sandbox, token = self.sandbox, token or new_token()
        call = await self.prepare(identity, verb, token, arguments)
        lanes = Lane(token + secret), Lane(token + secret)
        kept = OutputBuffer(_LONGEST_REPLY), OutputBuffer(_LONGEST_REPLY)
        noise = OutputBuffer(2000)

        async def read(chunks: AsyncIterator[bytes], lane: Lane, sink: Sink) -> None:
            async for chunk in chunks:
                heard()
                had_header, payload = lane.header is not None, lane.feed(chunk)
                if lane.header is None:
                    noise.append(chunk)
                elif on_header and not had_header and lane is lanes[0]:
                    on_header(lane.header)
                if payload and (writing := sink(payload)):
                    await writing

        async def write(process: AsyncSandboxProcess) -> None:
            with suppress(BrokenPipeError):  # Its reply says why.
                while stdin and (piece := await in_thread(stdin.read, STDIN_PIECE)):
                    await process.write_stdin(piece)
                    heard()

        async with sandbox.calling(sandbox.config.response_timeout + extra_seconds) as heard:
            try:
                async with self.closing(await self.open(identity, call)) as process:
                    await gather_or_cancel(
                        (
                            read(process.stdout, lanes[0], sinks[0] or kept[0].append),
                            read(process.stderr, lanes[1], sinks[1] or kept[1].append),
                            write(process),
                        )
                    )
            except ProcessOutputLostError:
                raise await sandbox.explain("its reply was lost on the way", OutputLost) from None
            header, trailer = lanes[0].header, lanes[0].trailer
            if header is None or not trailer or lanes[1].trailer is None:
                said = printable(noise.value().decode(errors="replace"), 300)
                cause = f"its helper ended early ({said or 'it was killed'})"
                raise await sandbox.explain(cause, NoReply)
        self.check_user(trailer)
        is_whole = trailer[:1] == lanes[1].trailer[:1] == ["ok"]
        return Reply(header, trailer, kept[0].value(), kept[1].value(), is_whole)

    def check_user(self, trailer: list[str]) -> None:
        if trailer == ["wrong_user"]:
            raise Unsupported(
                f"Sandbox {self.sandbox.name} started the call as the wrong user, so nothing was "
                "done. An account has been given another uid since its first use: pass the new uid."
            )

    @asynccontextmanager
    async def closing(self, process: AsyncSandboxProcess) -> AsyncIterator[AsyncSandboxProcess]:
        try:
            yield process
        finally:
            await uninterrupted(self._close(process))

    async def _close(self, process: AsyncSandboxProcess) -> None:
        with suppress(SandboxError, TimeoutError):
            async with self.sandbox.while_running(), asyncio.timeout(CANCEL_WAIT):
                await process.aclose()
        await process.detach()

    async def put(self, identity: Identity, token: str, part: str, source: IO[bytes]) -> None:
        """Leave all of `source` in the user's private folder, for the call with this token."""
        sandbox, size = self.sandbox, source.seek(0, os.SEEK_END)
        source.seek(0)
        if identity.account or identity.prefix:
            arguments: dict[str, Value] = {"part": part, "size": size}
            reply = await self.ask(identity, "receive", arguments, token=token, stdin=source)
            if not reply.is_whole:
                raise sandbox.no_room("the call did not take effect")
            return
        numbers, reading = iter(range(max(1, -(-size // _UPLOAD_PIECE)))), asyncio.Lock()

        async def upload() -> None:
            for number in numbers:
                async with reading:
                    piece = await in_thread(source.read, _UPLOAD_PIECE)
                path = f"{self.base}/{identity.uid}/{token}.{part}.{number:07}"
                async with sandbox.calling(
                    _PATIENCE_WITH_UPLOADS * sandbox.config.response_timeout
                ):
                    await sandbox.client.upload_bytes(sandbox.id, path, piece, part)

        await gather_or_cancel(upload() for _ in range(_UPLOADS_AT_ONCE))

    def forget(self, identity: Identity, token: str, job_id: str = "") -> None:
        """Remove a call's files, without keeping its caller waiting."""
        if not self.sandbox.ended:
            arguments: dict[str, Value] = {
                "owner": identity.uid,
                "subject": token,
                "job_id": job_id,
            }
            self.sandbox.background.start(self.ask(self.controller, "forget", arguments))
