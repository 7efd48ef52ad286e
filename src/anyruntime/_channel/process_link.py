"""Child processes whose stdin and stdout are one socket of ours."""

from __future__ import annotations

import asyncio
import os
import signal
import socket
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from .._core.forks import between_forks, keep_from_forks
from .._core.programs import wait_for_exit
from .._core.tasks import on_failure
from .._core.threads import in_thread
from .link import READ_SIZE, Streams
from .socket_link import SocketLink

# A Unix socket's buffer does not grow as TCP's does, and a small one slows bulk data.
_SEND_BUFFER = 1024 * 1024  # Linux doubles it, up to its limit net.core.wmem_max.
# A guest has this many seconds to end by itself once its stream is closed.
_GRACE = 1.0


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    for end in (pair := socket.socketpair()):
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
        keep_from_forks(end.fileno())
    return pair


def _start(argv: Sequence[str | Path], fd: int, **options: Any) -> subprocess.Popen[bytes]:
    return subprocess.Popen(argv, stdin=fd, stdout=fd, start_new_session=True, **options)


async def start_on_socket(
    argv: Sequence[str | Path], **options: Any
) -> tuple[subprocess.Popen[bytes], Streams]:
    """Start a program, and return asyncio's streams to it. `options` are those of Popen."""
    ours, theirs = _socket_pair()
    with theirs:
        with ours:
            reader, writer = await asyncio.open_unix_connection(sock=ours.dup(), limit=READ_SIZE)
        async with on_failure(writer.transport.abort):
            return _start(argv, theirs.fileno(), **options), (reader, writer)


class ProcessLink(SocketLink):
    """The stdin and stdout of a child process, such as Python itself or `ssh`."""

    process: subprocess.Popen[bytes]

    @classmethod
    async def open(
        cls,
        argv: Sequence[str | Path],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | Path = "/",
        pass_fds: Sequence[int] = (),
        on_start: Callable[[Self], object] | None = None,
    ) -> Self:
        """Start the program in a session of its own, which Ctrl-C spares. Raises OSError.

        With `on_start`, a thread starts it, so that a busy machine does not hold the event loop.
        That thread then passes it the link, which you must `end` even if this call is cancelled.
        Linux kills a program that asks to die with its parent as soon as that thread ends.
        """

        def start() -> None:
            link.process = _start(
                argv, theirs.fileno(), stderr=subprocess.PIPE, env=env, cwd=cwd, pass_fds=pass_fds
            )

        def start_and_tell(tell: Callable[[Self], object]) -> None:
            with between_forks():  # Popen would wait for a fork that held its pipe.
                start()
            tell(link)

        ours, theirs = _socket_pair()
        with theirs:
            async with on_failure(ours.close):
                link = cls(ours)
                if on_start:
                    await in_thread(start_and_tell, on_start, is_brief=True)
                else:
                    start()
        return link

    def diagnostics(self) -> str:
        """What the process has written to stderr so far."""
        if stderr := self.process.stderr:
            os.set_blocking(stderr.fileno(), False)
            self._note_stderr(stderr.read() or b"")
        return super().diagnostics()

    def close_stderr(self) -> None:
        """Free the descriptor that `diagnostics` reads, once the process has started well."""
        if self.process.stderr:
            self.process.stderr.close()
            self.process.stderr = None

    async def wait(self, timeout: float) -> int | None:
        """Return the exit code, or None if the process still runs after `timeout` seconds."""
        return await wait_for_exit(self.process, timeout)

    async def end(self, timeout: float = 10.0) -> None:
        """Close the link and reap the process. If it stays, it gets SIGTERM, then SIGKILL.

        `timeout` is how many seconds it has between the two.
        """
        self.close()
        self.close_stderr()
        if await self.wait(_GRACE) is None:
            self.process.terminate()
            self.process.send_signal(signal.SIGCONT)
            if await self.wait(timeout) is None:
                self.process.kill()
                await self.wait(_GRACE)
