from __future__ import annotations

import asyncio
import json
from datetime import datetime
from typing import Any

from ..._channel.link import Link
from ..._channel.runtime import RouteRequest
from ..._core.capabilities import Capability
from ..._core.errors import BackendUnavailable, SandboxError
from ..._core.owner import SandboxInfo
from ..._core.tasks import uninterrupted
from ..docker import DockerRuntime
from ..docker._container import Container, remove_container
from ..docker._engine import Engine, engine_errors
from ..docker._images import parse_env
from ..docker._isolation import reaches, require_isolation, stand_ins
from ..docker._network import EngineNetwork
from ._config import PodmanConfig
from ._container import PodmanContainer
from ._engine import open_engine
from ._network import list_networks, remove_network

# Podman shows these among a container's variables, but adds them only as it starts one.
_NEVER_COMMITTED = {"HOME", "HOSTNAME", "PATH"}


class PodmanRuntime(DockerRuntime):
    """Runs commands in a Podman container whose PID 1 is the guest."""

    config_class = PodmanConfig
    config: PodmanConfig
    capabilities = frozenset(Capability) - {Capability.COMPOSE}

    _optional = True
    _how_to_isolate = (
        "netavark's iptables driver does that once any sandbox stops: set `firewall_driver = "
        '"nftables"` under [network] in containers.conf, stop all containers, and restart Podman.'
    )
    _container_class = PodmanContainer

    async def _open_engine(self) -> Engine:
        return await open_engine(self.config.podman_host, self.config.response_timeout)

    async def _shared_network(self) -> EngineNetwork:
        """Here it is shared with nobody, and comes and goes with the container."""
        return EngineNetwork(self._engine, self.name, self.name, self.config.start_timeout)

    async def _start_guest(self, container: Container) -> Link:
        link = await container.attach()  # Podman sets the container up here already.
        if not self._has_route:  # No sooner, or its loopback would stay down.
            await self._move(is_open=False)
        await container.start()
        await self._boot(link)
        return link

    async def _set_route(self, request: RouteRequest) -> None:
        if request.is_open != self._has_route:
            with engine_errors(SandboxError, f"change the network of {self.name}"):
                if request.is_open:
                    await self._check_isolation()
                await self._move(request.is_open)

    async def _check_isolation(self) -> None:
        """With the iptables driver, a network that goes takes the rule that guards them all."""

        async def leaks() -> bool:
            async with stand_ins(self, None, None, None, runtime_class=PodmanRuntime) as made:
                one, other, third = made
                # Any start puts the rule back, so the two dial for as long as the third leaves.
                leaving = asyncio.create_task(third._move(is_open=False))
                try:
                    return await reaches(one, other, during=leaving)
                finally:
                    await uninterrupted(leaving)

        # Podman has no daemon whose restart would show.
        await require_isolation(self, self._engine.endpoint, [self.id], leaks)

    async def _move(self, is_open: bool) -> None:
        network = await self._shared_network()
        await (network.add if is_open else network.remove)(self.id)
        self._has_route = is_open

    def _commit_request(
        self, config: dict[str, Any], running: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, str]]:
        """Podman takes an empty field for one that was not given, and keeps the guest's.

        Nor can it unset a variable of the container's own, so that is left empty.
        """
        own = config.get("Env") or []
        added = parse_env(running["Env"]).keys() - parse_env(own).keys() - _NEVER_COMMITTED
        config = {**config, "Env": [*own, *(f"{name}=" for name in sorted(added))]}
        if config["Entrypoint"]:
            return config, {}
        if not config.get("Cmd"):  # With both empty, it would keep the guest's entrypoint.
            return config, {"changes": 'ENTRYPOINT [""]'}
        return config, {"changes": f"ENTRYPOINT []\nCMD {json.dumps(config['Cmd'])}"}

    async def _list(self) -> list[SandboxInfo]:
        """A network that has outlived its container is listed too, so that `gc` finds it."""
        with engine_errors(BackendUnavailable, "list its networks"):
            networks = await list_networks(await self._open_engine())
        remains = [
            SandboxInfo(
                type=self.config.type,
                id=network["name"],
                name=network["name"],
                created=datetime.fromisoformat(network["created"]).timestamp(),
                labels=network["labels"],
            )
            for network in networks
        ]
        return [*{found.name: found for found in remains + await super()._list()}.values()]

    async def _remove(self, sandbox: SandboxInfo) -> None:
        with engine_errors(SandboxError, f"remove {sandbox.name}"):
            engine = await self._open_engine()
            await remove_container(engine, sandbox.id, self.config.start_timeout)
            await remove_network(engine, sandbox.name, self.config.start_timeout)
