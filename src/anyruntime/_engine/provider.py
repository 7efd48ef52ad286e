"""List and remove the containers and the snapshots of an engine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from .._core.config import DEFAULT_IMAGE
from .._core.errors import BackendUnavailable
from .._core.owner import NAME_LABEL, SandboxInfo
from .._core.provider import Provider
from .._core.snapshots import Snapshot
from . import snapshots
from .client import Engine, engine_errors
from .config import ContainerConfig
from .container import Container, list_ours, project_of
from .images import find_image, not_local


class EngineProvider(Provider, ABC):
    config: ContainerConfig

    @abstractmethod
    async def _connect(self) -> Engine:
        """Return a client of the engine that the config names. The caller closes it."""

    @asynccontextmanager
    async def _connected(self, action: str) -> AsyncIterator[Engine]:
        engine = await self._connect()
        try:
            with engine_errors(BackendUnavailable, action):
                yield engine
        finally:
            await engine.close()

    async def check_available(self) -> None:
        config = self.config
        image = config.image or DEFAULT_IMAGE
        has_other_source = config.dockerfile or config.compose or config.snapshot
        async with self._connected(f"look up the image {image}") as engine:
            must_be_local = config.pull == "never" and not has_other_source
            if must_be_local and not await find_image(engine, image):
                raise BackendUnavailable(not_local(engine, image))

    async def list_sandboxes(self) -> list[SandboxInfo]:
        async with self._connected("list its containers") as engine:
            return await self._list(engine)

    async def _list(self, engine: Engine) -> list[SandboxInfo]:
        return [
            SandboxInfo(
                type=self.config.type,
                id=container["Id"],
                name=container["Labels"][NAME_LABEL],
                created=container["Created"],
                labels=container["Labels"],
            )
            for container in await list_ours(engine)
            if not project_of(container)
        ]

    async def remove_sandbox(self, sandbox: SandboxInfo) -> None:
        async with self._connected(f"remove {sandbox.name}") as engine:
            await self._remove(engine, sandbox)

    async def _remove(self, engine: Engine, sandbox: SandboxInfo) -> None:
        await Container(engine, sandbox.name, self.config.start_timeout, sandbox.id).delete()

    async def list_snapshots(self) -> list[Snapshot]:
        async with self._connected("list its images") as engine:
            return await snapshots.list_ours(engine, self)

    async def remove_snapshot(self, snapshot_id: str) -> None:
        async with self._connected(f"remove the snapshot {snapshot_id}") as engine:
            await snapshots.remove(engine, snapshot_id)
