"""Backends by name. Each is imported on first use."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any

from .capabilities import Capability
from .errors import BackendUnavailable, ConfigError, suggestion

ENTRY_POINT_GROUP = "anyruntime.backends"
_BUILT_IN = {
    "subprocess": "anyruntime.backends.subprocess:SubprocessRuntime",
    "docker": "anyruntime.backends.docker:DockerRuntime",
    "prime": "anyruntime.backends.prime:PrimeRuntime",
    "podman": "anyruntime.backends.podman:PodmanRuntime",
    "kubernetes": "anyruntime.backends.kubernetes:KubernetesRuntime",
    "bubblewrap": "anyruntime.backends.bubblewrap:BubblewrapRuntime",
}
_registered: dict[str, Any] = {}


def _installed() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {point.name.lower(): point.value for point in entry_points(group=ENTRY_POINT_GROUP)}


def register(name: str, runtime_class: type) -> None:
    name = name.strip().lower()
    if name in _BUILT_IN:
        raise ConfigError(f"{name!r} is a built-in backend. Register yours under another name.")
    _registered[name] = runtime_class


def backend_names() -> list[str]:
    """The name of every backend, built-in ones first."""
    return list(dict.fromkeys([*_BUILT_IN, *sorted({*_registered, *_installed()})]))


def load(name: str) -> Any:
    """Import what the name stands for. An entry point may name anything at all."""
    name = name.strip().lower()
    if name in _registered:
        return _registered[name]
    target = _BUILT_IN.get(name) or _installed().get(name)
    if target is None:
        raise ConfigError(f"There is no backend {name!r}. {suggestion(name, backend_names())}")
    module, _, attribute = target.partition(":")
    try:
        _registered[name] = getattr(import_module(module), attribute)
    except Exception as error:
        raise BackendUnavailable(
            f"The {name} backend could not be loaded from {target}: {error}. "
            "Install what it lacks, or reinstall its package."
        ) from error
    return _registered[name]


def built_in() -> Iterator[Any]:
    """Yield the class of each built-in backend, and import it only when its turn comes."""
    return map(load, _BUILT_IN)


def backends_with(capability: Capability) -> list[str]:
    having = []
    for name in backend_names():
        with suppress(BackendUnavailable):
            if capability in getattr(load(name), "capabilities", ()):
                having.append(name)
    return having
