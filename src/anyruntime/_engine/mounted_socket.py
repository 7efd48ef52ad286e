"""Move the guest's stream from the engine's relay to a Unix socket, where that works.

The socket's file is mounted alone and read-only, so the sandbox gets no folder of the host. The
guest is told a secret on its attached stdin, and the listener closes before any command can run.
"""

from __future__ import annotations

import glob
import os
import socket
import struct
import tempfile
import zlib
from collections.abc import Awaitable
from contextlib import suppress
from functools import cache
from typing import Any, Self

from .._channel.boot import LOADER, loader_input
from .._channel.link import Link, Sink
from .._channel.socket_link import SocketLink
from .._core.forks import keep_from_forks
from .._core.tasks import on_failure
from .._kit.resources import OwnedResource
from .endpoint import SEND_BUFFER

MOUNT_FOLDER = "/dev"
"""A container has a tmpfs here, so the mount point is in no snapshot, and can always be made."""
_TARGET = f"{MOUNT_FOLDER}/.anyruntime"
_BACKLOG = 8
_CREDENTIALS = struct.Struct("iII")

# It answers on stdout whether or not it got through. Then it follows the stream that speaks first.
_DIAL = """
def dial():
    import posix, select
    try:
        try:
            from _socket import AF_UNIX, SO_SNDBUF, SOL_SOCKET, socket
            own = socket(AF_UNIX)
            own.setsockopt(SOL_SOCKET, SO_SNDBUF, {buffer})
            own.setblocking(False)
            own.connect({target!a})
            own.send({secret!a})
        finally:
            posix.write(1, {answer!a})
        own.setblocking(True)
        if select.select([own, 0], [], [])[0] == [own] and own.recv(1):
            posix.dup2(own.fileno(), 0)
            posix.dup2(own.fileno(), 1)
    except (ImportError, OSError):
        pass
dial()
{loader}
"""
_ANSWER = b"\0"


def _path_prefix() -> str:
    """A process id follows it, which means something only in this host's PID namespace."""
    place = zlib.crc32(os.fsencode(f"{os.uname().nodename} {os.stat('/proc/self/ns/pid').st_ino}"))
    return os.path.join(tempfile.gettempdir(), f"anyruntime-socket-{place:x}-")


def remove_stale_sockets() -> None:
    """Remove the files of harnesses that were killed together with their watchdogs."""
    with suppress(OSError):
        for path in glob.glob(f"{glob.escape(prefix := _path_prefix())}*"):
            with suppress(OSError, ValueError, OverflowError):
                try:
                    os.kill(int(path.removeprefix(prefix).partition("-")[0]), 0)
                except ProcessLookupError:
                    os.unlink(path)


_remove_stale_sockets_once = cache(remove_stale_sockets)


class MountedSocket(OwnedResource):
    """The file stays for as long as its container runs, as `docker cp` looks at every mount."""

    kind = "socket"

    def __init__(self) -> None:
        super().__init__(f"{_path_prefix()}{os.getpid()}-{os.urandom(6).hex()}", location=self.kind)
        self._listener: socket.socket | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_listener": None}

    @classmethod
    async def listening(cls) -> Self | None:
        """Return None if the temporary folder is read-only, or has too long a path for a socket."""
        _remove_stale_sockets_once()
        with suppress(OSError):
            async with on_failure((mounted := cls()).remove):
                mounted._listen()
            return mounted
        return None

    def _listen(self) -> None:
        self.own()
        self._listener = listener = socket.socket(socket.AF_UNIX)
        keep_from_forks(listener.fileno())
        listener.setblocking(False)
        listener.bind(self.name)
        os.chmod(self.name, 0o666)  # The guest may have any uid.
        listener.listen(_BACKLOG)

    def mount(self) -> dict[str, Any]:
        """Docker refuses this entry of Mounts if it lacks the file. Binds would make a folder."""
        return {"Type": "bind", "Source": self.name, "Target": _TARGET, "ReadOnly": True}

    def accept(self, secret: bytes) -> socket.socket | None:
        """Return the caller that has sent the secret, if it is waiting, and listen no more."""
        assert self._listener
        with self._listener as listener, suppress(BlockingIOError):
            for _ in range(_BACKLOG + 1):
                caller = listener.accept()[0]
                with suppress(OSError):
                    if caller.recv(len(secret), socket.MSG_DONTWAIT) == secret:
                        return caller
                caller.close()
        return None

    async def _delete(self) -> bool:
        if self._listener:
            self._listener.close()
        with suppress(FileNotFoundError):
            os.unlink(self.name)
            return True
        return False


class SwitchingLink(Link):
    """This leads to LOADER over the socket if its Python can dial that, or else over `attached`.

    The first read finds out which. What is written before then is held back.
    """

    peer: int | None = None
    """This is the id of the process that dialled, or 0 if it is outside our PID namespace."""

    def __init__(self, attached: Link, mounted: MountedSocket) -> None:
        self._attached = self._chosen = attached
        self._mounted = mounted
        self._held_back: list[bytes] | None = []

    async def read(self) -> bytes:
        if self._held_back is not None and (stray := await self._choose(self._held_back)):
            return stray
        data = await self._chosen.read()
        while not (data or self._booted) and await self._attached.read():
            pass  # A Python that fails says why on its stderr, which stays attached.
        return data

    def _feed_channel(self, sink: Sink) -> Awaitable[None]:
        return self._chosen._feed_channel(sink) if self._booted else super()._feed_channel(sink)

    async def _choose(self, held_back: list[bytes]) -> bytes:
        """Return whatever was printed in place of the answer."""
        secret = os.urandom(16)
        values = {"target": _TARGET, "secret": secret, "buffer": SEND_BUFFER, "answer": _ANSWER}
        self._attached.write(loader_input(_DIAL.format(loader=LOADER, **values)))
        if (printed := await self._attached.read()) != _ANSWER:
            self._held_back = None
            return printed
        if guest := self._mounted.accept(secret):
            self._chosen = SocketLink(guest)
            guest.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER)
            peer = guest.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            self.peer = _CREDENTIALS.unpack(peer)[0]
            self._chosen.write(_ANSWER)
        self._held_back = None
        self._chosen.write(b"".join(held_back))
        return b""

    def close_unused(self) -> None:
        """Call this once the guest is up, so that a sandbox holds one descriptor."""
        if self._chosen is not self._attached:
            self._attached.close()

    def write(self, data: bytes) -> None:
        if self._held_back is None:
            self._chosen.write(data)
        else:
            self._held_back.append(data)

    async def drain(self) -> None:
        await self._chosen.drain()

    def close(self) -> None:
        self._chosen.close()
        self._attached.close()

    def diagnostics(self) -> str:
        return self._attached.diagnostics()
