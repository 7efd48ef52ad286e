"""Define the provider and the runtime of the Podman backend."""

from __future__ import annotations

import asyncio
from datetime import datetime

from ..._engine.client import Engine
from ..._engine.isolation import reaches, require_isolation, throwaways
from ..._engine.provider import EngineProvider
from .. import NAME_LABEL, Capability, SandboxInfo
from ..docker import DockerRuntime
from ..utils import uninterrupted
from ._config import PodmanConfig
from ._container import OwnNetwork, PodmanContainer
from ._engine import PodmanEngine, find_endpoint


class PodmanProvider(EngineProvider):
    config: PodmanConfig

    async def _connect(self) -> Engine:
        endpoint = find_endpoint(self.config.podman_host)
        return await PodmanEngine.connect(endpoint, self.config.response_timeout)

    async def _list(self, engine: Engine) -> list[SandboxInfo]:
        """A network that has outlived its container is listed too, so that `gc` finds it."""
        networks = await engine.get("/libpod/networks/json", filters={"label": [NAME_LABEL]})
        remains = [
            SandboxInfo(
                type=self.config.type,
                id=network["name"],
                name=network["name"],
                created=datetime.fromisoformat(network["created"]).timestamp(),
                labels=network["labels"],
            )
            for network in networks
            if network["labels"][NAME_LABEL] == network["name"]
        ]
        return [*{found.name: found for found in remains + await super()._list(engine)}.values()]

    async def _remove(self, engine: Engine, sandbox: SandboxInfo) -> None:
        await super()._remove(engine, sandbox)
        await OwnNetwork(engine, sandbox.name, self.config.start_timeout).delete()


class PodmanRuntime(DockerRuntime):
    """Run commands in a Podman container whose PID 1 is the guest."""

    config_class = PodmanConfig
    config: PodmanConfig
    provider_class = PodmanProvider
    capabilities = frozenset(Capability) - {Capability.COMPOSE}

    _optional = True
    _container_class = PodmanContainer

    async def _check_route(self, is_open: bool) -> None:
        """Podman's networks have no resolver that could leak, so only opening needs a check."""
        if is_open:
            await self._check_isolation()

    async def _check_isolation(self) -> None:
        """With the iptables driver, a network that goes takes the rule that guards them all."""

        async def leaks() -> bool:
            async with throwaways(self._testbed, None, None, None) as (one, other, third):
                # Any start puts the rule back, so the two dial for as long as the third leaves.
                leaving = asyncio.create_task(third._container.set_route(is_open=False))
                try:
                    return await reaches(one, other, during=leaving)
                finally:
                    await uninterrupted(leaving)

        # Podman has no daemon whose restart would show.
        await require_isolation(self, self._engine, self._engine.endpoint, [self.id], leaks)
