"""The provider and the runtime of the bubblewrap backend."""

from __future__ import annotations

import asyncio
import os
import posixpath
import time
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from weakref import WeakValueDictionary

from ..._images.settings import default_platform
from ..._linux import cgroups, seccomp
from ..._linux.id_mapping import IdMapping
from ..._store.store import LayerGone, Store, StoredImage
from .. import (
    AdoptRequest,
    Capability,
    Connection,
    ConnectRequest,
    Door,
    GuestExit,
    GuestPython,
    Link,
    NoUsablePython,
    OwnedResource,
    Provider,
    ReconnectingRuntime,
    RouteRequest,
    SandboxInfo,
    Snapshot,
    SnapshotRequest,
    SocketLink,
    boot_guest,
    with_guest_python,
)
from ..errors import (
    AuthError,
    BackendUnavailable,
    ConfigError,
    StartFailed,
    Unsupported,
    gone,
    printable,
)
from ..options import DEFAULT_IMAGE
from ..utils import ProgramFailed, gather_all, on_failure, retrying, run_program
from ._command import DEFAULT_PATH, Launch, guest_command, isolating
from ._config import BubblewrapConfig
from ._folder import SandboxFolder, is_sandbox_name, list_folders
from ._layers import image_env, mount_points, python_copy
from ._machine import launch_failure, program
from ._network import find_stack
from ._sandbox import Sandbox

_NO_OTHER_USERS = (
    "Other users take subordinate ids: install the package uidmap, give this user 65,536 ids in "
    "/etc/subuid and /etc/subgid, and leave `subordinate_ids` on."
)
# Sandboxes share these, as the garbage collector visits every object that each of them holds.
_stores: WeakValueDictionary[Path, Store] = WeakValueDictionary()


def _store_of(config: BubblewrapConfig) -> Store:
    store = Store(IdMapping.current(config.subordinate_ids), config.store)
    return _stores.setdefault(store.root, store)


class _StoredSnapshot(OwnedResource):
    kind = "snapshot"

    def __init__(self, store: Store, snapshot_id: str) -> None:
        super().__init__(snapshot_id, location=store.root)
        self._store = store

    async def _delete(self) -> bool:
        return await self._store.remove_snapshot(self.name)


class BubblewrapProvider(Provider):
    config: BubblewrapConfig

    @cached_property
    def _store(self) -> Store:
        return _store_of(self.config).checked()

    async def check_available(self) -> None:
        """Only a real attempt shows whether this user may make namespaces."""
        config, store = self.config, self._store
        for name in ("bwrap", "unshare", "mount"):
            program(name)
        seccomp.program()
        trial = [*store.ids.as_root(), *isolating(store.ids), "--ro-bind", "/", "/"]
        try:
            await run_program([*trial, "--proc", "/proc", "true"], os.environ, config.start_timeout)
        except ProgramFailed as error:
            failure = launch_failure(str(error), store.root)
            raise failure or BackendUnavailable(f"bwrap does not work here: {error}.") from None
        if config.network == "open":
            try:
                find_stack()
            except Unsupported as error:
                raise BackendUnavailable(str(error)) from None
        image = config.image or DEFAULT_IMAGE
        if config.pull == "never" and not config.snapshot:
            try:
                await _obtain(store, image, config, config.platform)
            except StartFailed as error:
                raise BackendUnavailable(str(error)) from None

    async def list_sandboxes(self) -> list[SandboxInfo]:
        return await asyncio.to_thread(list_folders, self._store, self.config.type)

    async def remove_sandbox(self, sandbox: SandboxInfo) -> None:
        if not is_sandbox_name(sandbox.name):
            raise ConfigError(
                f"{sandbox.name!r} is not a sandbox's name. Pass one from list_sandboxes()."
            )
        await SandboxFolder(self._store, sandbox.name, self.config.start_timeout).delete()

    async def list_snapshots(self) -> list[Snapshot]:
        place = {"store": self._store.base}
        return [
            Snapshot(self, id=s.id, created=s.created, source=s.source, place=place)
            for s in await self._store.list_snapshots()
        ]

    async def remove_snapshot(self, snapshot_id: str) -> None:
        stored = _StoredSnapshot(self._store, snapshot_id)
        await stored.delete()
        stored.disown()


async def _obtain(
    store: Store, name: str, config: BubblewrapConfig, platform: str | None = None
) -> StoredImage:
    return await store.obtain(
        name,
        platform=platform,
        pull=config.pull,
        pull_timeout=config.pull_timeout,
        response_timeout=config.response_timeout,
    )


class BubblewrapRuntime(ReconnectingRuntime):
    """Runs commands from an image in namespaces of this machine, with no daemon and no root."""

    config_class = BubblewrapConfig
    config: BubblewrapConfig
    provider_class = BubblewrapProvider
    capabilities = frozenset(Capability) - {Capability.COMPOSE}
    _keeps_sandboxes_apart = _dials_door = True
    _optional = True
    _sandbox: Sandbox | None = None
    _image: StoredImage
    _has_started = False

    def __init__(self, config: BubblewrapConfig) -> None:
        self._store = _store_of(config)
        if not self._store.ids.has_other_users:
            self._narrow(Capability.USER_SWITCHING, _NO_OTHER_USERS)
        if reason := cgroups.why_unavailable():
            self._narrow(
                Capability.RESOURCE_LIMITS, f"Limits come together or not at all. {reason}"
            )
        super().__init__(config)

    @cached_property
    def _own_provider(self) -> Provider:
        """It keeps to this runtime's store, although the default may have changed since."""
        return self.provider_class(self.config.model_copy(update={"store": self._store.base}))

    def _is_default_user(self, user: str) -> bool:
        return all(name in ("root", "0") for name in user.split(":"))

    async def _start(self) -> None:
        await super()._start()
        if not self._has_python:
            await self._check_programs_run(self._image.name, self._image.platform)
        self._has_started = True
        if self.config.linger:
            self._current_sandbox().outlast_loop()

    async def _connect(self, request: ConnectRequest) -> Connection:
        program("bwrap")  # A machine that cannot run it is refused before any pull.
        self._store.checked()
        if self.config.network == "open":
            find_stack()
        # Another process may prune an image between our finding it and our holding its layers.
        return await retrying(LayerGone, attempts=3)(self._connect_once, request)

    async def _connect_once(self, request: ConnectRequest) -> Connection:
        config = self.config
        self._image = image = await self._find_image()
        env = image_env(image)
        folder = image.config.get("WorkingDir") or config.fallback_workdir
        self.workdir = config.workdir or posixpath.join("/", folder)
        link = await with_guest_python(
            partial(self._launch, request.python_args),
            image=image.name,
            guest_image=config.guest_image,
            key=image.id,
        )
        can_switch = self._store.ids.has_other_users
        return Connection(
            link=link,
            workdir=self.workdir,
            image_user=(image.config.get("User") or None) if can_switch else None,
            base_env=env,
            image_env={name: env[name] for name in ("HOME", "USER", "LOGNAME") if name in env},
            ulimits=config.ulimits,
            extra_hosts=config.extra_hosts,
            has_own_cgroup=True,  # It sees none but the one that its limits are in.
            mounts=tuple(mount.target for mount in config.mounts),
            door=Door(fd=self._current_sandbox().door_fd, facts={"image": vars(image)}),
        )

    async def _find_sandbox(self, sandbox: SandboxInfo) -> Door:
        self._sandbox = Sandbox(self._store.checked(), self.name, self.config)
        self._sandbox.adopt()
        return Door()

    async def _adopt(self, request: AdoptRequest) -> None:
        image = request.facts["image"]
        self._image = StoredImage(**{**image, "layers": tuple(image["layers"])})
        self._has_started = True

    async def _dial_guest(self, request: ConnectRequest) -> Link:
        try:
            return SocketLink(self._current_sandbox().folder.dial_door())
        except (FileNotFoundError, ConnectionRefusedError):
            raise gone(self.name, "lost", "its guest has ended") from None
        except OSError as error:
            raise BackendUnavailable(f"Sandbox {self.name} cannot be entered: {error}.") from None

    def _sandbox_resources(self) -> Sequence[OwnedResource]:
        return [self._sandbox.folder] if self._sandbox else []

    async def _find_image(self) -> StoredImage:
        config, store = self.config, self._store
        if not config.snapshot:
            platform = config.platform or default_platform()
            return await _obtain(store, config.image or DEFAULT_IMAGE, config, platform)
        if image := await store.find_snapshot(config.snapshot):
            return image
        raise StartFailed(
            f"The store has no snapshot {printable(config.snapshot, 100)!r}. "
            "See `runtime snapshots ls`; the name of an image goes in `image`."
        )

    async def _launch(self, python_args: Sequence[str], python: GuestPython) -> Link:
        config, store = self.config, self._store
        if self._sandbox:
            await self._sandbox.remove(wait=True)
        self._sandbox = sandbox = Sandbox(store, self.name, config)
        top = await mount_points(store, self._image, for_python=python.is_copy)
        layers, self._has_python = [*self._image.layers, top], not python.is_copy
        lent = [await self._python_copy()] if python.is_copy else []
        own_env = {"PATH": DEFAULT_PATH, "HOME": "/root", "HOSTNAME": sandbox.folder.hostname}
        launch = Launch(
            argv=guest_command(python, python_args),
            env={**own_env, **image_env(self._image)},
            workdir=self.workdir,
            binds=[(sandbox.folder.layers / str(len(layers)), python.folder, False)] * len(lent),
        )
        link = await sandbox.start(layers, launch, lent, self._reconnect_labels())
        content = None if config.mounts else (self._image.id, *layers, *lent)
        try:  # The network comes up while Python starts. The guest's failure says more.
            booting = boot_guest(
                link, sandbox=self.name, timeout=config.start_timeout, cache_key=content
            )
            await gather_all([booting, sandbox.set_route(config.network == "open")])
        except NoUsablePython as error:
            raise await sandbox.failure() or error from None
        link.close_stderr()
        return link

    async def _python_copy(self) -> str:
        try:
            source = await _obtain(self._store, self.config.guest_image, self.config)
        except (StartFailed, AuthError) as error:
            raise NoUsablePython(str(error)) from None
        return await python_copy(self._store, source, self.config)

    def _current_sandbox(self) -> Sandbox:
        if not self._sandbox:
            raise self._lifecycle.why_gone()
        return self._sandbox

    async def _set_route(self, request: RouteRequest) -> None:
        await self._current_sandbox().set_route(request.is_open)

    async def _snapshot(self, request: SnapshotRequest) -> Snapshot:
        config, store, upper = self.config, self._store, self._current_sandbox().folder.upper
        stored = _StoredSnapshot(store, f"anyruntime-snapshot:{os.urandom(8).hex()}")
        async with on_failure(stored.remove), self._taking_snapshot():
            spared = [mount.target for mount in config.mounts]
            if path := await self._changed_mount(spared=spared, watched=[*config.tmpfs]):
                raise Unsupported(
                    f"Sandbox {self.name} has changed {printable(path)}, which is a tmpfs, and a "
                    "snapshot leaves those out. Keep those files elsewhere, or remove them first."
                )
            stored.own()
            try:
                await store.save_snapshot(stored.name, self._image, upper, source=self.name)
                self._lifecycle.check_running()  # A removal would have taken files meanwhile.
            except Exception:
                self._lifecycle.check_running()
                raise
        if request.keep:
            stored.disown()
        place = {"store": store.base}
        return Snapshot(self, id=stored.name, created=time.time(), source=self.name, place=place)

    async def _inspect_exit(self) -> GuestExit:
        return await self._current_sandbox().inspect_exit()

    async def _memory_is_full(self) -> bool:
        cgroup = self._sandbox and self._sandbox.folder.cgroup
        return bool(cgroup and cgroup.memory_is_full())

    async def _destroy(self) -> None:
        if self._sandbox and not self._sandbox.folder.is_owned:
            await self._sandbox.leave()
        elif self._sandbox:  # A start that fails has left nothing by the time that it raises.
            await self._sandbox.remove(wait=not self._has_started)
        self._sandbox = None  # A harness may keep thousands of stopped runtimes.
