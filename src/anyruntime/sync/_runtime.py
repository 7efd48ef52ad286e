"""The blocking forms of `Runtime`, of the objects that it returns, and of the functions."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Final, Self

from .._core import endpoint, factory, inventory, process, session, snapshots
from .._core.factory import DEFAULT_SPEC, Spec
from .._core.owner import SandboxInfo
from .._core.runtime import Runtime as AsyncRuntime
from .._core.shared_snapshots import stop_all
from ._callbacks import off_the_loop
from ._terminal import Terminal
from ._wrapper import ContextWrapper, T, Wrapper, blocking, blocking_as, call, forwarded

if TYPE_CHECKING:
    from .._core.arguments import StrPath
    from .._core.capabilities import Capability
    from .._core.config import NetworkPolicy, RuntimeConfig
    from .._core.event_types import Event
    from .._core.runtime import Env, User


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


class Runtime(ContextWrapper[AsyncRuntime]):
    """The blocking form of `anyruntime.Runtime`. Its `with` block starts it and stops it."""

    id: Final[str] = forwarded("id")
    name: Final[str] = forwarded("name")
    workdir: Final[str] = forwarded("workdir")
    config: Final[RuntimeConfig] = forwarded("config")
    capabilities: Final[frozenset[Capability]] = forwarded("capabilities")
    network_policy: Final[NetworkPolicy] = forwarded("network_policy")
    is_owner: Final[bool] = forwarded("is_owner")

    stop = blocking(AsyncRuntime.stop)
    detach = blocking(AsyncRuntime.detach)
    set_lifetime = blocking(AsyncRuntime.set_lifetime)
    alive = blocking(AsyncRuntime.alive)
    run = blocking(AsyncRuntime.run)
    shell = blocking(AsyncRuntime.shell)
    read_bytes = blocking(AsyncRuntime.read_bytes)
    read_text = blocking(AsyncRuntime.read_text)
    write_bytes = blocking(AsyncRuntime.write_bytes)
    write_text = blocking(AsyncRuntime.write_text)
    upload = blocking(AsyncRuntime.upload)
    download = blocking(AsyncRuntime.download)
    stat = blocking(AsyncRuntime.stat)
    exists = blocking(AsyncRuntime.exists)
    list_dir = blocking(AsyncRuntime.list_dir)
    make_dir = blocking(AsyncRuntime.make_dir)
    move = blocking(AsyncRuntime.move)
    remove = blocking(AsyncRuntime.remove)
    usage = blocking(AsyncRuntime.usage)
    set_network = blocking(AsyncRuntime.set_network)

    spawn = blocking_as(Process, AsyncRuntime.spawn)
    session = blocking_as(Session, AsyncRuntime.session)
    terminal = blocking_as(Terminal, AsyncRuntime.terminal)
    start_job = blocking_as(Job, AsyncRuntime.start_job)
    expose = blocking_as(Endpoint, AsyncRuntime.expose)
    reach_host = blocking_as(Endpoint, AsyncRuntime.reach_host)
    reach_url = blocking_as(Endpoint, AsyncRuntime.reach_url)
    snapshot = blocking_as(Snapshot, AsyncRuntime.snapshot)

    @property
    def services(self) -> Mapping[str, Runtime]:
        return {name: Runtime(service) for name, service in self._inner.services.items()}

    def service(self, name: str) -> Runtime:
        return Runtime(self._inner.service(name))

    def on_event(self, callback: Callable[[Event], object]) -> Callable[[], None]:
        """The blocking form of `anyruntime.Runtime.on_event`. `callback` runs on another thread.

        A command or a file call waits up to a second for it to take the event.
        """
        return self._inner._event_listeners.add(off_the_loop(callback), is_awaited=True)

    def bind(
        self, *, user: User | None = None, env: Env | None = None, cwd: StrPath | None = None
    ) -> Runtime:
        return Runtime(self._inner.bind(user=user, env=env, cwd=cwd))

    def fork(self, n: int, *, require: Iterable[str] = (), **options: Any) -> list[Runtime]:
        """The blocking form of `anyruntime.Runtime.fork`."""
        copies: list[AsyncRuntime] = []

        async def fork() -> None:
            copies.extend(await self._inner.fork(n, require=require, **options))

        try:
            call(fork())
        except KeyboardInterrupt:  # It may have come just as the fork succeeded.
            call(stop_all(copy._lifecycle for copy in copies))
            raise
        return [*map(Runtime, copies)]

    def start(self) -> Self:
        started: list[AsyncRuntime] = []

        async def start() -> None:
            started.append(await self._inner.start())

        try:
            call(start())
        except KeyboardInterrupt:  # It may have come just as the start succeeded.
            if started and not self._inner._defaults.is_view:
                call(self._inner._lifecycle.withdraw())
            raise
        return self

    def __enter__(self) -> Self:
        return self.start()


def create(spec: Spec = DEFAULT_SPEC, *, require: Iterable[str] = (), **options: Any) -> Runtime:
    """Return an unstarted blocking Runtime. The arguments are those of `anyruntime.create`."""
    return Runtime(factory.create(spec, require=require, **options))


def connect(spec: Spec, name_or_id: str, *, require: Iterable[str] = (), **options: Any) -> Runtime:
    """The blocking form of `anyruntime.connect`."""
    return Runtime(call(inventory.connect(spec, name_or_id, require=require, **options)))


def list_snapshots(spec: Spec, **options: Any) -> list[Snapshot]:
    """The blocking form of `anyruntime.list_snapshots`."""
    return [*map(Snapshot, call(inventory.list_snapshots(spec, **options)))]


def list_sandboxes(spec: Spec, **options: Any) -> list[SandboxInfo]:
    """The blocking form of `anyruntime.list_sandboxes`."""
    return call(inventory.list_sandboxes(spec, **options))


def remove_sandbox(spec: Spec, sandbox: SandboxInfo, **options: Any) -> None:
    """The blocking form of `anyruntime.remove_sandbox`."""
    call(inventory.remove_sandbox(spec, sandbox, **options))


def gc(spec: Spec, *, dry_run: bool = False, **options: Any) -> list[SandboxInfo]:
    """The blocking form of `anyruntime.gc`."""
    return call(inventory.gc(spec, dry_run=dry_run, **options))
