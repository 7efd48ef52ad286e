"""Define the provider and the runtime that the backend of any engine extends."""

from __future__ import annotations

import asyncio
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any, ClassVar

from .._channel import commands
from .._channel.link import Link
from .._channel.runtime import Connection, ConnectRequest, Door, RouteRequest
from .._core.capabilities import Capability
from .._core.config import DEFAULT_IMAGE
from .._core.errors import (
    BackendUnavailable,
    MachineLacks,
    SandboxError,
    StartFailed,
    gone,
    printable,
)
from .._core.events import log
from .._core.owner import PROJECT_LABEL, SandboxInfo
from .._core.process import Job
from .._core.provider import Provider
from .._core.requests import CommandRequest, SnapshotRequest
from .._core.snapshots import Snapshot
from .._core.usage import Usage
from .._kit.guest_python import GuestPython
from .._kit.reconnecting import AdoptRequest, ReconnectingRuntime
from .._kit.resources import OwnedResource
from . import snapshots
from .attach import exec_in
from .client import Engine, EngineError, engine_errors
from .config import ContainerConfig
from .container import Container, exit_of, list_ours, project_of
from .images import Image, ensure_image, find_image, not_local, wanted_platform
from .limits import checked_info
from .mounted_socket import MOUNT_FOLDER, remove_stale_sockets
from .networks import shared_network
from .sandbox import ContainerSandbox
from .trials import Testbed, check_dns_closes, keeps_reaching, require_isolation, throwaways
from .usage import usage_of_containers

# A program that cannot be executed or found gives one of these exit codes.
_CANNOT_RUN = (126, 127)
_ORPHAN_TIMEOUT = 120.0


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
            stopped = Container.names_in_background()
            return [found for found in await self._list(engine) if found.name not in stopped]

    async def _list(self, engine: Engine) -> list[SandboxInfo]:
        return [
            SandboxInfo.from_labels(
                self.config.type,
                found["Labels"],
                found["Created"],
                found["Id"],
                is_running=found["State"] in ("running", "paused"),
            )
            for found in await list_ours(engine)
            if not project_of(found)
        ]

    async def remove_sandbox(self, sandbox: SandboxInfo) -> None:
        async with self._connected(f"remove {sandbox.name}") as engine:
            await self._remove(engine, sandbox)
        remove_stale_sockets()

    async def _remove(self, engine: Engine, sandbox: SandboxInfo) -> None:
        await Container(engine, sandbox.name, self.config.start_timeout, sandbox.id).delete()

    async def _usage_of(self, sandbox: SandboxInfo) -> Usage:
        async with self._connected(f"report on {sandbox.name}") as engine:
            if sandbox.id != sandbox.name:  # Only a project has no id of its own.
                return await usage_of_containers(engine, [sandbox.id])
            listed = await list_ours(engine, f"{PROJECT_LABEL}={sandbox.name}")
            ids = [found["Id"] for found in listed if project_of(found) == sandbox.name]
            return await usage_of_containers(engine, ids)

    async def list_snapshots(self) -> list[Snapshot]:
        async with self._connected("list its images") as engine:
            return await snapshots.list_ours(engine, self)

    async def remove_snapshot(self, snapshot_id: str) -> None:
        async with self._connected(f"remove the snapshot {snapshot_id}") as engine:
            await snapshots.remove(engine, snapshot_id)


class ContainerRuntime(ContainerSandbox, ReconnectingRuntime):
    """A backend adds its `config_class`, and a `provider_class` that finds its engine."""

    provider_class: ClassVar[type[EngineProvider]]
    _own_provider: EngineProvider
    capabilities = ContainerSandbox.capabilities | {Capability.RECONNECT}
    _keeps_sandboxes_apart = _tries_socket = _can_reconnect = True

    @property
    def _testbed(self) -> Testbed:
        return Testbed(self._engine, self._image, self.config, self._container_class)

    async def _open_engine(self) -> Engine:
        """Return the client, which is closed when the sandbox is destroyed."""
        self._engine = await self._own_provider._connect()
        return self._engine

    async def _start(self) -> None:
        await super()._start()
        if model := self.config._gpu_request()[0]:
            await _check_gpus(self, model)
        if self.config.command is not None:
            self._entrypoint = await _start_entrypoint(self)

    async def _connect(self, request: ConnectRequest) -> Connection:
        await checked_info(await self._open_engine(), self.config)  # It refuses before any pull.
        self._image, self._needs_door = await self._obtain_image(), self._may_linger
        connection = await super()._connect(request)
        if self.config.network == "open":  # Nothing of the user's runs yet.
            await self._check_isolation()
        mounts = await self._mount_targets()
        door = self._door(image=vars(self._image), oci_runtime=self._oci_runtime)
        # Otherwise a harness whose machine is lost would own the sandbox for ever.
        silence = _ORPHAN_TIMEOUT if door.resumes and self.config.linger else None
        has_own_dev = MOUNT_FOLDER not in map(posixpath.normpath, mounts)
        return replace(
            connection, mounts=mounts, door=door if has_own_dev else None, orphan_timeout=silence
        )

    def _door(self, **facts: object) -> Door:
        return Door(resumes=not self._engine.endpoint.host.startswith("unix:"), facts=facts)

    def _own_labels(self) -> dict[str, str]:
        return self._reconnect_labels()

    async def _inspect(self) -> dict[str, Any]:
        with engine_errors(BackendUnavailable, f"inspect {self.name}"):
            found: dict[str, Any] | None = await self._engine.get(f"/containers/{self.id}/json")
        if not (found and found["State"]["Running"]):
            raise gone(self.name, "lost", exit_of(found).cause)
        return found

    async def _find_sandbox(self, sandbox: SandboxInfo) -> Door:
        engine, seconds = await self._open_engine(), self.config.start_timeout
        self._container = self._container_class(engine, self.name, seconds)
        self._container.id = self.id
        return self._door()

    async def _adopt(self, request: AdoptRequest) -> None:
        found, self._image = await self._inspect(), Image(**request.facts["image"])
        self._oci_runtime = request.facts["oci_runtime"]
        self._container.is_on_gvisor = self._guest_is_on_gvisor
        with engine_errors(BackendUnavailable, f"find the network of {self.name}"):
            await self._container.adopt(found)

    async def _dial_guest(self, request: ConnectRequest) -> Link:
        # Whatever has cut a stream in silence has probably done so to these too.
        self._engine.drop_idle_connections()
        settings = (await self._inspect())["Config"]
        python = GuestPython(is_copy=settings["Entrypoint"][0].startswith(GuestPython.folder))
        argv = python.argv_later(as_root=settings["User"].partition(":")[0] in ("", "0", "root"))
        with engine_errors(BackendUnavailable, f"enter {self.name}"):
            return await exec_in(self._engine, self.id, [*argv, *request.python_args], "")

    def _sandbox_resources(self) -> Sequence[OwnedResource]:
        return self._container.resources()

    async def _obtain_image(self) -> Image:
        engine, config = self._engine, self.config
        if config.snapshot:
            return await snapshots.image_of(engine, config.snapshot, config.platform)
        if config.dockerfile:
            from .build import ensure_built

            return await ensure_built(engine, config)
        name = config.image or DEFAULT_IMAGE
        return await ensure_image(engine, name, config, wanted_platform(config))

    async def _mount_targets(self) -> list[str]:
        """Return where the container has mounts. Only an overlay can add to the config's."""
        targets = [mount.target for mount in self.config.mounts]
        if self.config.container_overlay:
            found = await self._engine.get(f"/containers/{self.id}/json") or {}
            targets += [mount["Destination"] for mount in found.get("Mounts") or ()]
        return targets

    async def _set_route(self, request: RouteRequest) -> None:
        if request.is_open != self._container.has_route:
            with engine_errors(SandboxError, f"change the network of {self.name}"):
                await self._check_route(request.is_open)
                await self._container.set_route(request.is_open)

    async def _check_route(self, is_open: bool) -> None:
        """Raise MachineLacks if the engine cannot safely give the route, or take it away."""
        if not is_open:
            await check_dns_closes(self._testbed)
        elif not self._shares_kernel:
            raise MachineLacks(
                f"A running {self._oci_runtime} container cannot be given a network. "
                "Use Network(block=[]), which allows every public host through the proxy.",
                "network",
            )
        else:
            await self._check_isolation()

    async def _check_isolation(self) -> None:
        engine, seconds = self._engine, self.config.start_timeout
        network = self._container.network or await shared_network(engine, seconds)

        async def leaks() -> bool:
            async with throwaways(self._testbed, network, network) as (one, other):
                return await keeps_reaching(one, other)

        key = network.engine_run, network.id, self._oci_runtime
        await require_isolation(self, engine, key, [self.id], leaks)

    async def _snapshot(self, request: SnapshotRequest) -> Snapshot:
        try:
            return await snapshots.take(self, request.keep)
        except EngineError as error:
            if not await self._alive():
                raise self._lifecycle.why_gone() from None
            raise SandboxError(
                f"{error.product} could not take a snapshot of {self.name}: {error}. "
                "Check the engine's disk space, and let commands that write finish first."
            ) from None

    async def _destroy(self) -> None:
        try:
            await super()._destroy()
        finally:
            if hasattr(self, "_engine"):
                await self._engine.close()


async def _check_gpus(rt: ContainerSandbox, model: str) -> None:
    """The engine hands out GPUs by count, so their model can only be checked afterwards."""
    result = await rt._run_while_starting("nvidia-smi", "--query-gpu=name", "--format=csv,noheader")
    names = result.stdout.splitlines() if result.ok else []
    if not gpus_match(model, names):
        found = printable(", ".join(names)) or "GPUs that nvidia-smi does not name"
        raise StartFailed(
            f"The engine gave sandbox {rt.name} {found}, not {model}. "
            "Use an engine that has them, or set `gpu` to a plain count."
        )


def gpus_match(model: str, names: Sequence[str]) -> bool:
    """Return whether every GPU is of the model, word for word, so that "A10" is not an A100."""

    def words(text: str) -> set[str]:
        return set(re.findall(r"[a-z0-9]+", text.lower()))

    return bool(names) and all(words(model) <= words(name) for name in names)


async def _start_entrypoint(rt: ContainerSandbox) -> asyncio.Task[None]:
    """Start the image's program, and return the task that drains it until the sandbox ends."""
    image, config = rt._image, rt.config
    arguments = config.command or image.config.get("Cmd") or ()
    argv = (*(image.config.get("Entrypoint") or ()), *arguments)
    if not argv:
        raise StartFailed(f"The image {image.name} has no ENTRYPOINT or CMD. Fill in `command`.")
    request = CommandRequest(
        argv=argv,
        cwd=image.workdir or "/",
        env={**await rt._networking.variables(rt._channel), **config.env},
        user=(image.user or "0") if config._can_switch_users() else None,
        max_output=0,
    )
    program = printable(argv[0], 100)
    try:
        process = await commands.spawn(rt._channel, request, True)
    except OSError as error:
        raise StartFailed(f"{program} could not be started: {error}. Mend the image.") from None
    job = Job(process, request)
    if process.returncode in _CANNOT_RUN:
        await job.wait()
        raise StartFailed(
            f"{program} cannot be found or run in {image.name}. Check `command` and the image."
        )

    async def report_failure() -> None:
        with suppress(SandboxError):
            if code := (await job.wait()).exit_code:
                log.warning("The entrypoint of sandbox %s exited with code %d", rt.name, code)

    return asyncio.create_task(report_failure())
