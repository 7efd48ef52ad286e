"""The provider and the runtime of the Kubernetes backend.

A sandbox's pod is replaced until it suits its image and its namespace.
"""

from __future__ import annotations

import json
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from .. import (
    NAME_LABEL,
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
    SandboxInfo,
    boot_guest,
    with_guest_python,
)
from ..errors import StartFailed
from ..options import DEFAULT_IMAGE
from ..utils import import_sdk
from . import _status as status
from ._config import KubernetesConfig
from ._manifest import LABELS_ANNOTATION, NOBODY, PodNeeds, folder_to_make, manifest, with_prelude

if TYPE_CHECKING:
    from ._client import Client
    from ._pod import Pod

_UID_GID_FOLDER = rb"(\d+) (\d+) (/[^\0]*)"
# Finding out what a pod needs costs a start, so it is remembered.
_known_needs: dict[tuple[object, ...], PodNeeds] = {}


async def acquire_client(config: KubernetesConfig) -> Client:
    """The client library is slow to import and may be missing, so it is imported on first use."""
    advice = "Install anyruntime with its extra `kubernetes`"
    await import_sdk(f"{__package__}._pod", name="The Kubernetes client", advice=advice)
    from ._client import Client
    from ._credentials import Source

    return await Client.acquire(Source.find(config.kubeconfig, config.context))


class KubernetesProvider(Provider):
    config: KubernetesConfig

    @asynccontextmanager
    async def _pods(self) -> AsyncIterator[tuple[Client, str]]:
        """Yield a client, and the path of the pods in the config's namespace."""
        client = await acquire_client(self.config)
        try:
            yield client, await client.pods_path(self.config.namespace)
        finally:
            await client.release()

    async def check_available(self) -> None:
        async with self._pods() as (client, pods):
            await client.call("GET", pods, self.config.response_timeout, limit="1")

    async def list_sandboxes(self) -> list[SandboxInfo]:
        found = []
        query = {"labelSelector": NAME_LABEL, "limit": "500", "continue": ""}
        async with self._pods() as (client, pods):
            while True:
                page = await client.call("GET", pods, self.config.response_timeout, None, **query)
                found += [info for pod in page["items"] or () if (info := self._describe(pod))]
                query["continue"] = page["metadata"].get("continue")
                if not query["continue"]:
                    return found

    def _describe(self, pod: dict[str, Any]) -> SandboxInfo | None:
        """Return None for a pod that is not ours."""
        with suppress(KeyError, ValueError, TypeError):
            labels = json.loads(pod["metadata"]["annotations"][LABELS_ANNOTATION])
            if labels[NAME_LABEL] == pod["metadata"]["name"]:
                created = pod["metadata"]["creationTimestamp"]
                runs = status.is_running(pod)
                return SandboxInfo.from_labels(self.config.type, labels, created, is_running=runs)
        return None

    async def remove_sandbox(self, sandbox: SandboxInfo) -> None:
        async with self._pods() as (client, pods):
            from ._pod import PodResource

            await PodResource(client.source, pods, sandbox.id, self.config.start_timeout).delete()


class KubernetesRuntime(ReconnectingRuntime):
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
        key: tuple[object, ...]
        key = client.source, pods, image, config.restricted, repr(config.pod_overlay)
        key = *key, self._may_linger
        needs = _known_needs.get(key) or PodNeeds(is_restricted=bool(config.restricted))

        async def launch(python: GuestPython) -> tuple[Link, str, str]:
            nonlocal needs
            while True:  # Each pass but the last learns of another need.
                needs = tried = replace(needs, python=python)
                if needs.is_restricted:
                    self.capabilities -= {Capability.USER_SWITCHING}
                    self._user(config.user)  # This refuses a user that the pod cannot run as.
                if self._pod:
                    await self._pod.remove()
                self._pod = Pod(client, pods, self.name, config)
                try:
                    link, user, folder = await self._launch(self._pod, needs, request)
                except NeedsRestricting:
                    if needs.is_restricted or config.restricted is False:
                        raise
                    needs = replace(needs, is_restricted=True)
                    continue
                if not (user.startswith("0:") or needs.is_restricted or needs.image_user):
                    needs = replace(needs, image_user=user)
                if folder == "/" and not config.workdir:
                    needs = replace(needs, lacks_workdir=True)
                has_folder = folder_to_make(config, needs) == folder_to_make(config, tried)
                if has_folder and needs.image_user == tried.image_user:
                    return link, user, folder

        link, user, folder = await with_guest_python(
            launch, image=config.image or DEFAULT_IMAGE, guest_image=config.guest_image, key=key
        )
        _known_needs[key] = needs
        if not user.startswith("0:"):  # The overlay or the cluster has the last word.
            self.capabilities -= {Capability.USER_SWITCHING}
        fallback = needs.fallback_workdir(config)
        return Connection(
            link=link,
            workdir=config.workdir or (fallback if folder == "/" else folder),
            image_user=needs.image_user if user.startswith("0:") else None,
            orphan_timeout=config.orphan_timeout,
            ulimits=config.ulimits,
            door=Door(resumes=True),
            has_own_cgroup=True,
        )

    async def _find_sandbox(self, sandbox: SandboxInfo) -> Door:
        self._client = client = await acquire_client(self.config)
        from ._pod import Pod

        self._pod = Pod(
            client, await client.pods_path(self.config.namespace), self.name, self.config
        )
        return Door(resumes=True)

    async def _dial_guest(self, request: ConnectRequest) -> Link:
        assert self._pod
        return await self._pod.exec_again(request.python_args)

    def _sandbox_resources(self) -> Sequence[OwnedResource]:
        return [self._pod.resource] if self._pod else []

    async def _launch(
        self, pod: Pod, needs: PodNeeds, request: ConnectRequest
    ) -> tuple[Link, str, str]:
        """Return the link, and the user and the folder that the guest began with."""
        await pod.create(manifest(self.config, self.name, needs, self._reconnect_labels()))
        await pod.until_running(needs.python.argv[0])
        *options, loader = request.python_args
        program = with_prelude(self.name, loader)
        link = await pod.exec([*needs.python.argv, *options, program])
        try:
            uid, gid, folder = await boot_guest(
                link,
                sandbox=self.name,
                timeout=self.config.start_timeout,
                preamble=_UID_GID_FOLDER,
                needs_door=self._may_linger,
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
