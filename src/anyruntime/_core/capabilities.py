from __future__ import annotations

from collections.abc import Iterable
from enum import StrEnum

from .errors import ConfigError, suggestion


class Capability(StrEnum):
    """A feature that only some backends have. A backend declares one once its checks pass."""

    TASK_IMAGES = "task_images"
    USER_SWITCHING = "user_switching"
    PORT_EXPOSURE = "port_exposure"
    COMPOSE = "compose"
    HOST_ACCESS = "host_access"
    NETWORK_POLICY = "network_policy"
    RESOURCE_LIMITS = "resource_limits"
    SNAPSHOTS = "snapshots"
    PTY = "pty"
    RECONNECT = "reconnect"

    task_images = TASK_IMAGES
    user_switching = USER_SWITCHING
    port_exposure = PORT_EXPOSURE
    compose = COMPOSE
    host_access = HOST_ACCESS
    network_policy = NETWORK_POLICY
    resource_limits = RESOURCE_LIMITS
    snapshots = SNAPSHOTS
    pty = PTY
    reconnect = RECONNECT


def parse_capabilities(names: str | Iterable[str]) -> frozenset[Capability]:
    parsed = set()
    for name in [names] if isinstance(names, str) else names:
        try:
            parsed.add(Capability(str(name).strip().lower().replace("-", "_")))
        except ValueError:
            hint = suggestion(str(name), [capability.value for capability in Capability])
            raise ConfigError(f"There is no capability {name!r}. {hint}") from None
    return frozenset(parsed)
