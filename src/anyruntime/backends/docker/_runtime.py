from __future__ import annotations

import asyncio
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from ..._channel.boot import NoUsablePython, boot
from ..._channel.link import Link
from ..._channel.runtime import ChannelRuntime, Connection, ConnectRequest, GuestExit
from ..._core.capabilities import Capability
from ..._core.errors import (
    AuthError,
    BackendUnavailable,
    MachineLacks,
    SandboxError,
    StartFailed,
    UnknownUser,
    printable,
)
from ..._core.owner import NAME_LABEL, SandboxInfo
from ..._core.requests import CommandRequest
from ._config import DEFAULT_IMAGE, DockerConfig
from ._container import Container, list_ours, remove_container
from ._endpoint import Endpoint, find_endpoint
from ._engine import Engine, EngineError
from ._images import Image, ensure_image, find_image, not_local
from ._lending import LENT_PYTHON, LentPython
from ._network import ensure_network
from ._shared import shared
from ._spec import check_engine_can_honour, gpus_match, guest_container, host_settings

# Finding out costs a failed start, so it is remembered by image id.
_lacking_python: dict[str, str] = {}
_engine_info: dict[Endpoint, dict[str, Any]] = {}
# gVisor and Kata have kernels of their own, which see only the interfaces present at start.
_SEE_LATE_NETWORKS = ("runc", "crun")


class DockerRuntime(ChannelRuntime):
    """Runs commands in a container whose PID 1 is the guest."""

    config_class = DockerConfig
    config: DockerConfig
    capabilities = frozenset(
        {Capability.TASK_IMAGES, Capability.USER_SWITCHING, Capability.RESOURCE_LIMITS}
    )

    _container: Container | None = None
    _image_user: str | None = None

    def __init__(self, config: DockerConfig) -> None:
        super().__init__(config)
        if not config._can_switch_users():
            self.capabilities -= {Capability.USER_SWITCHING}

    def _is_default_user(self, user: str) -> bool:
        default = self.config.user or self._image_user or "root"
        return user in (default, *self._guest_account) or {user, default} == {"root", "0"}

    async def _open_engine(self) -> Engine:
        endpoint = find_endpoint(self.config.docker_host, self.config.docker_context)
        return await Engine.connect(endpoint, self.config.response_timeout)

    async def _check_available(self) -> None:
        engine = await self._open_engine()
        image = self.config.image or DEFAULT_IMAGE
        if self.config.pull == "never" and not self.config.dockerfile:
            with _engine_errors(BackendUnavailable, f"look up the image {image}"):
                if not await find_image(engine, image):
                    raise BackendUnavailable(not_local(image))

    async def _start(self) -> None:
        with _engine_errors(StartFailed, f"start sandbox {self.name}"):
            await super()._start()
        if model := self.config._gpu_request()[0]:
            await self._check_gpus(model)

    async def _connect(self, request: ConnectRequest) -> Connection:
        config = self.config
        self._engine = engine = await self._open_engine()
        info = await _checked_info(engine, config)
        self._oci_runtime = config.oci_runtime or info.get("DefaultRuntime")
        if config.dockerfile:
            from ._build import ensure_built

            image = await ensure_built(engine, config)
        else:
            image = await ensure_image(engine, config.image or DEFAULT_IMAGE, config)
        self._image_user = image.user
        self._network = None if config.network == "none" else await ensure_network(engine)
        link = await self._launch_guest(image, request.python_args)
        return Connection(
            link=link,
            workdir=config.workdir or posixpath.join("/", image.workdir or "app"),
            # Without the right to switch, the engine has started the guest as that user.
            image_user=image.user if config._can_switch_users() else None,
            base_env=image.env,
            image_env={
                name: image.env[name] for name in ("HOME", "USER", "LOGNAME") if name in image.env
            },
        )

    async def _launch_guest(self, image: Image, python_args: Sequence[str]) -> Link:
        why = _lacking_python.get(image.id)
        if why is None:
            try:
                return await self._launch(image, ("python3", *python_args))
            except NoUsablePython as error:
                why = str(error)
        try:
            link = await self._launch_with_lent_python(image, python_args)
        except (NoUsablePython, _NoLender) as error:
            raise StartFailed(
                f"The image {image.name} has no usable Python ({why}), and none could be lent "
                f"from {self.config.guest_image} ({str(error).rstrip('.')}). Either install "
                "Python 3.7 or newer in the image, or set `guest_image` to an image that has it."
            ) from None
        _lacking_python[image.id] = why
        return link

    async def _launch_with_lent_python(self, image: Image, python_args: Sequence[str]) -> Link:
        try:
            lender = await ensure_image(self._engine, self.config.guest_image, self.config)
        except (StartFailed, AuthError) as error:
            raise _NoLender(str(error)) from None
        lent = LentPython(self._engine, lender)
        if await lent.exists():
            with suppress(NoUsablePython):  # It is being filled, or whoever filled it died.
                return await self._launch(image, (*LENT_PYTHON, *python_args), lent)
        await lent.fill(self.config.start_timeout)
        return await self._launch(image, (*LENT_PYTHON, *python_args), lent)

    async def _launch(
        self, image: Image, command: Sequence[str], lent: LentPython | None = None
    ) -> Link:
        config = self.config
        user = "0" if config._can_switch_users() else config.user or image.user or "0"
        spec = guest_container(image.id, command, user)
        spec["Labels"] = config.labels
        spec["HostConfig"].update(host_settings(config), NetworkMode=self._network or "none")
        if lent:
            spec["HostConfig"]["Mounts"].append(lent.mount())
        await self._destroy()
        self._container = container = Container(self._engine, self.name, config.start_timeout)
        await container.create(spec)
        self.id = container.id or self.name
        link = await container.attach()
        # Joining the network takes as long as the guest's start, so the two are made to overlap.
        late_network = self._network if self._oci_runtime in _SEE_LATE_NETWORKS else None
        if late_network:
            await container.leave(late_network)
        try:
            await container.start()
        except EngineError as error:
            if f'"{command[0]}"' not in str(error):
                raise
            raise NoUsablePython(f"{command[0]} cannot be found or run") from None
        steps = [self._boot(link), *([container.join(late_network)] if late_network else [])]
        for failure in await asyncio.gather(*steps, return_exceptions=True):
            if failure:  # The guest's comes first: a container that has exited cannot join.
                raise failure
        return link

    async def _boot(self, link: Link) -> None:
        seconds = self.config.start_timeout
        try:
            async with asyncio.timeout(seconds):
                await boot(link)
        except TimeoutError:
            raise StartFailed(
                f"The Python of sandbox {self.name} gave no answer in {seconds:g} s. "
                "Raise `start_timeout` or `cpus`, or check the image's python3."
            ) from None

    async def _check_gpus(self, model: str) -> None:
        """The engine hands out GPUs by count, so their model can only be checked afterwards."""
        argv = ("nvidia-smi", "--query-gpu=name", "--format=csv,noheader")
        request = CommandRequest(argv=argv, cwd="/", env={}, user=None, timeout=60, max_output=4096)
        result = await self._run(request)
        names = result.stdout.splitlines() if result.ok else []
        if not gpus_match(model, names):
            found = printable(", ".join(names)) or "GPUs that nvidia-smi does not name"
            raise StartFailed(
                f"The engine gave sandbox {self.name} {found}, not {model}. "
                "Use an engine that has them, or set `gpu` to a plain count."
            )

    async def _inspect_exit(self) -> GuestExit:
        assert self._container
        return await self._container.inspect_exit()

    async def _destroy(self) -> None:
        if self._container:
            await self._container.remove()

    async def _list(self) -> list[SandboxInfo]:
        with _engine_errors(BackendUnavailable, "list its containers"):
            containers = await list_ours(await self._open_engine())
        return [
            SandboxInfo(
                type=self.config.type,
                id=container["Id"],
                name=container["Labels"][NAME_LABEL],
                created=container["Created"],
                labels=container["Labels"],
            )
            for container in containers
        ]

    async def _remove(self, sandbox: SandboxInfo) -> None:
        with _engine_errors(SandboxError, f"remove {sandbox.name}"):
            await remove_container(await self._open_engine(), sandbox.id, self.config.start_timeout)


async def _checked_info(engine: Engine, config: DockerConfig) -> dict[str, Any]:
    """The engine is slow to describe itself, so it is asked again only before a refusal."""
    if known := _engine_info.get(engine.endpoint):
        with suppress(MachineLacks):
            check_engine_can_honour(config, known)
            return known
    info: dict[str, Any] = await shared((engine.endpoint, "info"), lambda: engine.get("/info"))
    _engine_info[engine.endpoint] = info
    check_engine_can_honour(config, info)
    return info


class _NoLender(Exception):
    pass


@contextmanager
def _engine_errors(kind: type[SandboxError], action: str) -> Iterator[None]:
    try:
        yield
    except EngineError as error:
        if re.search("unable to find (user|group)", str(error)):
            raise UnknownUser(f"Docker could not {action}: {error}. Add it to the image.") from None
        advice = "Check the config against the engine's reason."
        if "could not select device driver" in str(error):
            advice = "Install the NVIDIA Container Toolkit, or leave `gpu` out."
        raise kind(f"Docker could not {action}: {error}. {advice}") from None
