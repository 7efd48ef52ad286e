"""The calls to a cluster that need no running sandbox."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from typing import TYPE_CHECKING, Any

from .. import NAME_LABEL, Provider, SandboxInfo
from ..utils import import_sdk
from ._config import KubernetesConfig
from ._manifest import LABELS_ANNOTATION

if TYPE_CHECKING:
    from ._client import Client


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
            if labels[NAME_LABEL] == (name := pod["metadata"]["name"]):
                created = datetime.fromisoformat(pod["metadata"]["creationTimestamp"]).timestamp()
                return SandboxInfo(
                    type=self.config.type, id=name, name=name, created=created, labels=labels
                )
        return None

    async def remove_sandbox(self, sandbox: SandboxInfo) -> None:
        async with self._pods() as (client, pods):
            from ._pod import PodResource

            await PodResource(client.source, pods, sandbox.id, self.config.start_timeout).delete()
