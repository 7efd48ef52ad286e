"""A sandbox of another image that runs where the user's does, and holds nothing of the user's.

Every option is kept unless it is named here, so that an engine's address, a runtime class or an
option of a third party's backend is never lost.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from .._core.capabilities import Capability
from .._core.config import RuntimeConfig
from .._core.registry import backend_class
from .._core.runtime import Runtime

WRITABLE_FOLDER = "/var/tmp"

# The options that say what is in a sandbox, or what its task may use.
_TASK_OPTIONS = (
    *("name", "snapshot", "compose", "dockerfile", "build_context", "build_args", "build_target"),
    *("command", "user", "workdir", "fallback_workdir", "env", "mounts", "volumes", "network"),
    *("gpu", "shm_gb", "tmpfs", "ulimits", "pids_limit", "cap_add", "read_only", "extra_hosts"),
    *("lifetime", "idle_timeout"),
)
# A quota may demand these, so they stay: enough to copy a Python, and not much more.
_AMOUNTS = {"cpus": (0.25, 1), "memory_gb": (0.5, 1), "disk_gb": (1, 10)}

# The same in a pod's spec, and in the HostConfig of an engine's create request.
_TASK_POD_FIELDS = (
    *("containers", "initContainers", "volumes", "resources", "resourceClaims"),
    *("activeDeadlineSeconds", "hostPID", "hostIPC"),
)
_TASK_HOST_FIELDS = (
    *("binds", "mounts", "tmpfs", "volumesfrom", "devices", "devicerequests", "readonlyrootfs"),
    *("portbindings", "publishallports", "links", "extrahosts", "dns", "capadd"),
    *("ulimits", "pidslimit", "shmsize", "storageopt", "memory", "memoryswap", "memoryreservation"),
    *("nanocpus", "cpuquota", "cpuperiod", "sysctls", "containeridfile"),
    *("privileged", "pidmode", "ipcmode"),
)


def helper_sandbox(rt: Runtime, image: str) -> Runtime:
    """Return an unstarted one, with no network if its backend can take that away."""
    runtime_class = _class_of(rt)
    options = _kept_options(rt.config)
    if Capability.NETWORK_POLICY in runtime_class.capabilities:
        options["network"] = "none"
    return runtime_class(type(rt.config)(**{**options, "image": image}))


def _class_of(rt: Runtime) -> type[Runtime]:
    """A subclass may know the way to its engine, but ours may be one part of a Compose project."""
    if not type(rt).__module__.startswith("anyruntime."):
        with suppress(TypeError):  # Its constructor takes something else.
            inspect.signature(type(rt).__init__).bind(rt, config=rt.config)
            return type(rt)
    return backend_class(rt.config.type)


def _kept_options(config: RuntimeConfig) -> dict[str, Any]:
    fields = type(config).model_fields
    given = {name: getattr(config, name) for name in config.model_fields_set}
    options = {
        name: value
        for name, value in given.items()
        if name not in _TASK_OPTIONS or fields[name].is_required()
    }
    for name, (least, most) in _AMOUNTS.items():
        if options.get(name):
            options[name] = min(max(options[name], least), most)
    if overlay := options.get("container_overlay"):
        options["container_overlay"] = _kept_container_overlay(overlay)
    if overlay := options.get("pod_overlay"):
        options["pod_overlay"] = _kept_pod_overlay(overlay)
    # An admission rule may demand a read-only root, which the user can ask for in either way.
    if "tmpfs" in fields and (given.get("read_only") or given.get("pod_overlay")):
        options.update(tmpfs={WRITABLE_FOLDER: ""}, workdir=WRITABLE_FOLDER)
        options.update({"read_only": True} if given.get("read_only") else {})
    return options


def _kept_container_overlay(overlay: Mapping[str, Any]) -> dict[str, Any]:
    """The rest of the request's top level describes the task. The engine ignores letter case."""
    kept = {key: value for key, value in overlay.items() if key.lower() == "labels"}
    for key, host in overlay.items():
        if key.lower() == "hostconfig" and isinstance(host, dict):
            kept[key] = {k: v for k, v in host.items() if k.lower() not in _TASK_HOST_FIELDS}
    return kept


def _kept_pod_overlay(overlay: Mapping[str, Any]) -> dict[str, Any]:
    """Of the containers, only what a cluster may demand of the sandbox's own is kept."""
    spec = overlay.get("spec") or {}
    kept = {key: value for key, value in spec.items() if key not in _TASK_POD_FIELDS}
    for container in spec.get("containers") or ():
        if container.get("name") == "sandbox":
            own = {k: container[k] for k in ("name", "securityContext") if k in container}
            if "resources" in container:
                own["resources"] = {"limits": {"cpu": "500m", "memory": "512Mi"}}
            kept["containers"] = [own]
    return {**overlay, "spec": kept}
