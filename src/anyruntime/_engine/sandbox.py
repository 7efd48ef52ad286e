"""Run the guest as PID 1 of one container, on an engine and from an image that are given."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from .._channel.boot import LOADER, NoUsablePython, last_words, loader_input
from .._channel.failures import unmapped_id
from .._channel.link import Link
from .._channel.runtime import ChannelRuntime, Connection, ConnectRequest, GuestExit
from .._core.capabilities import Capability
from .._core.errors import AuthError, RemovalFailed, StartFailed
from .._core.events import log, progress
from .._core.tasks import shared, to_the_end
from .._images.settings import configured_proxies
from .._kit.guest_python import GuestPython, blames_program, boot_guest, with_guest_python
from .client import Engine, EngineError, EngineUnreachable, engine_errors
from .config import ContainerConfig, without_task
from .container import (
    Container,
    blames_id_mapping,
    exit_cause,
    memory_is_full,
    shares_kernel,
    start_hint,
)
from .images import Image, account_variables, ensure_image
from .limits import check_nothing_discarded, check_settings_known, checked_info, gives_cgroups
from .mounted_socket import MOUNT_FOLDER, MountedSocket
from .networks import EngineNetwork
from .spec import guest_container, inherited_env, may_mount_over, sandbox_container, workdir_of

_VOLUME_LABEL = "anyruntime.guest-python"

# This says for each engine and OCI runtime whether a guest has ever dialled the mounted socket.
_socket_works: dict[Hashable, bool] = {}


@dataclass(frozen=True)
class PythonVolume:
    """This volume holds a copy of the Python of `guest_image`, for images that have none."""

    engine: Engine
    image: Image

    @property
    def name(self) -> str:
        """The name covers all that decides the content, so that a volume is never updated."""
        digest = hashlib.sha256((self.image.id + GuestPython.copy_program()).encode())
        return f"anyruntime-python-{digest.hexdigest()[:16]}"

    def mount(self, read_only: bool = True) -> dict[str, Any]:
        return {
            "Type": "volume",
            "Source": self.name,
            "Target": GuestPython.folder,
            "ReadOnly": read_only,
            # Without NoCopy, an image could fill the volume that other sandboxes will run.
            "VolumeOptions": {"NoCopy": True, "Labels": {_VOLUME_LABEL: self.image.name}},
        }

    async def exists(self) -> bool:
        return await self.engine.get(f"/volumes/{self.name}") is not None

    async def fill(self, timeout: float) -> None:
        """Complete the volume, unless it is whole. Other processes wait on a lock inside it."""
        await shared((self.engine.endpoint, self.name), lambda: self._fill(timeout))

    async def _fill(self, timeout: float) -> None:
        progress.info("Copying Python from %s", self.image.name)
        spec = guest_container(self.image.id, GuestPython().command(LOADER))
        spec["HostConfig"]["Mounts"] = [self.mount(read_only=False)]
        copier = Container(self.engine, f"anyruntime-copy-python-{os.urandom(6).hex()}", timeout)
        is_whole = False
        try:
            await copier.create_from(spec)
            link = await copier.attach()
            await copier.start()
            link.write(loader_input(GuestPython.copy_program()))
            async with self.engine.deadline(timeout):
                if not await link.read():
                    raise NoUsablePython(last_words(link))
            is_whole = True
        except EngineError as error:
            raise NoUsablePython(str(error)) from None
        finally:
            await to_the_end(partial(self._clean_up, copier, is_whole))

    async def _clean_up(self, copier: Container, is_whole: bool) -> None:
        try:
            await copier.remove()
        except RemovalFailed as error:  # It must not hide why the copy failed, or undo a good one.
            log.warning("%s", error)
        if not is_whole:
            with suppress(EngineError, EngineUnreachable):  # Another harness may be using it.
                await self.engine.delete(f"/volumes/{self.name}")


class ContainerSandbox(ChannelRuntime):
    """This sandbox makes no trial of the engine, so it can be the throwaway of one.

    `_engine` and `_image` must be set before `_connect` is called.
    """

    config_class = ContainerConfig
    config: ContainerConfig
    capabilities = frozenset(Capability) - {Capability.COMPOSE, Capability.RECONNECT}

    _engine: Engine
    _image: Image
    _container_class: type[Container] = Container
    _container: Container
    _network: EngineNetwork | None = None
    """The container starts on this network, if it is not to use the one that all share."""
    _oci_runtime: str | None = None
    _python_volume: PythonVolume | None = None
    _tries_socket = _needs_door = False

    def __init__(self, config: ContainerConfig) -> None:
        super().__init__(config)
        if not config._can_switch_users():
            self.capabilities -= {Capability.USER_SWITCHING}

    def _is_default_user(self, user: str) -> bool:
        image_user = self._image.user if hasattr(self, "_image") else None
        default = self.config.user or image_user or "root"
        return user in (default, *self._guest_account) or {user, default} == {"root", "0"}

    def _image_in_use(self) -> str | None:
        return self._image.name

    @property
    def _shares_kernel(self) -> bool:
        return shares_kernel(self._oci_runtime)

    async def _start(self) -> None:
        try:
            with engine_errors(StartFailed, f"start sandbox {self.name}"):
                await super()._start()
        except StartFailed as error:
            hint = start_hint(self._oci_runtime, self.config.pids_limit)
            if hint and hasattr(self, "_container"):
                raise StartFailed(f"{error} {hint}") from None
            raise
        self._container.is_on_gvisor = self._guest_is_on_gvisor
        if self._python_volume:
            await self._check_programs_run(self._image.name, self._image.platform)

    async def _connect(self, request: ConnectRequest) -> Connection:
        config, image = self.config, self._image
        info = await checked_info(self._engine, config)
        self._oci_runtime = config.oci_runtime or info.get("DefaultRuntime")
        launch = partial(self._launch_with, request.python_args)
        key = (image.id, "with a door") if self._needs_door else image.id
        return Connection(
            link=await with_guest_python(
                launch, image=image.name, guest_image=config.guest_image, key=key
            ),
            workdir=workdir_of(image, config),
            # Without the right to switch, the engine has started the guest as that user.
            image_user=image.user if config._can_switch_users() else None,
            base_env=inherited_env(image, config),
            image_env=account_variables(image.env),
            ulimits=config.ulimits,
            extra_hosts=config.extra_hosts,
            open_env=configured_proxies(self._engine.endpoint.host),
            has_own_cgroup=gives_cgroups(info),
        )

    async def _launch_with(self, python_args: Sequence[str], python: GuestPython) -> Link:
        command = (*python.argv, *python_args)
        if not python.is_copy:
            return await self._launch(command)
        try:
            source = await ensure_image(self._engine, self.config.guest_image, self.config)
        except (StartFailed, AuthError) as error:
            raise NoUsablePython(str(error)) from None
        self._python_volume = volume = PythonVolume(self._engine, source)
        if await volume.exists():
            with suppress(NoUsablePython):  # It is being filled, or whoever filled it died.
                return await self._launch(command, volume.mount())
        await volume.fill(self.config.start_timeout)
        return await self._launch(command, volume.mount())

    async def _launch(self, command: Sequence[str], *mounts: object) -> Link:
        """Start a container with the socket. If the engine refuses that, start one without."""
        spec = sandbox_container(self._image, self.config, command, mounts)
        spec["Labels"] = {**spec["Labels"], **self._own_labels()}
        if hasattr(self, "_container"):
            await self._container.remove()
        key = self._engine.endpoint, self._oci_runtime
        is_worth_a_try = _socket_works.get(key, True) and self._may_mount_socket(spec)
        if not (is_worth_a_try and (socket := await MountedSocket.listening())):
            return await self._start_container(spec)
        try:
            link = await self._start_container(spec, socket)
        except EngineError as error:
            if not self._container._was_refused(error):
                raise
            await self._container.remove()
            link = await self._start_container(spec)
        if await self._container.settle_on_socket():
            _socket_works[key] = True
        else:  # Where it has worked before, the cause lies in this image or config.
            _socket_works.setdefault(key, False)
        return link

    def _own_labels(self) -> dict[str, str]:
        return {}

    def _may_mount_socket(self, spec: dict[str, Any]) -> bool:
        """In a folder of the host, the mount point would stay behind."""
        is_near = sys.platform == "linux" and self._engine.endpoint.host.startswith("unix:")
        return (
            is_near and self._tries_socket and not may_mount_over(spec["HostConfig"], MOUNT_FOLDER)
        )

    async def _start_container(
        self, spec: dict[str, Any], socket: MountedSocket | None = None
    ) -> Link:
        engine, config, program = self._engine, self.config, spec["Entrypoint"][0]
        self._container = container = self._container_class(engine, self.name, config.start_timeout)
        container.has_route, container.network = config.network == "open", self._network
        container.socket = socket
        check_nothing_discarded(await container.create_from(spec), engine.endpoint.product)
        self.id = container.id
        await check_settings_known(engine, self.id, config.container_overlay)
        key = self._bytecode_key()
        boot = partial(boot_guest, sandbox=self.name, timeout=config.start_timeout, cache_key=key)
        boot = partial(boot, needs_door=self._needs_door)
        try:
            return await container.start_guest(boot, self._shares_kernel)
        except EngineError as error:
            if blames_program(str(error), program):
                raise NoUsablePython(f"{program} cannot be found or run") from None
            if spec["User"] and blames_id_mapping(str(error)):
                raise unmapped_id(self.name, spec["User"]) from None
            raise

    def _bytecode_key(self) -> Hashable:
        """Sandboxes share what a Python has compiled only if it ran nothing but their images."""
        if self.config.mounts or self.config.container_overlay:
            return None
        volume = self._python_volume and self._python_volume.name
        return self._engine.endpoint, self._image.id, volume  # An engine could claim any id.

    async def _inspect_exit(self) -> GuestExit:
        end = await self._container.inspect_exit()
        if end.exit_code is None:
            return end
        cause = exit_cause(end.exit_code, self._oci_runtime, self.config.pids_limit)
        return replace(end, cause=cause)

    async def _memory_is_full(self) -> bool:
        return await memory_is_full(self._engine, self.id)

    async def _destroy(self) -> None:
        if not hasattr(self, "_container"):
            return
        # An overlay may hold a port or a volume, which the caller expects to be free afterwards.
        overlay = self.config.container_overlay
        holds_more = without_task(overlay).get("HostConfig") != overlay.get("HostConfig")
        await (self._container.remove() if holds_more else self._container.stop())
