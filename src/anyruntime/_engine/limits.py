"""Refuse a limit or a setting that an engine would drop, with a warning at most."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from .._core.errors import MachineLacks, UnsupportedOption, printable, suggestion
from .._core.tasks import shared
from .client import Engine
from .config import ContainerConfig
from .endpoint import Endpoint

# These storage drivers enforce a size. The others refuse it, or take it and do nothing.
_QUOTA_DRIVERS = ("btrfs", "devicemapper", "zfs")


class _Limit(NamedTuple):
    flag: str
    """This field of the engine's description says whether it has the cgroup controller."""
    host_settings: tuple[str, ...]
    service_keys: tuple[str, ...]
    deploy_key: str
    """This is the limit's key under a Compose service's deploy.resources.limits."""


_LIMITS = {
    "cpus": _Limit(
        "CpuCfsQuota",
        ("NanoCpus", "CpuQuota", "CpusetCpus"),
        ("cpus", "cpu_quota", "cpuset"),
        "cpus",
    ),
    "memory_gb": _Limit("MemoryLimit", ("Memory",), ("mem_limit",), "memory"),
    "pids_limit": _Limit("PidsLimit", ("PidsLimit",), ("pids_limit",), "pids"),
}
# A missing swap limit is reported in other words, and leaves the memory limit in force.
_DISCARDED = re.compile(r"does not support.*discarded", re.IGNORECASE)
_DISCARDED_OPTIONS = {"memory limit": "memory_gb", "PIDs limit": "pids_limit", "CPU CFS": "cpus"}

# An engine may leave these out when it describes a container. It shows every other that it knows.
_NOT_ALWAYS_SHOWN = ("Init", "Mounts", "StorageOpt", "Sysctls", "Tmpfs")
# Only some engines know these. Those that do leave them out when they are empty.
_SHOWN_IF_SET = ("annotations", "kernelmemory", "kernelmemorytcp")

_descriptions: dict[Endpoint, dict[str, Any]] = {}


async def checked_info(engine: Engine, config: ContainerConfig) -> dict[str, Any]:
    """Return the engine's description. That is slow, so it is asked again only before a refusal."""
    if known := _descriptions.get(engine.endpoint):
        with suppress(MachineLacks):
            check_engine_can_honour(config, known, engine.endpoint.product)
            return known
    info: dict[str, Any] = await shared((engine.endpoint, "info"), lambda: engine.get("/info"))
    _descriptions[engine.endpoint] = info
    check_engine_can_honour(config, info, engine.endpoint.product)
    return info


def forget_info(engine: Engine) -> None:
    _descriptions.pop(engine.endpoint, None)


def check_engine_can_honour(
    config: ContainerConfig, info: Mapping[str, Any], product: str = "Docker"
) -> None:
    refuse = partial(_refusal, product)
    overlay = config.container_overlay.get("HostConfig")
    overlaid = overlay if isinstance(overlay, dict) else {}
    for option, limit in _LIMITS.items():
        if why := _why_no_limit(limit, info):
            if getattr(config, option):
                raise refuse(option, why)
            if any(_is_limit(key, overlaid.get(key)) for key in limit.host_settings):
                raise refuse("container_overlay", f"it sets a limit, but {why}")
    if config.cpus and config.cpus > info["NCPU"]:
        raise refuse("cpus", f"it has only {info['NCPU']}. Ask for fewer.")
    backing = dict(info.get("DriverStatus") or ()).get("Backing Filesystem")
    driver = info["Driver"]
    has_quotas = driver in _QUOTA_DRIVERS or (driver, backing) == ("overlay2", "xfs")
    if config.disk_gb and not has_quotas:
        raise refuse(
            "disk_gb",
            f"its storage driver, {driver}, has no quotas. "
            "Use overlay2 on xfs with pquota, btrfs or zfs, or drop the option.",
        )
    runtimes = sorted(info.get("Runtimes") or ())
    # Since Engine 23, a containerd shim can be named without being registered.
    is_shim = (config.oci_runtime or "").startswith("io.containerd.")
    if config.oci_runtime and config.oci_runtime not in runtimes and not is_shim:
        hint = suggestion(config.oci_runtime, runtimes)
        raise refuse("oci_runtime", f"{config.oci_runtime!r} is not in its daemon.json. {hint}")


def check_nothing_discarded(warnings: Sequence[str], product: str) -> None:
    """Refuse a container that the engine has created without one of its limits."""
    for warning in warnings:
        if _DISCARDED.search(warning):
            named = (option for words, option in _DISCARDED_OPTIONS.items() if words in warning)
            why = f"{printable(warning).rstrip('.')}. Enable that cgroup controller, or drop it."
            raise _refusal(product, next(named, "container_overlay"), why)


def check_service_limits(services: Mapping[str, Any], info: Mapping[str, Any]) -> None:
    """Refuse a service's limit that the engine would drop, as Compose would start it anyway."""
    for name, service in services.items():
        limits = service.get("deploy", {}).get("resources", {}).get("limits", {})
        for limit in _LIMITS.values():
            given = {key: service.get(key) for key in limit.service_keys}
            given[f"deploy.resources.limits.{limit.deploy_key}"] = limits.get(limit.deploy_key)
            for setting, value in given.items():
                if _is_limit(setting, value) and (why := _why_no_limit(limit, info)):
                    raise MachineLacks(
                        f"This Docker engine cannot honour services.{name}.{setting}: {why}",
                        "compose",
                    )


def gives_cgroups(info: Mapping[str, Any]) -> bool:
    """Whether each container of this engine has a cgroup of its own."""
    return not _why_no_limit(_LIMITS["memory_gb"], info)


def _refusal(product: str, option: str, why: str) -> MachineLacks:
    return MachineLacks(f"This {product} engine cannot honour {option!r}: {why}", option)


def _why_no_limit(limit: _Limit, info: Mapping[str, Any]) -> str | None:
    is_rootless = any("name=rootless" in entry for entry in info.get("SecurityOptions") or ())
    if is_rootless and info.get("CgroupVersion") == "1":  # Podman claims every controller there.
        return (
            "it is rootless on cgroup v1, where it gets no cgroup controller. Boot its host with "
            "cgroup v2, use a rootful engine, or drop the option."
        )
    if info.get(limit.flag) is False:
        return "it lacks that cgroup controller. Enable it, or drop the option."
    return None


def _is_limit(setting: str, value: object) -> bool:
    """Zero and -1 ask for no limit, except where "0" names the first CPU."""
    return bool(value) and ("cpuset" in setting.lower() or str(value) not in ("0", "-1"))


async def check_settings_known(engine: Engine, container: str, overlay: dict[str, Any]) -> None:
    """An engine drops a key that it does not know, and with it a limit or a protection."""
    given = overlay.get("HostConfig")
    if not given or not (described := await engine.get(f"/containers/{container}/json")):
        return
    known = {key.lower(): key for key in (*described["HostConfig"], *_NOT_ALWAYS_SHOWN)}
    for key, value in given.items():
        if key.lower() not in known and (value or key.lower() not in _SHOWN_IF_SET):
            raise UnsupportedOption(
                f"This {engine.endpoint.product} engine has no setting {key!r} in HostConfig, and "
                f"would ignore it. {suggestion(key, list(known.values()))}",
                "container_overlay",
            )
