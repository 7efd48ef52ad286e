"""Turn a config into the request that creates its container."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

from .._core.config import GIB
from .._core.container_options import UNLIMITED, parse_tmpfs_options
from .._guest.network_files import OWN_ADDRESS
from .config import ContainerConfig, with_overlay
from .images import Image, parse_env, wanted_platform

# The guest gives these to commands alone. They are meant for a program, and would end the guest.
_ONLY_FOR_COMMANDS = ("as", "cpu", "data", "fsize")
# The guest itself needs this much, whatever its commands get.
_LEAST_FOR_THE_GUEST = {"nofile": 4096, "stack": 8 * 1024 * 1024}


def guest_container(image_id: str, command: Sequence[str], user: str = "0") -> dict[str, Any]:
    """Describe a container that runs `command` as PID 1, and goes when its stdin closes."""
    return {
        "Image": image_id,
        "Entrypoint": list(command),
        "Cmd": [],
        "User": user,
        # The engine would create a missing workdir for root; the guest does so for the user.
        "WorkingDir": "/",
        "AttachStdin": True,
        "AttachStdout": True,
        "AttachStderr": True,
        "OpenStdin": True,
        "StdinOnce": True,
        "StopSignal": "SIGKILL",
        "Healthcheck": {"Test": ["NONE"]},
        "HostConfig": {
            "AutoRemove": True,
            "Init": False,
            "LogConfig": {"Type": "none"},
            "Mounts": [],
        },
    }


def sandbox_container(
    image: Image, config: ContainerConfig, command: Sequence[str], mounts: Sequence[object] = ()
) -> dict[str, Any]:
    """Return the create request of a sandbox whose guest is started by `command`."""
    # Only what must be is overridden, as a commit cannot take a setting away again.
    user = (image.user and "0") if config._can_switch_users() else config.user or image.user
    spec = guest_container(image.id, command, user or "")
    if not image.workdir:
        del spec["WorkingDir"]
    if not image.config.get("Healthcheck"):
        del spec["Healthcheck"]
    spec["Labels"] = config.labels
    spec["HostConfig"].update(host_settings(config))
    spec["HostConfig"]["Mounts"] += mounts
    spec = with_overlay(spec, config.container_overlay)
    host, workdir = spec["HostConfig"], PurePosixPath(workdir_of(image, config))
    # The guest can make a missing workdir only on a tmpfs, so elsewhere the engine must.
    if host.get("ReadonlyRootfs") and not any(map(workdir.is_relative_to, host.get("Tmpfs", ()))):
        spec["WorkingDir"] = str(workdir)
    if wanted_platform(config) and image.platform:
        spec["Platform"] = image.platform
    # With no network the hostname is not in /etc/hosts, which not every guest can write.
    is_root = spec["User"].partition(":")[0] in ("", "0", "root")
    if config.network != "open" and (host.get("ReadonlyRootfs") or not is_root):
        spec["Hostname"] = name = spec.get("Hostname") or os.urandom(6).hex()
        host["ExtraHosts"] = [*host.get("ExtraHosts", ()), f"{name}:{OWN_ADDRESS}"]
    return spec


def host_settings(config: ContainerConfig) -> dict[str, Any]:
    """Return the fields of HostConfig that the config sets. The engine has its own defaults."""
    memory, gpus = round((config.memory_gb or 0) * GIB), config._gpu_request()[1]
    settings = {
        "CapAdd": config.cap_add,
        # Raw sockets would let sandboxes exchange frames that the bridge's rules do not see.
        "CapDrop": sorted({*config.cap_drop, "NET_RAW"} - {*config.cap_add}),
        "PidsLimit": config.pids_limit,
        "Runtime": config.oci_runtime,
        "Mounts": [
            {
                "Type": "bind",
                "Source": str(mount.source),
                "Target": mount.target,
                "ReadOnly": mount.read_only,
                # Before Engine 25, a mount below a read-only one would be writable.
                "BindOptions": {"NonRecursive": mount.read_only},
            }
            for mount in config.mounts
        ],
        "NanoCpus": round((config.cpus or 0) * 1e9),
        "Memory": memory,
        "MemorySwap": memory,
        "StorageOpt": config.disk_gb and {"size": str(round(config.disk_gb * GIB))},
        "DeviceRequests": gpus and [{"Count": gpus, "Capabilities": [["gpu"]]}],
        "ShmSize": round((config.shm_gb or 0) * GIB),
        "Tmpfs": engine_tmpfs(config),
        "Ulimits": [
            {"Name": name, "Soft": soft, "Hard": hard}
            for name, (soft, hard) in engine_ulimits(config).items()
        ],
        "ReadonlyRootfs": config.read_only,
        "ExtraHosts": [f"{name}:{address}" for name, address in config.extra_hosts.items()],
    }
    return {key: value for key, value in settings.items() if value}


def mount_targets(settings: dict[str, Any]) -> list[str]:
    """Return the targets of a HostConfig's Mounts and Binds. An overlay's may be malformed."""
    mounts = (mount for mount in settings["Mounts"] if isinstance(mount, dict))
    targets = [str(v) for mount in mounts for k, v in mount.items() if k.lower() == "target"]
    return targets + [f"{bind}:".split(":")[1] for bind in settings.get("Binds", ())]


def may_mount_over(settings: dict[str, Any], folder: str) -> bool:
    """Return whether a HostConfig may put a volume or a folder of the host in place of this one."""
    targets = (posixpath.normpath(target).strip("/") for target in mount_targets(settings))
    return folder.strip("/") in targets or "volumesfrom" in map(str.lower, settings)


def workdir_of(image: Image, config: ContainerConfig) -> str:
    return config.workdir or posixpath.join("/", image.workdir or config.fallback_workdir)


def inherited_env(image: Image, config: ContainerConfig) -> dict[str, str]:
    overlay: dict[str, Any] = config.container_overlay
    return {**image.env, **parse_env(overlay.get("Env"))}


def engine_ulimits(config: ContainerConfig) -> dict[str, tuple[int, int]]:
    """Only the engine can raise a hard limit. The guest then sets each command's exactly."""
    limits = {}
    for name, (soft, hard) in config.ulimits.items():
        least = _LEAST_FOR_THE_GUEST.get(name, 0)
        if name not in _ONLY_FOR_COMMANDS:
            soft, hard = (n if n == UNLIMITED else max(n, least) for n in (soft, hard))
            limits[name] = soft, hard
    return limits


def engine_tmpfs(config: ContainerConfig) -> dict[str, str]:
    """The engine's defaults are noexec, and the mode of the folder that the mount covers."""
    mounts = {}
    for path, text in config.tmpfs.items():
        given = parse_tmpfs_options(text)
        defaults = ["exec"] * given.keys().isdisjoint(("exec", "noexec"))
        defaults += ["mode=1777"] * ("mode" not in given)
        mounts[path] = ",".join(filter(None, (*defaults, text)))
    return mounts
