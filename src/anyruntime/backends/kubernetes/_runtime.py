from __future__ import annotations

import os
from dataclasses import replace
from typing import TYPE_CHECKING

from .. import (
    Capability,
    ChannelRuntime,
    Connection,
    ConnectRequest,
    GuestExit,
    GuestPython,
    Link,
    NoUsablePython,
    StartFailed,
    boot_guest,
    with_guest_python,
)
from ..options import DEFAULT_IMAGE
from ._config import KubernetesConfig
from ._manifest import NOBODY, Shape, folder_to_make, manifest, with_prelude
from ._provider import KubernetesProvider, acquire_client

if TYPE_CHECKING:
    from ._client import Client
    from ._pod import Pod

_SURVEY = rb"(\d+) (\d+) (/[^\0]*)"
# Finding out what a pod needs costs a start, so it is remembered.
_shapes: dict[tuple[object, ...], Shape] = {}


class KubernetesRuntime(ChannelRuntime):
    """Runs commands in a pod. The guest is started by exec, as attached output would be logged."""

    config_class = KubernetesConfig
    config: KubernetesConfig
    provider_class = KubernetesProvider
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

    async def _connect(self, request: ConnectRequest) -> Connection:
        config = self.config
        self._client = client = await acquire_client(config)
        pods = await client.pods_path(config.namespace)
        from ._pod import NeedsRestricting, Pod

        image = config.image, config.platform
        key = client.source, pods, image, config.restricted, repr(config.pod_overlay)
        shape = _shapes.get(key) or Shape(is_restricted=bool(config.restricted))

        async def launch(python: GuestPython) -> tuple[Link, str, str]:
            nonlocal shape
            while True:  # Each pass but the last learns another of the shape's facts.
                shape = tried = replace(shape, python=python)
                if shape.is_restricted:
                    self.capabilities -= {Capability.USER_SWITCHING}
                    self._user(config.user)  # It refuses one that the pod cannot be.
                if self._pod:
                    await self._pod.remove()
                self._pod = Pod(client, pods, self.name, config)
                try:
                    link, user, folder = await self._launch(self._pod, shape, request)
                except NeedsRestricting:
                    if shape.is_restricted or config.restricted is False:
                        raise
                    shape = replace(shape, is_restricted=True)
                    continue
                if not (user.startswith("0:") or shape.is_restricted or shape.image_user):
                    shape = replace(shape, image_user=user)
                if folder == "/" and not config.workdir:
                    shape = replace(shape, lacks_workdir=True)
                has_folder = folder_to_make(config, shape) == folder_to_make(config, tried)
                if has_folder and shape.image_user == tried.image_user:
                    return link, user, folder

        link, user, folder = await with_guest_python(
            launch, image=config.image or DEFAULT_IMAGE, guest_image=config.guest_image, key=key
        )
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
        """Return the link, and the user and the folder that the guest began with."""
        await pod.create(manifest(self.config, self.name, shape))
        await pod.until_running(shape.python.argv[0])
        *options, loader = request.python_args
        program = with_prelude(self.name, loader)
        link = await pod.exec([*shape.python.argv, *options, program])
        try:
            uid, gid, folder = await boot_guest(
                link, sandbox=self.name, timeout=self.config.start_timeout, preamble=_SURVEY
            )
        except NoUsablePython:
            if not link.was_cut:
                raise
            raise StartFailed(
                f"Sandbox {self.name} could not start: its stream was cut. Try again."
            ) from None
        return link, f"{int(uid)}:{int(gid)}", os.fsdecode(folder)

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
