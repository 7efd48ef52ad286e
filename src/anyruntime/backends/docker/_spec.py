"""From a config to what the engine is asked to create."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..._core.config import GIB
from ..._core.errors import MachineLacks, suggestion
from ._config import DockerConfig

# Storage drivers that enforce a size. The others refuse it, or take it and do nothing.
_QUOTA_DRIVERS = ("btrfs", "devicemapper", "zfs")


def guest_container(image_id: str, command: Sequence[str], user: str = "0") -> dict[str, Any]:
    """A container that runs `command` as PID 1, and goes when its stdin closes."""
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
            "NetworkMode": "none",
            "Mounts": [],
        },
    }


def host_settings(config: DockerConfig) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "CapAdd": config.cap_add,
        # Raw sockets would let sandboxes exchange frames that the bridge's rules do not see.
        "CapDrop": sorted({*config.cap_drop, "NET_RAW"} - {*config.cap_add}),
        "PidsLimit": config.pids_limit,
        "Runtime": config.oci_runtime or "",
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
    }
    if config.cpus:
        settings["NanoCpus"] = round(config.cpus * 1e9)
    if config.memory_gb:
        settings["Memory"] = settings["MemorySwap"] = round(config.memory_gb * GIB)
    if config.disk_gb:
        settings["StorageOpt"] = {"size": str(round(config.disk_gb * GIB))}
    if count := config._gpu_request()[1]:
        settings["DeviceRequests"] = [{"Count": count, "Capabilities": [["gpu"]]}]
    return settings


def check_engine_can_honour(
    config: DockerConfig, info: Mapping[str, Any], product: str = "Docker"
) -> None:
    """The engine drops a limit that its kernel lacks, with no more than a warning."""

    def refuse(option: str, why: str) -> MachineLacks:
        return MachineLacks(f"This {product} engine cannot honour {option!r}: {why}", option)

    controllers = {"cpus": "CpuCfsQuota", "memory_gb": "MemoryLimit", "pids_limit": "PidsLimit"}
    for option, flag in controllers.items():
        if getattr(config, option) and info.get(flag) is False:
            raise refuse(option, "it lacks that cgroup controller. Enable it, or drop the option.")
    if config.cpus and config.cpus > info["NCPU"]:
        raise refuse("cpus", f"it has only {info['NCPU']}. Ask for fewer.")
    backing = dict(info.get("DriverStatus") or ()).get("Backing Filesystem")
    has_quotas = info["Driver"] in _QUOTA_DRIVERS or (info["Driver"], backing) == (
        "overlay2",
        "xfs",
    )
    if config.disk_gb and not has_quotas:
        raise refuse(
            "disk_gb",
            f"its storage driver, {info['Driver']}, has no quotas. "
            "Use overlay2 on xfs with pquota, btrfs or zfs, or drop the option.",
        )
    runtimes = sorted(info.get("Runtimes") or ())
    # Since Engine 23, a containerd shim can be named without being registered.
    is_shim = (config.oci_runtime or "").startswith("io.containerd.")
    if config.oci_runtime and config.oci_runtime not in runtimes and not is_shim:
        hint = suggestion(config.oci_runtime, runtimes)
        raise refuse("oci_runtime", f"{config.oci_runtime!r} is not in its daemon.json. {hint}")


def gpus_match(model: str, names: Sequence[str]) -> bool:
    """Whether every GPU that nvidia-smi names is of the model, so that "A10" is not an A100."""

    def words(text: str) -> set[str]:
        return set(re.findall(r"[a-z0-9]+", text.lower()))

    return bool(names) and all(words(model) <= words(name) for name in names)
