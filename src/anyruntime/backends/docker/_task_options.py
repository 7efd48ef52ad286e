"""What a task's own options add to the engine's create request, and to the guest's set-up."""

from __future__ import annotations

import posixpath
from pathlib import PurePosixPath
from typing import Any

from ..._core.config import GIB
from ..._core.container_options import UNLIMITED, parse_tmpfs_options
from ._config import DockerConfig
from ._images import Image, parse_env, wanted_platform
from ._overlay import with_overlay

# The guest gives these to commands alone. They are meant for a program, and would end the guest.
_ONLY_FOR_COMMANDS = ("as", "cpu", "data", "fsize")
# The guest itself needs this much, whatever its commands get.
_LEAST_FOR_THE_GUEST = {"nofile": 4096, "stack": 8 * 1024 * 1024}


def workdir_of(image: Image, config: DockerConfig) -> str:
    return config.workdir or posixpath.join("/", image.workdir or config.fallback_workdir)


def inherited_env(image: Image, config: DockerConfig) -> dict[str, str]:
    overlay: dict[str, Any] = config.container_overlay
    return {**image.env, **parse_env(overlay.get("Env"))}


def engine_ulimits(config: DockerConfig) -> dict[str, tuple[int, int]]:
    """Only the engine can raise a hard limit. The guest then sets each command's exactly."""
    limits = {}
    for name, (soft, hard) in config.ulimits.items():
        least = _LEAST_FOR_THE_GUEST.get(name, 0)
        if name not in _ONLY_FOR_COMMANDS:
            soft, hard = (n if n == UNLIMITED else max(n, least) for n in (soft, hard))
            limits[name] = soft, hard
    return limits


def engine_tmpfs(config: DockerConfig) -> dict[str, str]:
    """The engine's defaults are noexec, and the mode of the folder that the mount covers."""
    mounts = {}
    for path, text in config.tmpfs.items():
        given = parse_tmpfs_options(text)
        defaults = ["exec"] * given.keys().isdisjoint(("exec", "noexec"))
        defaults += ["mode=1777"] * ("mode" not in given)
        mounts[path] = ",".join(filter(None, (*defaults, text)))
    return mounts


def with_task_options(spec: dict[str, Any], image: Image, config: DockerConfig) -> dict[str, Any]:
    settings = {
        "ShmSize": round((config.shm_gb or 0) * GIB),
        "Tmpfs": engine_tmpfs(config),
        "Ulimits": [
            {"Name": name, "Soft": soft, "Hard": hard}
            for name, (soft, hard) in engine_ulimits(config).items()
        ],
        "ReadonlyRootfs": config.read_only,
        "ExtraHosts": [f"{name}:{address}" for name, address in config.extra_hosts.items()],
    }
    host = {**spec["HostConfig"], **{key: value for key, value in settings.items() if value}}
    spec = with_overlay({**spec, "HostConfig": host}, config.container_overlay)
    workdir = PurePosixPath(workdir_of(image, config))
    # The guest can make a missing workdir only on a tmpfs, so elsewhere the engine must.
    if spec["HostConfig"].get("ReadonlyRootfs") and not any(
        map(workdir.is_relative_to, spec["HostConfig"].get("Tmpfs", ()))
    ):
        spec["WorkingDir"] = str(workdir)
    if wanted_platform(config) and image.platform:
        spec["Platform"] = image.platform
    return spec
