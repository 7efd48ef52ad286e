"""The part of the engine's create request that comes from a task's own options."""

from __future__ import annotations

from typing import Any

from ..._core.config import GIB
from ..._core.overlay import overlaid
from ._config import DockerConfig
from ._images import Image


def with_task_options(spec: dict[str, Any], image: Image, config: DockerConfig) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "ShmSize": round((config.shm_gb or 0) * GIB),
        "Tmpfs": config.tmpfs,
        "Ulimits": [
            {"Name": name, "Soft": soft, "Hard": hard}
            for name, (soft, hard) in config.ulimits.items()
        ],
        "ReadonlyRootfs": config.read_only,
        "ExtraHosts": [f"{name}:{address}" for name, address in config.extra_hosts.items()],
    }
    given = {"HostConfig": {key: value for key, value in settings.items() if value}}
    merged: dict[str, Any] = overlaid(overlaid(spec, given), config.container_overlay)
    return merged
