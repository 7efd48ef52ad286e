"""The Docker backend's Compose project, on an engine in the VM whose socket is relayed here."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from ..._channel.ports import Exposure
from ..._core.config import Compose
from ..._core.errors import StartFailed, printable
from ..._core.requests import NetworkRequest, TransferRequest
from ..._core.tasks import gather_or_cancel
from ..docker import DockerConfig
from ..docker._engine import Engine
from ..docker._project.runtime import ComposeRuntime
from ..docker._project.startup import Containers
from ..docker._runtime import forget_engine
from ._machine import Machine
from ._provision import progress

if TYPE_CHECKING:
    from ._runtime import PrimeRuntime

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


class RemoteProject(ComposeRuntime):
    _exposure: Exposure | None = None

    def __init__(self, owner: PrimeRuntime, machine: Machine) -> None:
        self._owner, self._machine = owner, machine
        # Private, as whoever can open the socket is root in the VM.
        self._folder = Path(tempfile.mkdtemp(prefix="prime-engine-"))
        options = {key: getattr(owner.config, key) for key in _SHARED_OPTIONS}
        super().__init__(DockerConfig(**options, docker_host=f"unix://{self._folder}/socket"))

    async def _prepare_engine(self) -> Engine:
        """Only now, so that a bad file is refused before anything is paid for."""
        await self._machine.start(self._owner._on_end)
        await self._start_dockerd()
        relay = self._machine.relay
        await relay.channel()
        self._exposure = Exposure(_SOCKET, relay.channel, f"{self._folder}/socket")
        return await super()._prepare_engine()

    async def _start_dockerd(self) -> None:
        config = self._owner.config
        progress.info("Starting a Docker engine in the VM")
        installed = await self._machine.as_root(_INSTALL, config.build_timeout)
        if not installed.ok:
            raise StartFailed(
                f"{config.host_image} lacks `dockerd` or `docker`, and apt could not install it. "
                "Set `host_image` to an image that has both. "
                f"apt said:\n{printable(installed.stderr)}"
            )
        if not (await self._machine.as_root(_START, config.start_timeout)).ok:
            log = await self._machine.as_root(f"tail -n 20 {_LOG}", config.response_timeout)
            raise StartFailed(
                f"The Docker engine of {config.host_image} did not start. Check `host_image`, or "
                f"raise `start_timeout`. Its log ends:\n{printable(log.stdout, 4000)}"
            )

    async def _create(self) -> Containers:
        """The images are there, and no service has run."""
        await self._copy_sources()
        if (policy := self._owner.config.network) != "open":
            await self._machine.set_network(policy)
        return await super()._create()

    async def _copy_sources(self) -> None:
        """A source outside the project and `readable` is the VM's own file, if it has one."""
        table, compose = self._plan.table, self.config.compose
        assert compose
        volumes = (v for service in table["services"].values() for v in service.get("volumes", ()))
        files = (entry for kind in ("secrets", "configs") for entry in table.get(kind, {}).values())
        mentions = [
            *((volume, "source") for volume in volumes if volume["type"] == "bind"),
            *((entry, "file") for entry in files if "file" in entry),
        ]
        ours = [_project_folder(compose), *(path.resolve() for path in compose.readable)]
        copied: set[Path] = set()
        for entry, key in mentions:
            source = Path(os.path.realpath(entry[key]))
            if not any(map(source.is_relative_to, ours)):
                in_vm = await self._machine.as_root(
                    '[ -e "$1" ]', self.config.response_timeout, entry[key]
                )
                if in_vm.ok:
                    continue
            entry[key] = f"{_COPIES}{source}"
            copied.add(source)
        await gather_or_cancel(
            self._machine.upload(TransferRequest(local=str(s), remote=f"{_COPIES}{s}", user="0"))
            for s in copied
            if s.exists() and copied.isdisjoint(s.parents)
        )

    async def _set_network(self, request: NetworkRequest) -> None:
        await self._owner.set_network(request.policy)

    def _proxies(self) -> dict[str, str]:
        """Those of this machine are not the VM's, and may hold a password."""
        return {}

    def _watch(self, in_doubt: bool) -> None:
        """It goes with the VM, which is watched."""

    async def _remove_project(self) -> None:
        """It goes with the VM."""

    async def _stop(self) -> None:
        if self._exposure:  # First, so that Compose, if it is at work, gives up.
            await self._exposure.close()
            forget_engine(f"unix://{self._folder}/socket")
        await super()._stop()
        shutil.rmtree(self._folder, ignore_errors=True)


def _project_folder(compose: Compose) -> Path:
    first = compose.files[0]
    return (compose.directory or (first if first.is_dir() else first.parent)).resolve()
