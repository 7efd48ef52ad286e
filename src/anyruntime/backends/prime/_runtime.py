from __future__ import annotations

import asyncio
from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING

from ..._core.capabilities import Capability
from ..._core.endpoint import Endpoint
from ..._core.errors import (
    BackendUnavailable,
    SandboxError,
    SandboxGone,
    Unsupported,
    gone,
    printable,
)
from ..._core.lifecycle import expiry
from ..._core.owner import SandboxInfo
from ..._core.process import Job, Process
from ..._core.requests import (
    CommandRequest,
    NetworkRequest,
    PortRequest,
    ReadRequest,
    SnapshotRequest,
    TransferRequest,
    WriteRequest,
)
from ..._core.results import Result
from ..._core.runtime import Runtime
from ..._core.snapshots import Snapshot
from ..._core.tasks import cancel_all, in_thread
from ._config import PrimeConfig
from ._egress import egress_lists

if TYPE_CHECKING:
    from ._machine import Machine
    from ._project import RemoteProject


class PrimeRuntime(Runtime):
    """Runs commands in a VM on Prime Intellect's platform."""

    config_class = PrimeConfig
    config: PrimeConfig
    capabilities = frozenset(Capability)
    billed = True

    _machine: Machine
    _project: RemoteProject | None = None
    """With `compose`, it takes the calls that would go to the VM."""
    _deadlines: asyncio.Task[None] | None = None

    def __init__(self, config: PrimeConfig) -> None:
        if config.compose:
            self.capabilities -= {Capability.SNAPSHOTS}
        super().__init__(config)
        egress_lists(config.network)  # It refuses what Prime cannot enforce.

    async def _load(self) -> Machine:
        """Reads the credentials, and makes no request."""
        if not hasattr(self, "_machine"):
            try:
                module = await in_thread(import_module, "._machine", __package__)
            except ImportError as error:
                raise BackendUnavailable(
                    f"Prime's SDK cannot be imported: {printable(str(error), 500).rstrip('.')}. "
                    "Reinstall prime-sandboxes."
                ) from None
            self._machine = module.Machine(self.config, self.name)
        return self._machine

    async def _check_available(self) -> None:
        await (await self._load()).check_key()

    async def _check_tools(self, capability: Capability) -> None:
        if capability is Capability.COMPOSE:
            from ..._compose.program import Program

            await Program.find()

    def _image_in_use(self) -> str | None:
        if self._project:
            return self._project._image_in_use()
        return self._machine.image if self.config.snapshot else self.config._vm_image()

    def _is_default_user(self, user: str) -> bool:
        return self._project is not None and self._project._is_default_user(user)

    def _services(self) -> Mapping[str, Runtime]:
        if self.config.compose and not self._project:
            raise SandboxError(f"Sandbox {self.name} has not started, so it has no services yet.")
        return self._project._services() if self._project else {}

    def _platform_url(self) -> str | None:
        return self._machine.credentials.endpoint if hasattr(self, "_machine") else None

    async def _start(self) -> None:
        machine = await self._load()
        await self._provision(machine)
        self.id = machine.box.id
        self._deadlines = asyncio.create_task(self._keep_deadlines())
        await asyncio.sleep(0)  # It must have begun, to notice the end of the event loop.

    async def _provision(self, machine: Machine) -> None:
        if self.config.compose:
            from ._project import RemoteProject

            self._project = project = RemoteProject(self, machine)
            await project.start()
            self.workdir = project.workdir
            self.capabilities &= project.capabilities
        else:
            await machine.start(self._on_end)
            self.workdir = machine.workdir

    def _on_end(self, why: SandboxGone) -> None:
        if self._deadlines:  # A start that is under way fails by itself.
            if self._project:  # First, or the services would blame their engine.
                self._project._end(why)
            self._lifecycle.end(why)

    def _last_active(self) -> float:
        if self._project:
            return self._project._last_active()
        return max(self._machine.box.last_active(), self._machine.relay.last_active())

    async def _keep_deadlines(self) -> None:
        """To the second. The platform's own are whole minutes, and outlast the harness."""
        try:
            reason = await expiry(self.config.lifetime, self.config.idle_timeout, self._last_active)
        except asyncio.CancelledError:
            if self._lifecycle.running:  # The event loop is ending, and the bill would not.
                self._deadlines = None
                self._lifecycle.end(gone(self.name, "stopped", "its event loop ended"))
                await self._lifecycle.stop(quietly=True)
            raise
        self._lifecycle.end(gone(self.name, reason))

    async def _stop(self) -> None:
        if self._project:
            self._project._end(self._lifecycle.why_gone())
            await self._project._lifecycle.stop(quietly=True)
        await cancel_all([self._deadlines] if self._deadlines else [])
        if hasattr(self, "_machine"):
            await self._machine.stop(self._lifecycle.why_gone())

    async def _alive(self) -> bool:
        return await (self._project or self._machine).alive()

    async def _run(self, request: CommandRequest) -> Result:
        return await (self._project._run if self._project else self._machine.run)(request)

    async def _start_job(self, request: CommandRequest) -> Job:
        return await (self._project._start_job if self._project else self._machine.start_job)(
            request
        )

    async def _spawn(self, request: CommandRequest) -> Process:
        return await (self._project._spawn if self._project else self._machine.spawn)(request)

    async def _read(self, request: ReadRequest) -> bytes:
        return await (self._project._read if self._project else self._machine.read)(request)

    async def _write(self, request: WriteRequest) -> None:
        await (self._project._write if self._project else self._machine.write)(request)

    async def _upload(self, request: TransferRequest) -> None:
        await (self._project._upload if self._project else self._machine.upload)(request)

    async def _download(self, request: TransferRequest) -> None:
        await (self._project._download if self._project else self._machine.download)(request)

    async def _expose(self, request: PortRequest) -> Endpoint:
        if self._project:
            return await self._project._expose(request)
        return await self._machine.relay.expose(request.port)

    async def _expose_publicly(self, request: PortRequest) -> Endpoint:
        if self._project:
            raise Unsupported("A Compose service's port cannot be made public. Use plain expose().")
        return await self._machine.public_ports.expose(request.port)

    async def _reach_host(self, request: PortRequest) -> Endpoint:
        if self._project:
            return await self._project._reach_host(request)
        return await self._machine.relay.reach_host(request.port, request.at)

    async def _set_network(self, request: NetworkRequest) -> None:
        await self._machine.set_network(request.policy)

    async def _snapshot(self, request: SnapshotRequest) -> Snapshot:
        return await self._machine.snapshot(self, request.keep)

    async def _list_snapshots(self) -> list[Snapshot]:
        return await (await self._load()).list_snapshots(self)

    async def _remove_snapshot(self, snapshot_id: str) -> None:
        await (await self._load()).remove_snapshot(snapshot_id)

    async def _list(self) -> list[SandboxInfo]:
        return await (await self._load()).list_ours()

    async def _remove(self, sandbox: SandboxInfo) -> None:
        await (await self._load()).remove(sandbox)
