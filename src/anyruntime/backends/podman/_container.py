"""Give each container a network of its own, which is made before it and removed after it.

Podman cannot keep the containers of one network apart, but it can keep networks apart, and its
stock address pools hold some 42,000 of them.
"""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from pathlib import PurePosixPath
from typing import Any

from ..._engine.client import Engine, EngineError, EngineUnreachable
from ..._engine.container import EXIT_NEWS_WAIT, Container, EngineResource, exit_of, wait_for_exit
from ..._engine.images import parse_env
from ..._engine.mounted_socket import MountedSocket
from ..._engine.networks import EngineNetwork
from ..._engine.spec import mount_targets
from .. import GuestExit, Link, OwnedResource, owner_labels
from ..utils import retrying

# Podman shows these among a container's variables, but adds them only as it starts one.
_NEVER_COMMITTED = {"HOME", "HOSTNAME", "PATH"}
# Podman puts a writable tmpfs on each of these in a read-only container, unless we mount one.
_KEPT_WRITABLE = ("/run", "/tmp", "/var/tmp")
# This leads to the root from the working folder of Podman's service.
_UP_TO_ROOT = "../" * 32

# Podman may answer with an error about a container that it is removing just then.
_despite_a_removal = retrying(EngineError, attempts=5, pause=0.2, growth=1).wraps


class OwnNetwork(EngineResource):
    kind = "network"

    async def post(self) -> None:
        """Create it through Podman's own API, as Docker's adds a resolver that no sandbox needs."""
        body = {
            "name": self.name,
            "driver": "bridge",
            "dns_enabled": False,
            "options": {"isolate": "strict"},
            "labels": owner_labels(self.name),
        }
        await self._engine.post("/libpod/networks/create", body, timeout=self.timeout)

    async def _delete(self) -> bool:
        return await self._engine.delete(f"/networks/{self.name}", timeout=self.timeout)

    def _is_transient(self, error: Exception) -> bool:
        """A network is in use until Podman has removed its container."""
        return "is being used" in str(error) or super()._is_transient(error)


class PodmanContainer(Container):
    def __init__(self, engine: Engine, name: str, timeout: float) -> None:
        super().__init__(engine, name, timeout)
        self._own_network = OwnNetwork(engine, name, timeout)

    async def create_from(self, spec: dict[str, Any]) -> list[str]:
        await self._own_network.create(self._own_network.post)
        # It has one even with no route, as a container made with none can never join one.
        self.network = EngineNetwork(self._engine, self.name, self.name, self.timeout)
        # Podman has no event for running out of memory: only the container itself can tell.
        settings = {**spec["HostConfig"], "AutoRemove": False}
        settings["Tmpfs"] = _tmpfs_as_on_docker(settings)
        # That variable is Podman's own, and a snapshot would pass it on to commands.
        return await super().create_from(
            {**spec, "HostConfig": settings, "UnsetEnv": ["container"]}
        )

    async def adopt(self, inspected: dict[str, Any]) -> None:
        self.network = EngineNetwork(self._engine, self.name, self.name, self.timeout)
        self.has_route = self.name in (inspected["NetworkSettings"]["Networks"] or {})

    def resources(self) -> list[OwnedResource]:
        return [self, self._own_network]

    def _socket_mount(self, socket: MountedSocket) -> dict[str, Any]:
        """Podman makes a folder for a source that it lacks, unless its path is relative."""
        mount = socket.mount()
        return {**mount, "Source": _UP_TO_ROOT + mount["Source"].lstrip("/")}

    async def start_guest(
        self, boot: Callable[[Link], Awaitable[object]], shares_kernel: bool
    ) -> Link:
        link = await self.attach()  # Podman sets the container up here already.
        if not self.has_route:  # It leaves no sooner, or its loopback would stay down.
            await self.set_route(is_open=False)
        await self.start()
        await boot(link)
        return link

    def commit_request(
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

    async def inspect_exit(self) -> GuestExit:
        await wait_for_exit(self._engine, self.id, EXIT_NEWS_WAIT)
        try:
            found = await _despite_a_removal(self._engine.get)(f"/containers/{self.id}/json")
        except (EngineError, EngineUnreachable):
            return GuestExit(confirmed=False, cause="the Podman engine does not answer")
        return exit_of(found)

    async def _delete(self) -> bool:
        """The network goes here too, as a later try of a failed removal calls only this."""
        if was_there := await super()._delete():
            await self._own_network.delete()
            self._own_network.disown()
        return was_there

    async def remove(self, *, grace: float | None = None) -> None:
        await super().remove(grace=grace)
        await self._own_network.remove(grace=grace or self._engine.timeout)


def _tmpfs_as_on_docker(settings: dict[str, Any]) -> dict[str, str]:
    """Return the field Tmpfs for this HostConfig. Podman would fill each with the image's files."""
    mounts = {
        path: options if "tmpcopyup" in str(options) else f"{options or 'rw'},notmpcopyup"
        for path, options in settings.get("Tmpfs", {}).items()
    }
    if settings.get("ReadonlyRootfs"):
        targets = [*mounts, *mount_targets(settings)]
        for folder in _KEPT_WRITABLE:
            if not any(map(PurePosixPath(folder).is_relative_to, targets)):
                mounts[folder] = "ro,exec,tmpcopyup"
    return mounts
