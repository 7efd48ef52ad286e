from __future__ import annotations

import posixpath
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from ..._core.capabilities import Capability
from ..._core.config import (
    Count,
    Duration,
    HostPath,
    Image,
    Listed,
    Lowered,
    RuntimeConfig,
    Text,
    Variables,
)

DEFAULT_IMAGE = "python:3.12-slim"
GIB = 1024**3
# With less, the engine or the guest fails in ways that do not name the cause.
_LEAST_MEMORY_GB = 1 / 64
_LEAST_CPUS = 0.01

_LinuxCapability = Annotated[Text, AfterValidator(lambda name: name.upper().removeprefix("CAP_"))]


class DockerConfig(RuntimeConfig):
    """Options of the Docker backend."""

    supports_mounts: ClassVar[bool] = True

    type: Annotated[str, Lowered] = "docker"
    dockerfile: HostPath | None = None
    build_context: HostPath | None = None
    build_args: Variables = Field(default_factory=dict, repr=False)
    build_timeout: Duration = 3600.0
    pull: Annotated[Literal["missing", "never"], Lowered] = "missing"
    pull_timeout: Duration = 1800.0
    guest_image: Image = DEFAULT_IMAGE
    pids_limit: Count | None = None
    cap_add: Annotated[tuple[_LinuxCapability, ...], Listed] = ()
    cap_drop: Annotated[tuple[_LinuxCapability, ...], Listed] = ()
    oci_runtime: Text | None = None
    docker_host: Text | None = None
    docker_context: Text | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.image and self.dockerfile:
            raise ValueError("give either image or dockerfile")
        if (self.build_context or self.build_args) and not self.dockerfile:
            raise ValueError("build_context and build_args need a dockerfile")
        if self.docker_host and self.docker_context:
            raise ValueError("give either docker_host or docker_context")
        if self.memory_gb is not None and self.memory_gb < _LEAST_MEMORY_GB:
            raise ValueError(f"memory_gb must be at least {_LEAST_MEMORY_GB} (16 MiB)")
        if self.cpus is not None and self.cpus < _LEAST_CPUS:
            raise ValueError(f"cpus must be at least {_LEAST_CPUS}")
        targets = [posixpath.normpath(mount.target) for mount in self.mounts]
        if len(set(targets)) < len(targets) or "/" in targets:
            raise ValueError("each of the mounts needs a target of its own, other than /")
        return self

    def _needs(self) -> dict[str, Capability]:
        needs = super()._needs()
        if self.network == "none":
            del needs["network"]
        return needs

    def _can_switch_users(self) -> bool:
        # Without KILL, root could start another user's command but not end it.
        needed = {"SETUID", "SETGID", "KILL", "CHOWN"} - set(self.cap_add)
        return "ALL" in self.cap_add or not (needed and (needed | {"ALL"}) & set(self.cap_drop))
