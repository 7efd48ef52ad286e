"""Define the provider and the runtime of the Docker backend."""

from __future__ import annotations

from typing import ClassVar

from ..._compose.resources import ProjectResources, list_projects
from ..._compose.support import ComposeSupport
from ..._engine.client import Engine
from ..._engine.endpoint import find_endpoint
from ..._engine.runtime import ContainerRuntime, EngineProvider
from .. import Capability, NetworkRequest, SandboxInfo
from ._config import DockerConfig


class DockerProvider(EngineProvider):
    config: DockerConfig

    async def _connect(self) -> Engine:
        endpoint = find_endpoint(self.config.docker_host, self.config.docker_context)
        return await Engine.connect(endpoint, self.config.response_timeout)

    async def _list(self, engine: Engine) -> list[SandboxInfo]:
        return await list_projects(engine, self.config.type) + await super()._list(engine)

    async def _remove(self, engine: Engine, sandbox: SandboxInfo) -> None:
        if sandbox.id == sandbox.name:  # Only a project has no id of its own.
            await ProjectResources(engine, sandbox.name, self.config.start_timeout).delete()
        else:
            await super()._remove(engine, sandbox)


class DockerRuntime(ComposeSupport, ContainerRuntime):
    """Run commands in a container whose PID 1 is the guest, or in a Compose project."""

    config_class = DockerConfig
    config: DockerConfig
    provider_class: ClassVar[type[EngineProvider]] = DockerProvider
    capabilities = frozenset(Capability)

    async def _start(self) -> None:
        if not self.config.compose:
            return await super()._start()
        from ..._compose.project import EngineHost, Project  # It is slow to import.

        project = Project(self, self.config, EngineHost(self._open_engine))
        await self._start_compose_project(project)
        return await self._lifecycle.keep_deadlines(project.last_active)

    async def _set_network(self, request: NetworkRequest) -> None:
        if self._compose_project:
            await self._compose_project.set_network(request.policy)
        else:
            await super()._set_network(request)
