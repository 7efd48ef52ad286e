"""The blocking forms of `Runtime`, `create` and the functions that list and remove sandboxes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Final, Self

from .._core import factory, inventory
from .._core.factory import DEFAULT_SPEC, Spec
from .._core.owner import SandboxInfo
from .._core.runtime import Runtime as AsyncRuntime
from ._handles import Endpoint, Job, Process, Session, Snapshot
from ._wrapper import ContextWrapper, blocking, blocking_as, call, forwarded

if TYPE_CHECKING:
    from .._core.arguments import StrPath
    from .._core.capabilities import Capability
    from .._core.config import NetworkPolicy, RuntimeConfig
    from .._core.runtime import Env, User


class Runtime(ContextWrapper[AsyncRuntime]):
    """The blocking form of `anyruntime.Runtime`. Its `with` block starts it and stops it."""

    id: Final[str] = forwarded("id")
    name: Final[str] = forwarded("name")
    workdir: Final[str] = forwarded("workdir")
    config: Final[RuntimeConfig] = forwarded("config")
    capabilities: Final[frozenset[Capability]] = forwarded("capabilities")
    network_policy: Final[NetworkPolicy] = forwarded("network_policy")

    stop = blocking(AsyncRuntime.stop)
    alive = blocking(AsyncRuntime.alive)
    run = blocking(AsyncRuntime.run)
    shell = blocking(AsyncRuntime.shell)
    read_bytes = blocking(AsyncRuntime.read_bytes)
    read_text = blocking(AsyncRuntime.read_text)
    write_bytes = blocking(AsyncRuntime.write_bytes)
    write_text = blocking(AsyncRuntime.write_text)
    upload = blocking(AsyncRuntime.upload)
    download = blocking(AsyncRuntime.download)
    set_network = blocking(AsyncRuntime.set_network)

    spawn = blocking_as(Process, AsyncRuntime.spawn)
    session = blocking_as(Session, AsyncRuntime.session)
    start_job = blocking_as(Job, AsyncRuntime.start_job)
    expose = blocking_as(Endpoint, AsyncRuntime.expose)
    reach_host = blocking_as(Endpoint, AsyncRuntime.reach_host)
    snapshot = blocking_as(Snapshot, AsyncRuntime.snapshot)

    @property
    def services(self) -> Mapping[str, Runtime]:
        return {name: Runtime(service) for name, service in self._inner.services.items()}

    def service(self, name: str) -> Runtime:
        return Runtime(self._inner.service(name))

    def bind(
        self, *, user: User | None = None, env: Env | None = None, cwd: StrPath | None = None
    ) -> Runtime:
        return Runtime(self._inner.bind(user=user, env=env, cwd=cwd))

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


def list_sandboxes(spec: Spec, **options: Any) -> list[SandboxInfo]:
    """The blocking form of `anyruntime.list_sandboxes`."""
    return call(inventory.list_sandboxes(spec, **options))


def list_snapshots(spec: Spec, **options: Any) -> list[Snapshot]:
    """The blocking form of `anyruntime.list_snapshots`."""
    return [*map(Snapshot, call(inventory.list_snapshots(spec, **options)))]


def remove_sandbox(spec: Spec, sandbox: SandboxInfo, **options: Any) -> None:
    """The blocking form of `anyruntime.remove_sandbox`."""
    call(inventory.remove_sandbox(spec, sandbox, **options))


def gc(spec: Spec, *, dry_run: bool = False, **options: Any) -> list[SandboxInfo]:
    """The blocking form of `anyruntime.gc`."""
    return call(inventory.gc(spec, dry_run=dry_run, **options))
