"""Define the options of a container, with `container_overlay` for anything else of its request."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from .._core.arguments import encoded
from .._core.config import (
    GIB,
    LABEL_PREFIX,
    Count,
    Duration,
    HostPath,
    Listed,
    Roles,
    Text,
    Variables,
)
from .._core.container_options import ContainerOptions, overlaid
from .._core.errors import suggestion

_FREE = {
    **dict.fromkeys(("Hostname", "Domainname", "StopSignal"), str),
    **dict.fromkeys(("ExposedPorts", "Volumes", "Labels", "Healthcheck", "HostConfig"), dict),
    "Env": list,
    "StopTimeout": int,
}
_STREAM = "the guest's stream needs it as it is"
_NETWORK = "use the option network, or a Compose file"
_CLEAN_UP = "the sandbox must go when its guest ends"
_TAKEN = {
    **dict.fromkeys(("AttachStdin", "AttachStdout", "AttachStderr"), _STREAM),
    **dict.fromkeys(("Tty", "OpenStdin", "StdinOnce"), _STREAM),
    **dict.fromkeys(("Entrypoint", "Cmd"), "use the option command"),
    **dict.fromkeys(("NetworkingConfig", "NetworkDisabled", "HostConfig.NetworkMode"), _NETWORK),
    "MacAddress": "it would be lost when the container joins our network; use a Compose file",
    **dict.fromkeys(("HostConfig.AutoRemove", "HostConfig.RestartPolicy"), _CLEAN_UP),
    "Image": "use the option image",
    "User": "use the option user",
    "WorkingDir": "use the option workdir",
    "HostConfig.Runtime": "use the option oci_runtime",
}
# We read these back, or set them too, so they need one spelling and one type.
_KNOWN_SETTINGS = {
    **dict.fromkeys(("CapAdd", "CapDrop", "Mounts", "Binds", "Ulimits", "ExtraHosts"), list),
    **dict.fromkeys(("Memory", "MemorySwap", "NanoCpus", "CpuQuota", "PidsLimit", "ShmSize"), int),
    **dict.fromkeys(("Tmpfs", "StorageOpt", "LogConfig"), dict),
    **dict.fromkeys(("ReadonlyRootfs", "Init"), bool),
    "CpusetCpus": str,
    "DeviceRequests": list,
}
# These settings of HostConfig describe a task, and not the place where it runs.
_TASK_SETTINGS = (
    *("binds", "mounts", "tmpfs", "volumesfrom", "devices", "devicerequests", "readonlyrootfs"),
    *("portbindings", "publishallports", "links", "extrahosts", "dns", "capadd"),
    *("ulimits", "pidslimit", "shmsize", "storageopt", "memory", "memoryswap", "memoryreservation"),
    *("nanocpus", "cpuquota", "cpuperiod", "sysctls", "containeridfile"),
    *("privileged", "pidmode", "ipcmode"),
)
# With less, the engine or the guest fails in ways that do not name the cause.
_LEAST_MEMORY_GB = 1 / 64
_LEAST_CPUS = 0.01

_ENGINE_OPTIONS = (
    *("guest_image", "pull", "pull_timeout", "build_timeout"),
    *("start_timeout", "response_timeout"),
)


def _checked(table: dict[str, Any], kinds: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """The engine ignores letter case in these keys, so no check may depend on it."""
    taken = {key.casefold(): advice for key, advice in _TAKEN.items()}
    spellings = {key.casefold(): key for key in kinds}
    checked = {}
    for given, value in table.items():
        key = spellings.get(given.strip().casefold(), given.strip())
        if advice := taken.get((prefix + key).casefold()):
            raise ValueError(f"{prefix}{key} cannot be set: {advice}")
        if key in checked:
            raise ValueError(f"{prefix}{key} is set twice")
        if not isinstance(value, kinds.get(key, object)):
            raise ValueError(f"{prefix}{key} must be of type {kinds[key].__name__}")
        checked[key] = value
    return checked


def _overlay(given: dict[str, Any]) -> dict[str, Any]:
    overlay = _checked(given, _FREE)
    for key in overlay.keys() - _FREE.keys():  # The engine would ignore it in silence.
        hint = suggestion(key, list(_FREE))
        raise ValueError(f"the request has no {key!r}; most settings go in HostConfig. {hint}")
    if "HostConfig" in overlay:
        overlay["HostConfig"] = _checked(overlay["HostConfig"], _KNOWN_SETTINGS, "HostConfig.")
    if any(key.lower().startswith(LABEL_PREFIX) for key in overlay.get("Labels", ())):
        raise ValueError(f"labels that begin {LABEL_PREFIX!r} are reserved")
    if not all(isinstance(entry, str) and "=" in entry for entry in overlay.get("Env", ())):
        raise ValueError("each entry of Env must be NAME=value")
    return overlay


ContainerOverlay = Annotated[dict[str, JsonValue], AfterValidator(_overlay)]


def with_overlay(spec: dict[str, Any], overlay: dict[str, Any]) -> dict[str, Any]:
    """Lists are added to, or an overlay would drop our mounts and give back NET_RAW."""
    merged: dict[str, Any] = overlaid(spec, overlay)
    for key, items in overlay.get("HostConfig", {}).items():
        if isinstance(items, list):
            merged["HostConfig"][key] = [*(spec["HostConfig"].get(key) or ()), *items]
    return merged


def without_task(overlay: dict[str, Any]) -> dict[str, Any]:
    """Drop what describes the task. At the request's top level, that is all but the labels."""
    kept: dict[str, Any] = {key: overlay[key] for key in ("Labels", "HostConfig") if key in overlay}
    if host := kept.get("HostConfig"):
        kept["HostConfig"] = {k: v for k, v in host.items() if k.lower() not in _TASK_SETTINGS}
    return kept


def capability_name(name: str) -> str:
    return name.upper().removeprefix("CAP_")


def _argument(word: str) -> str:
    encoded(word, "It")
    return word


_LinuxCapability = Annotated[Text, AfterValidator(capability_name)]


class ContainerConfig(ContainerOptions):
    """These are a container's options. A backend adds those that say where its engine is."""

    supports_mounts: ClassVar[bool] = True
    _roles: ClassVar[Roles] = {
        "task": ("command", "pids_limit", "cap_add"),
        "build": ("dockerfile", "build_context", "build_args", "build_target"),
        "compose_file": (
            *("image", "command", "dockerfile", "disk_gb", "gpu", "cap_add", "cap_drop"),
            *("oci_runtime", "container_overlay"),
        ),
        "limit": ("pids_limit",),
        "narrows": ("cap_drop",),
        "portable": ("container_overlay", "build_target"),
    }

    command: tuple[Annotated[str, AfterValidator(_argument)], ...] | None = None
    dockerfile: HostPath | None = None
    build_context: HostPath | None = None
    build_args: Variables = Field(default_factory=dict, repr=False)
    build_target: Text | None = None
    build_timeout: Duration = 3600.0
    pids_limit: Count | None = None
    cap_add: Annotated[tuple[_LinuxCapability, ...], Listed] = ()
    cap_drop: Annotated[tuple[_LinuxCapability, ...], Listed] = ()
    container_overlay: ContainerOverlay = Field(default_factory=dict, repr=False)
    oci_runtime: Text | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.image and self.dockerfile:
            raise ValueError("give either image or dockerfile")
        if (self.build_context or self.build_args or self.build_target) and not self.dockerfile:
            raise ValueError("build_context, build_args and build_target need a dockerfile")
        self._check_compose()
        if self.memory_gb is not None and self.memory_gb < _LEAST_MEMORY_GB:
            raise ValueError(f"memory_gb must be at least {_LEAST_MEMORY_GB} (16 MiB)")
        if self.cpus is not None and self.cpus < _LEAST_CPUS:
            raise ValueError(f"cpus must be at least {_LEAST_CPUS}")
        if self.shm_gb and (round(self.shm_gb * GIB) < 1 or "/dev/shm" in self.tmpfs):
            raise ValueError("shm_gb must be a byte or more, and tmpfs must leave out /dev/shm")
        targets = [posixpath.normpath(mount.target) for mount in self.mounts]
        targets += self.tmpfs
        if len(set(targets)) < len(targets) or "/" in targets:
            raise ValueError("each of the mounts and tmpfs needs a target of its own, other than /")
        return self

    def _can_switch_users(self) -> bool:
        overlay: dict[str, Any] = self.container_overlay
        host = overlay.get("HostConfig", {})
        return can_switch_users(
            [*self.cap_add, *map(str, host.get("CapAdd", ()))],
            [*self.cap_drop, *map(str, host.get("CapDrop", ()))],
        )

    def _without_task(self) -> dict[str, Any]:
        options = super()._without_task()
        if self.container_overlay:
            options["container_overlay"] = without_task(self.container_overlay)
        return options

    def _for_image(self, image: str | None, **options: Any) -> ContainerConfig:
        """Return the config of another image, which is pulled and waited for in the same way."""
        kept = {key: getattr(self, key) for key in _ENGINE_OPTIONS}
        return ContainerConfig(type=self.type, image=image, **kept, **options)


def can_switch_users(cap_add: Iterable[str], cap_drop: Iterable[str]) -> bool:
    added, dropped = ({*map(capability_name, names)} for names in (cap_add, cap_drop))
    # Without KILL, root could start another user's command but not end it.
    needed = {"SETUID", "SETGID", "KILL", "CHOWN"} - added
    return "ALL" in added or not (needed and (needed | {"ALL"}) & dropped)
