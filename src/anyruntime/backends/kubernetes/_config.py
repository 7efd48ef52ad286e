"""The options of the Kubernetes backend, and the checks on them."""

from __future__ import annotations

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from .. import Capability
from ..errors import cannot_honour
from ..options import (
    HOST_GATEWAY,
    ContainerOptions,
    Duration,
    HostPath,
    Listed,
    Lowered,
    Roles,
    Text,
)

CONTAINER = "sandbox"
ARCH_LABEL = "kubernetes.io/arch"
SHM = "/dev/shm"
DNS_NAME = re.compile(
    r"(?=.{1,253}$)[a-z0-9]([a-z0-9-]*[a-z0-9])?(\.[a-z0-9]([a-z0-9-]*[a-z0-9])?)*"
)

_SHORTEST_ORPHAN_TIMEOUT = 1.0
# In these tables of a manifest, the user chooses the keys.
_FREE_TABLES = ("labels", "annotations", "nodeSelector", "matchLabels", "volumeAttributes")
_ONE_WORD_FIELDS = ("hostname", "subdomain", "namespace", "nameservers")
# An emptyDir takes a size and can be read-only. The other options here hold for it anyway.
_EMPTY_DIR_OPTIONS = re.compile(r"size=.*|r[ow]|exec|suid|dev|relatime|mode=0?1777|[ug]id=0")
# These fields of a pod's spec describe a task, and not the place where it runs.
_TASK_FIELDS = (
    *("containers", "initContainers", "volumes", "resources", "resourceClaims"),
    *("activeDeadlineSeconds", "hostPID", "hostIPC"),
)


def _check_namespace(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", name):
        raise ValueError(f"{name!r} is not the name of a namespace")
    return name


def _api_spelling(value: JsonValue) -> JsonValue:
    """Lower-case one-word fields, such as `Effect`. The cluster judges any other spelling."""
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


class KubernetesConfig(ContainerOptions):
    """Options of the Kubernetes backend."""

    _roles: ClassVar[Roles] = {
        "narrows": ("restricted",),
        "access": ("kubeconfig", "context", "namespace"),
    }

    type: Annotated[str, Lowered] = "kubernetes"
    kubeconfig: HostPath | None = None
    context: Text | None = None
    namespace: Annotated[str, Lowered, AfterValidator(_check_namespace)] | None = None
    pull: Annotated[Literal["missing", "never", "always"], Lowered] = "missing"  # type: ignore[assignment]
    pull_secrets: Annotated[tuple[Text, ...], Listed] = ()
    schedule_timeout: Duration = 5.0
    orphan_timeout: Duration = 120.0
    restricted: bool | None = None
    node_selector: dict[Text, str] = Field(default_factory=dict)
    tolerations: Annotated[tuple[_ApiTable, ...], Listed] = ()
    runtime_class: Text | None = None
    gpu_resource: Text = "nvidia.com/gpu"
    gpu_label: Text = "nvidia.com/gpu.product"
    pod_overlay: _ApiTable = Field(default_factory=dict, repr=False)

    def __init__(self, /, **options: Any) -> None:
        if options.get("container_overlay"):
            cause = "a pod is not made by an engine"
            raise cannot_honour("kubernetes", "container_overlay", "Use pod_overlay", cause)
        super().__init__(**options)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if stray := sorted(self.pod_overlay.keys() - {"metadata", "spec"}):
            raise ValueError(f"pod_overlay holds `metadata` and `spec`, so move {stray[0]!r} in")
        if self.orphan_timeout < _SHORTEST_ORPHAN_TIMEOUT:
            raise ValueError("orphan_timeout must be at least 1 s")
        if self.restricted and self.user and not self._numeric_user():
            raise ValueError("with restricted, user must be a uid other than 0, or uid:gid")
        if self.shm_gb and SHM in self.tmpfs:
            raise ValueError(f"give either shm_gb or a tmpfs at {SHM}")
        spec = self.pod_overlay.get("spec")
        spec = spec if isinstance(spec, dict) else {}
        if self.extra_hosts and "hostAliases" in spec:
            raise ValueError("give either extra_hosts or hostAliases in pod_overlay")
        selectors = {"node_selector": self.node_selector, "pod_overlay": spec.get("nodeSelector")}
        for option, selector in selectors.items():
            arch = selector.get(ARCH_LABEL) if isinstance(selector, dict) else None
            if self.platform and arch not in (None, self._arch()):
                raise ValueError(f"platform {self.platform} contradicts {arch!r} in {option}")
        return self

    def _needs(self) -> dict[str, Capability]:
        if self.platform and self.platform != f"linux/{self._arch()}":
            cause = f"nodes have no label for the variant of {self.platform}"
            raise cannot_honour(self.type, "platform", f"Use linux/{self._arch()}", cause)
        for path, text in self.tmpfs.items():
            for option in filter(None, text.split(",")):
                if not _EMPTY_DIR_OPTIONS.fullmatch(option):
                    cause = f"an emptyDir, as at {path}, cannot be mounted with {option!r}"
                    raise cannot_honour(self.type, "tmpfs", "Keep to `size` and `ro`", cause)
        for host, address in self.extra_hosts.items():
            if address == HOST_GATEWAY:
                raise cannot_honour(
                    self.type, "extra_hosts", "Use reach_host()", f"a pod has no {address!r}"
                )
            if not DNS_NAME.fullmatch(host):
                cause = f"{host!r} is not a DNS name"
                raise cannot_honour(
                    self.type, "extra_hosts", "Keep to letters, digits, dots and hyphens", cause
                )
        return super()._needs()

    def _without_task(self) -> dict[str, Any]:
        """Of the containers, only what a cluster may demand of the sandbox's own is kept."""
        overlay: dict[str, Any] = self.pod_overlay
        spec = overlay.get("spec") or {}
        kept = {key: value for key, value in spec.items() if key not in _TASK_FIELDS}
        for container in spec.get("containers") or ():
            if container.get("name") == CONTAINER:
                own = {k: container[k] for k in ("name", "securityContext") if k in container}
                if "resources" in container:
                    own["resources"] = {"limits": {"cpu": "500m", "memory": "512Mi"}}
                kept["containers"] = [own]
        changed = {"pod_overlay": {**overlay, "spec": kept}} if overlay else {}
        return super()._without_task() | changed

    def _may_be_read_only(self) -> bool:
        return self.read_only or bool(self.pod_overlay)

    def _arch(self) -> str | None:
        return self.platform and self.platform.split("/")[1]

    def _numeric_user(self) -> tuple[int, int] | None:
        """Return the user as a uid other than 0 and a gid, if it was given in that form."""
        found = re.fullmatch(r"([1-9]\d{0,9})(?::(\d{1,10}))?", self.user or "", re.ASCII)
        return (int(found[1]), int(found[2] or found[1])) if found else None
