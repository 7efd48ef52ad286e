"""Runtimes for verifiers, which reads a runtime's flags from its class: one for each backend."""

from __future__ import annotations

import math
from typing import Any

from verifiers.v1.runtimes import SubprocessBackend

from ._backend import Backend, Config, ContainerConfig

__all__ = [
    "Backend",
    "Bubblewrap",
    "Config",
    "ContainerConfig",
    "Docker",
    "Kubernetes",
    "Podman",
    "Prime",
    "Subprocess",
]


class Docker(Backend, backend="docker"):
    def task_options(self) -> dict[str, Any]:
        # verifiers calls `disk` advisory in containers, and most engines cannot enforce it.
        return {**super().task_options(), "disk_gb": None}


class Podman(Docker, backend="podman"):
    pass


class Bubblewrap(Docker, backend="bubblewrap"):
    pass


class Kubernetes(Backend, backend="kubernetes"):
    pass


class Prime(Backend, backend="prime"):
    def default_options(self) -> dict[str, Any]:
        return {**super().default_options(), "memory_gb": 2}

    def task_options(self) -> dict[str, Any]:
        cores = self.config.cpu
        return {**super().task_options(), "cpus": cores and math.ceil(cores)}


class Subprocess(Backend, backend="subprocess"):
    scripts_dir = SubprocessBackend.scripts_dir  # The user's own, as /tmp is everyone's.

    def host_url(self, url: str) -> str:
        return url
