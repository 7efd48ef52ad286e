"""Give a backend the capability `compose`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, cast

from .._core.capabilities import Capability
from .._core.config import RuntimeConfig
from .._core.endpoint import Endpoint
from .._core.errors import SandboxError
from .._core.process import Job, Process
from .._core.requests import (
    CommandRequest,
    PortRequest,
    ReadRequest,
    TransferRequest,
    WriteRequest,
)
from .._core.results import Result
from .._core.runtime import Runtime

if TYPE_CHECKING:
    from .project import Project


class ComposeSupport(Runtime):
    """Send each call to the project's main service or, with no project, to the next base class."""

    _compose_project: Project | None = None

    def __init__(self, config: RuntimeConfig) -> None:
        if config.compose:
            self.capabilities -= {Capability.SNAPSHOTS}
        super().__init__(config)

    @property
    def __target(self) -> Runtime:
        project = self._compose_project
        return (project and project.main) or cast(Runtime, super())

    async def _start_compose_project(self, project: Project) -> None:
        self._compose_project = project
        main = await project.start()
        self.id, self.workdir = main.id, main.workdir
        self.capabilities &= main.capabilities

    async def _stop(self) -> None:
        try:
            if self._compose_project:
                await self._compose_project.stop()
        finally:
            await cast(Runtime, super())._stop()

    def _services(self) -> Mapping[str, Runtime]:
        if not self.config.compose:
            return {}
        if not (self._compose_project and self._compose_project.main):
            raise SandboxError(f"Sandbox {self.name} has not started, so it has no services yet.")
        return self._compose_project.services

    def _image_in_use(self) -> str | None:
        project = self._compose_project
        return project.testbed.image.name if project else super()._image_in_use()

    def _is_default_user(self, user: str) -> bool:
        return self.__target._is_default_user(user)

    async def _alive(self) -> bool:
        return await self.__target._alive()

    async def _run(self, request: CommandRequest) -> Result:
        return await self.__target._run(request)

    async def _start_job(self, request: CommandRequest) -> Job:
        return await self.__target._start_job(request)

    async def _spawn(self, request: CommandRequest) -> Process:
        return await self.__target._spawn(request)

    async def _read(self, request: ReadRequest) -> bytes:
        return await self.__target._read(request)

    async def _write(self, request: WriteRequest) -> None:
        await self.__target._write(request)

    async def _upload(self, request: TransferRequest) -> None:
        await self.__target._upload(request)

    async def _download(self, request: TransferRequest) -> None:
        await self.__target._download(request)

    async def _expose(self, request: PortRequest) -> Endpoint:
        return await self.__target._expose(request)

    async def _reach_host(self, request: PortRequest) -> Endpoint:
        return await self.__target._reach_host(request)
