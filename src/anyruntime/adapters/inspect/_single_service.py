"""A Compose file that only describes one idle container, as options for a backend with no Compose.

Whatever is not understood here is refused, so that no task runs in another sandbox than its own.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import anyruntime as ar

from ..._core.errors import cannot_honour, printable
from .._limits import parse_gigabytes

_IDLE = re.compile(r"(/usr)?(/bin/)?(tail -f /dev/null|sleep infinity)")
_RENAMED = {"image": "image", "working_dir": "workdir", "user": "user", "cpus": "cpus"}
# The guest is the init, and it ends at once.
_WITHOUT_EFFECT = ("init", "stop_grace_period", "tty", "stdin_open")
KEEP_ALIVE = ("tail", "-f", "/dev/null")
NAME_AN_IMAGE = (
    'name it in a profile, as in image = "docker-daemon:NAME" or a name in a registry, and pass '
    "--sandbox anyruntime:PROFILE.toml"
)


def options_of(document: Mapping[Any, Any], base: ar.RuntimeConfig) -> dict[str, Any]:
    """Return the service's options. Those of the profile win, as they do over a project's."""
    services = document.get("services") or {}
    unknown = [key for key in document if key not in ("services", "version", "name")]
    if unknown := [key for key in unknown if not str(key).startswith("x-")]:
        raise _refusal(base, f"has {unknown[0]!r}")
    if len(services) != 1:
        raise _refusal(base, f"has {len(services)} services")
    service = next(iter(services.values())) or {}
    options: dict[str, Any] = {"network": "open"}
    for key, value in service.items():
        if (mapped := _map(str(key), value)) is None:
            raise _refusal(base, f"sets {key!r} as only Compose can")
        options |= mapped
    if "image" not in options:
        raise _refusal(base, "names no image")
    if not service.keys() & {"command", "entrypoint"}:
        raise _refusal(base, "has no `command: tail -f /dev/null`, and so runs the image's own")
    if service.get("x-local") and "pull" in type(base).model_fields:
        options["pull"] = "never"  # A registry's image of that name would be a stranger's.
    if "entrypoint" not in service and "command" in type(base).model_fields:
        options["command"] = KEEP_ALIVE  # Such a backend then runs the image's entrypoint.
    overridden = (base.model_fields_set & options.keys()) - {"image", "command"}
    chosen = {key: getattr(base, key) for key in overridden}
    closed = {"network": "none"} if options["network"] == "none" else {}
    return {**options, **chosen, **closed, "env": {**options.get("env", {}), **base.env}}


def _map(key: str, value: object) -> dict[str, Any] | None:
    if key in _WITHOUT_EFFECT or key.startswith("x-"):
        return {}
    if key == "environment":
        return _environment(value)
    if key in ("command", "entrypoint") and isinstance(value, list):
        value = " ".join(value) if all(map(_is_literal, value)) else None
    if not _is_literal(value):
        return None
    text = str(value).strip()
    if key in ("command", "entrypoint"):
        return {} if _IDLE.fullmatch(" ".join(text.split())) else None
    if key == "network_mode" and text in ("none", "bridge"):
        return {"network": "none" if text == "none" else "open"}
    if key == "mem_limit" and (size := parse_gigabytes(text)) is not None:
        return {"memory_gb": size}
    return {_RENAMED[key]: text} if key in _RENAMED else None


def _environment(value: object) -> dict[str, Any] | None:
    """A name with no value would take the harness's, so it is refused."""
    if isinstance(value, list) and all(_is_literal(item) and "=" in item for item in value):
        value = dict(item.split("=", 1) for item in value)
    if isinstance(value, dict) and all(map(_is_literal, [*value, *value.values()])):
        return {"env": value}
    return None


def _is_literal(value: object) -> bool:
    """Only Compose fills in variables."""
    return isinstance(value, str) and "$" not in value


def _refusal(base: ar.RuntimeConfig, finding: str) -> ar.Unsupported:
    cause = (
        "it runs only a single service that idles on a ready image, and the task's Compose file "
        f"{printable(finding, 200)}"
    )
    advice = f"Run this task on Docker. Or if one image can serve, {NAME_AN_IMAGE}"
    return cannot_honour(base.type, "compose", advice, cause)
