"""The blocking forms of the objects that a Runtime's methods return."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from typing import Final

from .._core import endpoint, process, session, snapshots
from ._wrapper import ContextWrapper, T, Wrapper, blocking, call, forwarded


def _blocking_chunks(chunks: AsyncIterator[T]) -> Iterator[T]:
    async def next_chunk() -> T | None:
        return await anext(chunks, None)

    return iter(lambda: call(next_chunk()), None)


class Endpoint(ContextWrapper[endpoint.Endpoint]):
    """The blocking form of `anyruntime.Endpoint`. Leaving its `with` block closes it."""

    close = blocking(endpoint.Endpoint.close)

    def __init__(self, inner: endpoint.Endpoint) -> None:
        super().__init__(inner)
        self.host, self.port, self.url = inner.host, inner.port, inner.url


class Job(Wrapper[process.Job]):
    """The blocking form of `anyruntime.Job`."""

    poll = blocking(process.Job.poll)
    wait = blocking(process.Job.wait)
    kill = blocking(process.Job.kill)


class Process(ContextWrapper[process.Process]):
    """The blocking form of `anyruntime.Process`. Leaving its `with` block kills it."""

    returncode: Final[int | None] = forwarded("returncode")

    write = blocking(process.Process.write)
    close_stdin = blocking(process.Process.close_stdin)
    wait = blocking(process.Process.wait)
    terminate = blocking(process.Process.terminate)
    kill = blocking(process.Process.kill)
    resize = blocking(process.Process.resize)

    @property
    def stdout(self) -> Iterator[bytes]:
        return _blocking_chunks(self._inner.stdout)

    @property
    def stderr(self) -> Iterator[bytes]:
        return _blocking_chunks(self._inner.stderr)

    def stdout_text(self) -> Iterator[str]:
        return _blocking_chunks(self._inner.stdout_text())

    def stderr_text(self) -> Iterator[str]:
        return _blocking_chunks(self._inner.stderr_text())


class Session(ContextWrapper[session.Session]):
    """The blocking form of `anyruntime.Session`. Leaving its `with` block closes it."""

    shell: Final[str] = forwarded("shell")
    returncode: Final[int | None] = forwarded("returncode")

    run = blocking(session.Session.run)
    close = blocking(session.Session.close)


class Snapshot(Wrapper[snapshots.Snapshot]):
    """The blocking form of `anyruntime.Snapshot`."""

    delete = blocking(snapshots.Snapshot.delete)

    def __init__(self, inner: snapshots.Snapshot) -> None:
        super().__init__(inner)
        self.id, self.created, self.source = inner.id, inner.created, inner.source
        self.type = inner.type

    def __eq__(self, other: object) -> bool:
        return self._inner == other._inner if isinstance(other, Snapshot) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._inner)
