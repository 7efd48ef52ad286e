"""A Compose project in a VM, whose calls go to the main service."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ..._core.endpoint import Endpoint
from ..._core.errors import SandboxError, SandboxGone, Unsupported
from ..._core.process import Job, Process
from ..._core.requests import (
    CommandRequest,
    PortRequest,
    ReadRequest,
    TransferRequest,
    WriteRequest,
)
from ..._core.results import Result
from ..._core.runtime import Runtime
from ._runtime import PrimeRuntime

if TYPE_CHECKING:
    from ._machine import Machine
    from ._project import RemoteProject


class PrimeComposeRuntime(PrimeRuntime):
    _project: RemoteProject

    async def _provision(self, machine: Machine) -> None:
        from ._project import RemoteProject

        self._project = project = RemoteProject(self, machine)
        await project.start()
        self.workdir, self.capabilities = project.workdir, project.capabilities

    def _image_in_use(self) -> str | None:
        return self._project._image_in_use()

    def _is_default_user(self, user: str) -> bool:
        return self._project._is_default_user(user)

    def _last_active(self) -> float:
        return self._project._last_active()

    def _on_end(self, why: SandboxGone) -> None:
        if self._deadlines:  # First, or the services would blame their engine.
            self._project._end(why)
        super()._on_end(why)

    async def _stop(self) -> None:
        if hasattr(self, "_project"):
            self._project._end(self._lifecycle.why_gone())
            await self._project._lifecycle.stop(quietly=True)
        await super()._stop()

    async def _alive(self) -> bool:
        return await self._project.alive()

    async def _run(self, request: CommandRequest) -> Result:
        return await self._project._run(request)

    async def _start_job(self, request: CommandRequest) -> Job:
        return await self._project._start_job(request)

    async def _spawn(self, request: CommandRequest) -> Process:
        return await self._project._spawn(request)

    async def _read(self, request: ReadRequest) -> bytes:
        return await self._project._read(request)

    async def _write(self, request: WriteRequest) -> None:
        await self._project._write(request)

    async def _upload(self, request: TransferRequest) -> None:
        await self._project._upload(request)

    async def _download(self, request: TransferRequest) -> None:
        await self._project._download(request)

    async def _expose(self, request: PortRequest) -> Endpoint:
        return await self._project._expose(request)

    async def _expose_publicly(self, request: PortRequest) -> Endpoint:
        raise Unsupported("A Compose service's port cannot be made public. Use plain expose().")

    async def _reach_host(self, request: PortRequest) -> Endpoint:
        return await self._project._reach_host(request)

    def _services(self) -> Mapping[str, Runtime]:
        if not hasattr(self, "_project"):
            raise SandboxError(f"Sandbox {self.name} has not started, so it has no services yet.")
        return self._project._services()
