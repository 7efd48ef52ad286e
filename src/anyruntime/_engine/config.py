"""Define the options of a container, on any engine."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, Field, model_validator

from .._core.arguments import encoded
from .._core.config import (
    GIB,
    Count,
    Duration,
    HostPath,
    Listed,
    Roles,
    Text,
    Variables,
)
from .._core.container_options import ContainerOptions
from .overlay import ContainerOverlay, without_task

# With less, the engine or the guest fails in ways that do not name the cause.
_LEAST_MEMORY_GB = 1 / 64
_LEAST_CPUS = 0.01

_ENGINE_OPTIONS = (
    *("guest_image", "pull", "pull_timeout", "build_timeout"),
    *("start_timeout", "response_timeout"),
)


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
