"""Find Podman's API socket, and define the provider and the runtime on it."""

from __future__ import annotations

import asyncio
import os
import re
import stat
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..._engine.client import Engine
from ..._engine.endpoint import Endpoint
from ..._engine.runtime import EngineProvider
from ..._engine.trials import reaches, require_isolation, throwaways
from .. import NAME_LABEL, Capability, SandboxInfo
from ..docker import DockerRuntime
from ..errors import BackendUnavailable
from ..utils import uninterrupted
from ._config import PodmanConfig
from ._container import OwnNetwork, PodmanContainer

_RUN = "/run"
_HOW_TO_START = (
    "Run `systemctl --user enable --now podman.socket` (as root, without --user) or "
    "`podman system service --time=0`, or set CONTAINER_HOST to unix:// and the socket's path."
)


class PodmanEngine(Engine):
    _how_to_start = _HOW_TO_START
    _how_to_get_in = "Run as the socket's owner, or start a rootless Podman of your own."
    _how_to_upgrade = "is not Podman 5 or newer. Upgrade it, or use another."
    how_to_isolate = (
        "netavark's iptables driver does that once any sandbox stops: set `firewall_driver = "
        '"nftables"` under [network] in containers.conf, stop all containers, and restart Podman.'
    )

    async def _greet(self) -> None:
        await super()._greet()
        version, engine = self.greeting.get("libpod-api-version"), self.endpoint.host
        if version is None:
            raise BackendUnavailable(
                f"The engine at {engine} is not Podman. Use the docker backend, or "
                "point `podman_host` or CONTAINER_HOST at Podman's socket."
            )
        if not re.match(r"[5-9]|\d\d", version):
            raise BackendUnavailable(f"The engine at {engine} {self._how_to_upgrade}")

    def _parse(self, answer: bytes) -> Any:
        return None if answer.strip() == b"OK" else super()._parse(answer)

    def _target(self, path: str, query: Mapping[str, object]) -> str:
        """Podman's own API has versions of its own."""
        target = super()._target(path, query)
        return target.replace(self._prefix, "/v4.0.0", 1) if path.startswith("/libpod/") else target


def find_endpoint(host: str | None) -> Endpoint:
    host = host or os.environ.get("CONTAINER_HOST", "").strip() or f"unix://{_usual_socket()}"
    if not host.startswith(("unix://", "tcp://")):
        # The address is not quoted, as an ssh:// one may hold a password.
        raise BackendUnavailable(
            "Podman's address, in `podman_host` or CONTAINER_HOST, must begin with unix:// or "
            "tcp://. For a Podman on another machine, forward its socket with `ssh -L`."
        )
    return Endpoint(host, product="Podman")


def _usual_socket() -> str:
    """Root's socket comes first only for root, as with the `podman` command."""
    own = os.environ.get("XDG_RUNTIME_DIR") or f"{_RUN}/user/{os.geteuid()}"
    folders = (own, _RUN) if os.geteuid() else (_RUN, own)
    paths = [os.path.abspath(f"{folder}/podman/podman.sock") for folder in folders]
    for path in paths:
        with suppress(OSError):
            if stat.S_ISSOCK(os.stat(path).st_mode):
                return path
    raise BackendUnavailable(
        f"Podman has no API socket that this user can see at {' or '.join(paths)}. {_HOW_TO_START}"
    )


class PodmanProvider(EngineProvider):
    config: PodmanConfig

    async def _connect(self) -> Engine:
        endpoint = find_endpoint(self.config.podman_host)
        return await PodmanEngine.connect(endpoint, self.config.response_timeout)

    async def _list(self, engine: Engine) -> list[SandboxInfo]:
        """A network that has outlived its container is listed too, so that `gc` finds it."""
        networks = await engine.get("/libpod/networks/json", filters={"label": [NAME_LABEL]})
        remains = [
            SandboxInfo.from_labels(
                self.config.type, network["labels"], network["created"], is_running=False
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
