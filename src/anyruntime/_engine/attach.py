"""Use the stdin and stdout of a container, or of a further program in it, as a Link."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .._channel.link import StreamLink, Streams
from .client import Engine

_HEADER_SIZE = 8
_STDOUT = 1


class Demultiplexer:
    """Split the engine's frames, each a stream number, three zeros, a length and the bytes."""

    def __init__(self) -> None:
        self._header = b""
        self._remaining = 0
        self._is_stdout = False

    def feed(self, data: bytes, on_stderr: Callable[[bytes], object] | None = None) -> bytes:
        """Return the part of `data` that is stdout, without waiting for whole frames.

        Without `on_stderr`, stderr counts as stdout.
        """
        stdout = []
        rest = memoryview(data)
        while rest:
            if self._remaining:
                part, rest = rest[: self._remaining], rest[self._remaining :]
                self._remaining -= len(part)
                if self._is_stdout or not on_stderr:
                    stdout.append(part)
                else:
                    on_stderr(bytes(part))
                continue
            missing = _HEADER_SIZE - len(self._header)
            self._header, rest = self._header + rest[:missing], rest[missing:]
            if len(self._header) == _HEADER_SIZE:
                self._is_stdout = self._header[0] == _STDOUT
                self._remaining = int.from_bytes(self._header[4:], "big")
                self._header = b""
        return b"".join(stdout)


class AttachLink(StreamLink):
    def __init__(self, streams: Streams) -> None:
        super().__init__(*streams)
        self._frames = Demultiplexer()

    async def read(self) -> bytes:
        stdout = b""
        while not stdout and (data := await super().read()):
            stdout = self._frames.feed(data, self._note_stderr)
        return stdout


async def exec_in(engine: Engine, container: str, argv: Sequence[str], user: str) -> AttachLink:
    """Start a program in a running container. An empty `user` is the container's own."""
    attached = dict.fromkeys(("AttachStdin", "AttachStdout", "AttachStderr"), True)
    body = {"Cmd": argv, "User": user, "WorkingDir": "/", **attached}
    made = await engine.post(f"/containers/{container}/exec", body, repeatable=True)
    return AttachLink(await engine.upgrade(f"/exec/{made['Id']}/start", {"Detach": False}))
