from __future__ import annotations

import asyncio
import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING

from ..._channel.boot import NoUsablePython, boot, last_words
from ..._channel.link import Link
from ..._channel.runtime import ChannelRuntime, Connection, ConnectRequest, GuestExit
from ..._core.capabilities import Capability
from ..._core.config import DEFAULT_IMAGE
from ..._core.errors import BackendUnavailable, StartFailed, printable
from ..._core.owner import SandboxInfo
from ..._core.tasks import in_thread
from . import _programs as programs
from ._config import KubernetesConfig
from ._manifest import NOBODY, Shape, folder_to_make, manifest

if TYPE_CHECKING:
    from ._client import Client
    from ._pod import Pod

_LONGEST_SURVEY = 8192
# Finding out costs a start, so it is remembered.
_shapes: dict[tuple[object, ...], Shape] = {}


class KubernetesRuntime(ChannelRuntime):
    """Runs commands in a pod. The guest is started by exec, as attached output would be logged."""

    config_class = KubernetesConfig
    config: KubernetesConfig
    capabilities = frozenset(Capability) - {
        Capability.COMPOSE,
        Capability.NETWORK_POLICY,
        Capability.SNAPSHOTS,
    }
    billed = True

    _client: Client | None = None
    _pod: Pod | None = None

    def __init__(self, config: KubernetesConfig) -> None:
        super().__init__(config)
        if config.restricted:
            self.capabilities -= {Capability.USER_SWITCHING}

    def _is_default_user(self, user: str) -> bool:
        own = self.config.user if self.config._numeric_user() else str(NOBODY)
        return user in (own, *self._guest_account)

    async def _acquire(self) -> Client:
        try:
            await in_thread(import_module, "._pod", __package__)
        except ImportError as error:
            raise BackendUnavailable(
                f"The Kubernetes client cannot be imported: {printable(str(error), 300)}. "
                "Install anyruntime with its extra `kubernetes`."
            ) from None
        from ._client import Client
        from ._credentials import Source

        return Client.acquire(Source.find(self.config.kubeconfig, self.config.context))

    async def _namespace(self, client: Client) -> str:
        return self.config.namespace or (await client.credentials()).namespace

    @asynccontextmanager
    async def _briefly(self) -> AsyncIterator[tuple[Client, str]]:
        client = await self._acquire()
        try:
            yield client, await self._namespace(client)
        finally:
            await client.release()

    async def _connect(self, request: ConnectRequest) -> Connection:
        self._client = client = await self._acquire()
        from ._pod import NeedsRestricting, Pod

        config, namespace = self.config, await self._namespace(client)
        image = config.image, config.platform
        key = client.source, namespace, image, config.restricted, repr(config.pod_overlay)
        shape = _shapes.get(key) or Shape(is_restricted=bool(config.restricted))
        while True:  # Each pass but the last learns another of the shape's facts.
            if shape.is_restricted:
                self.capabilities -= {Capability.USER_SWITCHING}
                self._user(config.user)  # It refuses one that the pod cannot be.
            if self._pod:
                await self._pod.remove()
            self._pod = pod = Pod(client, namespace, self.name, config)
            try:
                link, user, folder = await self._launch(pod, shape, request)
            except NeedsRestricting:
                if shape.is_restricted or config.restricted is False:
                    raise
                shape = replace(shape, is_restricted=True)
            except NoUsablePython as error:
                if shape.lacks_python:
                    raise self._no_python(shape.lacks_python, error) from None
                shape = replace(shape, lacks_python=str(error))
            else:
                tried = shape
                if not (user.startswith("0:") or shape.is_restricted or shape.image_user):
                    shape = replace(shape, image_user=user)
                if folder == "/" and not config.workdir:
                    shape = replace(shape, lacks_workdir=True)
                has_folder = folder_to_make(config, shape) == folder_to_make(config, tried)
                if has_folder and shape.image_user == tried.image_user:
                    break
        _shapes[key] = shape
        if not user.startswith("0:"):  # The overlay or the cluster has the last word.
            self.capabilities -= {Capability.USER_SWITCHING}
        fallback = shape.fallback_workdir(config)
        return Connection(
            link=link,
            workdir=config.workdir or (fallback if folder == "/" else folder),
            image_user=shape.image_user if user.startswith("0:") else None,
            orphan_timeout=config.orphan_timeout,
            ulimits=config.ulimits,
        )

    async def _launch(
        self, pod: Pod, shape: Shape, request: ConnectRequest
    ) -> tuple[Link, str, str]:
        """Also returns the user and the folder that the guest began with."""
        await pod.create(manifest(self.config, self.name, shape))
        await pod.until_running(shape.python[0])
        *options, loader = request.python_args
        link = await pod.exec([*shape.python, *options, programs.with_prelude(self.name, loader)])
        seconds, survey = self.config.start_timeout, b""
        try:
            async with asyncio.timeout(seconds):
                while b"\0" not in survey and len(survey) < _LONGEST_SURVEY:
                    if not (data := await link.read()):
                        raise NoUsablePython(last_words(link))
                    survey += data
                if not (found := re.fullmatch(rb"(\d+) (\d+) (/[^\0]*)\0", survey)):
                    raise NoUsablePython("it wrote to stdout in place of the guest")
                await boot(link)
        except NoUsablePython:
            if not link.was_cut:
                raise
            raise StartFailed(
                f"Sandbox {self.name} could not start: its stream was cut. Try again."
            ) from None
        except TimeoutError:
            raise StartFailed(
                f"The Python of sandbox {self.name} gave no answer in {seconds:g} s. "
                "Raise `start_timeout` or `cpus`, or check the image's python3."
            ) from None
        return link, f"{int(found[1])}:{int(found[2])}", os.fsdecode(found[3])

    def _no_python(self, own: str, lent: Exception) -> StartFailed:
        return StartFailed(
            f"The image {self.config.image or DEFAULT_IMAGE} has no usable Python ({own}), and "
            f"none could be lent from {self.config.guest_image} ({lent}). Either install Python "
            "3.7 or newer in the image, or set `guest_image` to an image that has it."
        )

    async def _inspect_exit(self) -> GuestExit:
        assert self._pod
        return await self._pod.inspect_exit()

    async def _destroy(self) -> None:
        client, self._client = self._client, None
        try:
            if self._pod:
                await self._pod.remove()
        finally:
            if client:
                await client.release()

    async def _check_available(self) -> None:
        async with self._briefly() as (client, namespace):
            from ._pod import pods_path

            await client.call("GET", pods_path(namespace), self.config.response_timeout, limit="1")

    async def _list(self) -> list[SandboxInfo]:
        async with self._briefly() as (client, namespace):
            from ._pod import list_ours

            return await list_ours(client, namespace, self.config)

    async def _remove(self, sandbox: SandboxInfo) -> None:
        async with self._briefly() as (client, namespace):
            from ._pod import delete, pods_path

            await delete(client, f"{pods_path(namespace)}/{sandbox.id}", self.config.start_timeout)
