"""Find and remove all that belongs to a project, by its labels."""

from __future__ import annotations

import asyncio
import time
from typing import Any

from .._core.owner import NAME_LABEL, PROJECT_LABEL, SandboxInfo
from .._engine.client import Engine
from .._engine.container import Container, EngineResource, list_ours, project_of

# A request that Compose sent before it ended may take this long to show, or longer if the engine
# has been slow with the earlier ones.
_LATE_CREATES, _LATEST_CREATES = 2.0, 30.0
# No wait is sure to be long enough, so the project is removed again after this many seconds.
_SECOND_LOOK = 60.0


async def _networks_and_volumes(engine: Engine, label: str) -> list[tuple[str, dict[str, Any]]]:
    filters = {"label": [label]}
    networks = await engine.get("/networks", filters=filters) or ()
    volumes = (await engine.get("/volumes", filters=filters) or {}).get("Volumes") or ()
    return [
        *((f"/networks/{network['Id']}", network) for network in networks),
        *((f"/volumes/{volume['Name']}", volume) for volume in volumes),
    ]


async def list_projects(engine: Engine, backend: str) -> list[SandboxInfo]:
    """List the projects, even those of which only a network or a volume is left."""
    found = {}
    for _, part in await _networks_and_volumes(engine, PROJECT_LABEL):
        created = part.get("Created") or part["CreatedAt"]
        found[part["Labels"][PROJECT_LABEL]] = (created, part["Labels"])
    for container in await list_ours(engine, PROJECT_LABEL):
        if name := project_of(container):
            found.setdefault(name, (container["Created"], container["Labels"]))
    return [
        SandboxInfo.from_labels(backend, {**labels, NAME_LABEL: name}, at)
        for name, (at, labels) in found.items()
    ]


class ProjectResources(EngineResource):
    """This stands for the containers, networks and volumes of one project."""

    kind = "project"
    _settles_at = 0.0

    def expect_late_creates(self, worked_for: float) -> None:
        """Put off a removal, as the engine finishes requests that their sender has given up."""
        self._settles_at = time.monotonic() + min(max(worked_for, _LATE_CREATES), _LATEST_CREATES)
        self._may_come_back_until = self._settles_at + _SECOND_LOOK

    async def _delete(self) -> bool:
        await asyncio.sleep(self._settles_at - time.monotonic())
        engine, label = self._engine, f"{PROJECT_LABEL}={self.name}"
        removals = (
            Container(engine, found["Labels"][NAME_LABEL], self.timeout, found["Id"]).delete()
            for found in await list_ours(engine, label)
            if project_of(found) == self.name
        )
        outcomes = await asyncio.gather(*removals, return_exceptions=True)
        parts = await _networks_and_volumes(engine, label)
        deletions = (engine.delete(path, timeout=self.timeout) for path, _ in parts)
        outcomes += await asyncio.gather(*deletions, return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        return bool(outcomes)

    async def remove_orphan(self) -> None:
        """Compose may have been at work when the harness died, so this looks a second time."""
        await super().remove_orphan()
        await asyncio.sleep(_LATE_CREATES)
        await super().remove_orphan()
