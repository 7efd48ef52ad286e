"""Finding and removing all that belongs to a project, by its labels."""

from __future__ import annotations

import asyncio
import time
from datetime import datetime
from typing import Any

from ...._core.owner import NAME_LABEL, PROJECT_LABEL, SandboxInfo
from .._container import WATCHDOG_PATIENCE, list_ours, project_of, remove_container, until_removed
from .._engine import Engine, repeated_on_gateway_errors

# How long a request that Compose sent before it died may take to show.
_LATE_CREATES = 2.0


async def _networks_and_volumes(engine: Engine, label: str) -> list[tuple[str, dict[str, Any]]]:
    filters = {"label": [label]}
    networks = await engine.get("/networks", filters=filters) or ()
    volumes = (await engine.get("/volumes", filters=filters) or {}).get("Volumes") or ()
    return [
        *((f"/networks/{network['Id']}", network) for network in networks),
        *((f"/volumes/{volume['Name']}", volume) for volume in volumes),
    ]


async def list_projects(engine: Engine, backend: str) -> list[SandboxInfo]:
    """Also those of which only a network or a volume is left."""
    found = {}
    for _, part in await _networks_and_volumes(engine, PROJECT_LABEL):
        created = datetime.fromisoformat(part.get("Created") or part["CreatedAt"]).timestamp()
        found[part["Labels"][PROJECT_LABEL]] = (created, part["Labels"])
    for container in await list_ours(engine, PROJECT_LABEL):
        if name := project_of(container):
            found.setdefault(name, (container["Created"], container["Labels"]))
    return [
        SandboxInfo(
            type=backend, id=name, name=name, created=at, labels={**labels, NAME_LABEL: name}
        )
        for name, (at, labels) in found.items()
    ]


@repeated_on_gateway_errors
async def remove_project(engine: Engine, name: str, timeout: float) -> None:
    label = f"{PROJECT_LABEL}={name}"
    containers = [c["Id"] for c in await list_ours(engine, label) if project_of(c) == name]
    removals = (remove_container(engine, container, timeout) for container in containers)
    failures = await asyncio.gather(*removals, return_exceptions=True)
    parts = await _networks_and_volumes(engine, label)
    deletions = (engine.call("DELETE", path, timeout=timeout) for path, _ in parts)
    failures += await asyncio.gather(*deletions, return_exceptions=True)
    for failure in failures:
        if failure and getattr(failure, "status", None) != 404:
            raise failure


async def remove_orphaned_project(at: dict[str, Any], name: str, in_doubt: bool) -> None:
    """Run by the watchdog. In doubt, Compose was at work when the harness died."""
    began = time.monotonic()

    async def attempt(engine: Engine) -> bool:
        waited = time.monotonic() - began
        await remove_project(engine, name, WATCHDOG_PATIENCE)
        return not in_doubt or waited > _LATE_CREATES

    await until_removed(at, attempt)
