from __future__ import annotations

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from ..._core.config import (
    DEFAULT_IMAGE,
    Duration,
    HostPath,
    Image,
    Listed,
    Lowered,
    RuntimeConfig,
    SandboxPath,
    Text,
)

_SHORTEST_ORPHAN_TIMEOUT = 1.0
# The tables of a manifest whose keys are the user's own words.
_FREE_TABLES = ("labels", "annotations", "nodeSelector", "matchLabels", "volumeAttributes")
_ONE_WORD_FIELDS = ("hostname", "subdomain", "namespace", "nameservers")


def check_namespace(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", name):
        raise ValueError(f"{name!r} is not the name of a namespace")
    return name


def _api_spelling(value: JsonValue) -> JsonValue:
    """Lower the fields that are one word, as `Effect`. The cluster judges any other spelling."""
    if isinstance(value, list):
        return [_api_spelling(item) for item in value]
    if not isinstance(value, dict):
        return value
    table: dict[str, JsonValue] = {}
    for key, item in value.items():
        name = key.strip()
        if re.fullmatch(r"[A-Z]([a-z]*|[A-Z]*)", name) or name.lower() in _ONE_WORD_FIELDS:
            name = name.lower()
        if name in table:
            raise ValueError(f"names {name!r} twice")
        table[name] = item if name in _FREE_TABLES else _api_spelling(item)
    return table


_ApiTable = Annotated[dict[str, JsonValue], AfterValidator(_api_spelling)]


class KubernetesConfig(RuntimeConfig):
    """Options of the Kubernetes backend."""

    type: Annotated[str, Lowered] = "kubernetes"
    kubeconfig: HostPath | None = None
    context: Text | None = None
    namespace: Annotated[str, Lowered, AfterValidator(check_namespace)] | None = None
    pull: Annotated[Literal["missing", "never", "always"], Lowered] = "missing"
    pull_timeout: Duration = 1800.0
    pull_secrets: Annotated[tuple[Text, ...], Listed] = ()
    schedule_timeout: Duration = 5.0
    orphan_timeout: Duration = 120.0
    guest_image: Image = DEFAULT_IMAGE
    fallback_workdir: SandboxPath = "/app"
    restricted: bool | None = None
    node_selector: dict[Text, str] = Field(default_factory=dict)
    tolerations: Annotated[tuple[_ApiTable, ...], Listed] = ()
    runtime_class: Text | None = None
    gpu_resource: Text = "nvidia.com/gpu"
    gpu_label: Text = "nvidia.com/gpu.product"
    pod_overlay: _ApiTable = Field(default_factory=dict, repr=False)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if stray := sorted(self.pod_overlay.keys() - {"metadata", "spec"}):
            raise ValueError(f"pod_overlay holds `metadata` and `spec`, so move {stray[0]!r} in")
        if self.orphan_timeout < _SHORTEST_ORPHAN_TIMEOUT:
            raise ValueError("orphan_timeout must be at least 1 s")
        if self.restricted and self.user and not self._numeric_user():
            raise ValueError("with restricted, user must be a uid other than 0, or uid:gid")
        return self

    def _numeric_user(self) -> tuple[int, int] | None:
        """As a pod's security context takes it."""
        found = re.fullmatch(r"([1-9]\d{0,9})(?::(\d{1,10}))?", self.user or "", re.ASCII)
        return (int(found[1]), int(found[2] or found[1])) if found else None
