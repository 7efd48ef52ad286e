"""A Docker engine in the VM, whose socket is relayed here, as the host of a Compose project."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from ..._compose.project import EngineHost, Project
from ..._engine.client import Engine
from ..._engine.config import ContainerConfig
from ..._engine.endpoint import Endpoint as EngineEndpoint
from .. import Connection, Endpoint, Result, Runtime, backend_class
from ..errors import CommandTimeout, SandboxError, SandboxGone, StartFailed, printable
from ..utils import gather_or_cancel, progress
from ._config import PrimeConfig
from ._provider import PrimeProvider
from ._vm import VirtualMachine

_SOCKET = "/var/run/docker.sock"
_LOG = "/var/log/anyruntime-dockerd.log"
_COPIES = "/var/lib/anyruntime-project"
_SHARED_OPTIONS = (
    *("name", "compose", "env", "user", "workdir", "fallback_workdir", "guest_image"),
    *("start_timeout", "response_timeout", "build_timeout", "platform"),
)
_ARCHIVES = "/opt/anyruntime/images/*.tar"

# From Debian 13 on, the `docker` command and buildx are packages of their own.
_INSTALL = f"""
set -- {_ARCHIVES}
if ! command -v dockerd; then
    packages='docker[.]io|docker-cli|docker-buildx|iptables|ca-certificates'
elif [ -e "$1" ] && ! command -v docker; then
    packages=docker-cli
else
    exit 0
fi
export DEBIAN_FRONTEND=noninteractive
apt-get update -qq &&
    apt-get install -y -qq --no-install-recommends $(apt-cache pkgnames | grep -Ex "$packages") &&
    apt-get clean || exit
command -v dockerd && command -v docker || ! echo "It has no such package." >&2
"""
_START = f"""
echo 0 >/proc/self/oom_score_adj
if [ ! -S {_SOCKET} ]; then
    dockerd >{_LOG} 2>&1 &
    until grep -qs "API listen" {_LOG}; do kill -0 $! && sleep 0.1 || exit 1; done
fi
for archive in {_ARCHIVES}; do
    [ ! -e "$archive" ] || docker load -i "$archive" >>{_LOG} 2>&1 || exit 1
    rm -f "$archive" 2>/dev/null || : # It may be on a read-only volume.
done
"""


class _Host(VirtualMachine):
    """The VM under a project, which has the project's name and ends it."""

    on_end: Callable[[SandboxGone], None]

    def _reconnect_labels(self) -> dict[str, str]:
        """Whoever connects to the project's name would expect its main service."""
        return {}

    async def _greet_guest(self, connection: Connection, **more: object) -> dict[str, Any]:
        """Only the project knows whether its services are idle."""
        return await super()._greet_guest(connection, **more, idle_timeout=None)

    def _on_end(self, error: SandboxError, loop_closing: bool) -> None:
        super()._on_end(error, loop_closing)
        if not loop_closing:
            self.on_end(self._lifecycle.why_gone())


def _host_config(config: PrimeConfig) -> PrimeConfig:
    """The VM is open until it has its engine and its images."""
    of_services = ("compose", "env", "user", "workdir", "network")
    options = {name: value for name, value in config._given().items() if name not in of_services}
    # Prime's own defaults, 1 and 5, leave no room for an engine, its images and several services.
    options |= {"memory_gb": config.memory_gb or 4, "disk_gb": config.disk_gb or 20}
    options |= {"image": config.host_image, "workdir": "/"}
    return PrimeConfig(**options)


class EngineInVM:
    _socket_relay: Endpoint | None = None

    def __init__(self, owner: Runtime, config: PrimeConfig, provider: PrimeProvider) -> None:
        self._owner, self._config = owner, config
        self.vm = _Host(_host_config(config))
        self.vm.name, self.vm._own_provider, self.vm.on_end = owner.name, provider, self._on_end
        # The folder is private, as whoever can open the socket is root in the VM.
        self._folder = Path(tempfile.mkdtemp(prefix="prime-engine-"))
        self._socket = f"{self._folder}/socket"
        # The services get Docker's config, so that an install's extra sandbox uses this engine.
        options = {key: getattr(config, key) for key in _SHARED_OPTIONS}
        of_services = backend_class("docker").config_class(
            **options, docker_host=f"unix://{self._socket}"
        )
        host = EngineHost(self._connect, self._prepare, is_disposable=True)
        self.project = Project(owner, cast(ContainerConfig, of_services), host)

    def _on_end(self, why: SandboxGone) -> None:
        if self._owner._lifecycle.running:  # A start that is under way fails by itself.
            self.project.end(why)  # It comes first, or the services would blame their engine.
            self._owner._lifecycle.end(why)

    async def close(self) -> None:
        if self._socket_relay:
            await self._socket_relay.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    async def _connect(self) -> Engine:
        await self.vm.start()
        await self._start_dockerd()
        self._socket_relay = await self.vm._networking.expose(_SOCKET, self._socket)
        endpoint = EngineEndpoint(f"unix://{self._socket}")
        return await Engine.connect(endpoint, self._config.response_timeout)

    async def _as_root(self, script: str, timeout: float, *args: str) -> Result:
        """One that times out gives a failed result."""
        try:
            return await self.vm.run(["sh", "-c", script, "sh", *args], user=0, timeout=timeout)
        except CommandTimeout as error:
            return error.result

    async def _start_dockerd(self) -> None:
        config = self._config
        progress.info("Starting a Docker engine in the VM")
        installed = await self._as_root(_INSTALL, config.build_timeout)
        if not installed.ok:
            raise StartFailed(
                f"{config.host_image} lacks `dockerd` or `docker`, and apt could not install it. "
                "Set `host_image` to an image that has both. "
                f"apt said:\n{printable(installed.stderr)}"
            )
        if not (await self._as_root(_START, config.start_timeout)).ok:
            log = await self._as_root(f"tail -n 20 {_LOG}", config.response_timeout)
            raise StartFailed(
                f"The Docker engine of {config.host_image} did not start. Check `host_image`, or "
                f"raise `start_timeout`. Its log ends:\n{printable(log.stdout, 4000)}"
            )

    async def _prepare(self, table: dict[str, Any]) -> None:
        await self._copy_sources(table)
        if self._config.network != "open":  # The VM was open only to get its engine and images.
            await self.vm.set_network(self._config.network)

    async def _copy_sources(self, table: dict[str, Any]) -> None:
        """Copy the files that services mount into the VM, and point the model at the copies.

        A path outside the project and `readable` means the VM's own file, if it has one.
        """
        compose = self._config.compose
        assert compose
        volumes = (v for service in table["services"].values() for v in service.get("volumes", ()))
        files = (entry for kind in ("secrets", "configs") for entry in table.get(kind, {}).values())
        mentions = [
            *((volume, "source") for volume in volumes if volume["type"] == "bind"),
            *((entry, "file") for entry in files if "file" in entry),
        ]
        ours = [path.resolve() for path in (compose._folder(), *compose.readable)]
        copied: set[Path] = set()
        for entry, key in mentions:
            source = Path(os.path.realpath(entry[key]))
            if not any(map(source.is_relative_to, ours)):
                in_vm = await self._as_root(
                    '[ -e "$1" ]', self._config.response_timeout, entry[key]
                )
                if in_vm.ok:
                    continue
            entry[key] = f"{_COPIES}{source}"
            copied.add(source)
        await gather_or_cancel(
            self.vm.upload(s, f"{_COPIES}{s}", user=0)
            for s in copied
            if s.exists() and copied.isdisjoint(s.parents)
        )
