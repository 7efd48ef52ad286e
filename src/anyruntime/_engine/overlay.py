"""Check and apply `container_overlay`, which sets anything else of the create request."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import AfterValidator, JsonValue

from .._core.config import LABEL_PREFIX
from .._core.container_options import overlaid
from .._core.errors import UnsupportedOption, suggestion
from .client import Engine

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
# An engine may leave these out when it describes a container. It shows every other that it knows.
_NOT_ALWAYS_SHOWN = ("Init", "Mounts", "StorageOpt", "Sysctls", "Tmpfs")
# Only some engines know these. Those that do leave them out when they are empty.
_SHOWN_IF_SET = ("annotations", "kernelmemory", "kernelmemorytcp")
# These settings of HostConfig describe a task, and not the place where it runs.
_TASK_SETTINGS = (
    *("binds", "mounts", "tmpfs", "volumesfrom", "devices", "devicerequests", "readonlyrootfs"),
    *("portbindings", "publishallports", "links", "extrahosts", "dns", "capadd"),
    *("ulimits", "pidslimit", "shmsize", "storageopt", "memory", "memoryswap", "memoryreservation"),
    *("nanocpus", "cpuquota", "cpuperiod", "sysctls", "containeridfile"),
    *("privileged", "pidmode", "ipcmode"),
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
