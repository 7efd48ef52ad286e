from __future__ import annotations

from typing import TYPE_CHECKING

from ..._compose.support import ComposeSupport
from .. import (
    Capability,
    CommandRequest,
    Endpoint,
    Job,
    NetworkRequest,
    PortRequest,
    Process,
    ReadRequest,
    Result,
    Runtime,
    SandboxGone,
    Snapshot,
    SnapshotRequest,
    TransferRequest,
    Unsupported,
    WriteRequest,
)
from ._config import PrimeConfig
from ._egress import egress_lists
from ._provider import PrimeProvider, load_sdk

if TYPE_CHECKING:
    from ._engine_in_vm import EngineInVM
    from ._machine import Machine


class _InVM(Runtime):
    """The calls as they go to the VM itself."""

    config: PrimeConfig
    _machine: Machine

    def _image_in_use(self) -> str | None:
        return self._machine.image if self.config.snapshot else self.config._vm_image()

    async def _stop(self) -> None:
        if hasattr(self, "_machine"):
            await self._machine.stop(self._lifecycle.why_gone())

    async def _alive(self) -> bool:
        return await self._machine.alive()

    async def _run(self, request: CommandRequest) -> Result:
        return await self._machine.run(request)

    async def _start_job(self, request: CommandRequest) -> Job:
        return await self._machine.start_job(request)

    async def _spawn(self, request: CommandRequest) -> Process:
        return await self._machine.spawn(request)

    async def _read(self, request: ReadRequest) -> bytes:
        return await self._machine.read(request)

    async def _write(self, request: WriteRequest) -> None:
        await self._machine.write(request)

    async def _upload(self, request: TransferRequest) -> None:
        await self._machine.upload(request)

    async def _download(self, request: TransferRequest) -> None:
        await self._machine.download(request)

    async def _expose(self, request: PortRequest) -> Endpoint:
        return await self._machine.relay.expose(request.port)

    async def _reach_host(self, request: PortRequest) -> Endpoint:
        return await self._machine.relay.reach_host(request.port, request.at)


class PrimeRuntime(ComposeSupport, _InVM):
    """Runs commands in a VM on Prime Intellect's platform, or in a Compose project in that VM."""

    config_class = PrimeConfig
    config: PrimeConfig
    provider_class = PrimeProvider
    capabilities = frozenset(Capability)
    billed = True

    _engine_in_vm: EngineInVM | None = None
    _has_started = False

    def __init__(self, config: PrimeConfig) -> None:
        super().__init__(config)
        egress_lists(config.network)  # It refuses what Prime cannot enforce.

    async def _load(self) -> Machine:
        """Read the credentials, and make no request."""
        if not hasattr(self, "_machine"):
            await load_sdk()
            from ._machine import Machine

            self._machine = Machine(self.config, self.name)
        return self._machine

    async def _check_available(self) -> None:
        await self._load()  # The probe shows the platform's URL even if the key is rejected.
        await super()._check_available()

    def _platform_url(self) -> str | None:
        return self._machine.credentials.endpoint if hasattr(self, "_machine") else None

    async def _start(self) -> None:
        machine = await self._load()
        if self.config.compose:
            from ._engine_in_vm import EngineInVM

            self._engine_in_vm = EngineInVM(self.config, machine, self._on_end)
            await self._start_compose_project(self._engine_in_vm.project(self))
        else:
            await machine.start(self._on_end)
            self.workdir = machine.workdir
        self.id, self._has_started = machine.box.id, True
        await self._lifecycle.keep_deadlines(self._last_active)  # Prime's own are whole minutes.

    def _on_end(self, why: SandboxGone) -> None:
        if self._has_started:  # A start that is under way fails by itself.
            if self._compose_project:  # It comes first, or the services would blame their engine.
                self._compose_project.end(why)
            self._lifecycle.end(why)

    def _last_active(self) -> float:
        if self._compose_project:
            return self._compose_project.last_active()
        return max(self._machine.box.last_active(), self._machine.relay.last_active())

    async def _stop(self) -> None:
        if self._compose_project:
            self._compose_project.end(self._lifecycle.why_gone())
        if self._engine_in_vm:
            await self._engine_in_vm.close()
        await super()._stop()

    async def _expose_publicly(self, request: PortRequest) -> Endpoint:
        if self._compose_project:
            raise Unsupported("A Compose service's port cannot be made public. Use plain expose().")
        return await self._machine.public_ports.expose(request.port)

    async def _set_network(self, request: NetworkRequest) -> None:
        await self._machine.set_network(request.policy)

    async def _snapshot(self, request: SnapshotRequest) -> Snapshot:
        return await self._machine.snapshot(self, request.keep)
