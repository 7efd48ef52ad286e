"""Backends by name. Each is imported on first use."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from .capabilities import Capability
from .errors import BackendUnavailable, ConfigError, WrongType, suggestion

if TYPE_CHECKING:
    from .runtime import Runtime

ENTRY_POINT_GROUP = "anyruntime.backends"
_BUILT_IN = {
    "subprocess": "anyruntime.backends.subprocess:SubprocessRuntime",
    "docker": "anyruntime.backends.docker:DockerRuntime",
    "prime": "anyruntime.backends.prime:PrimeRuntime",
    "podman": "anyruntime.backends.podman:PodmanRuntime",
    "kubernetes": "anyruntime.backends.kubernetes:KubernetesRuntime",
}
_registered: dict[str, type[Runtime]] = {}


def _installed() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {point.name.lower(): point.value for point in entry_points(group=ENTRY_POINT_GROUP)}


def register_backend(name: str, runtime_class: type[Runtime]) -> None:
    """Add a backend to this process. A package uses the entry-point group instead."""
    name = name.strip().lower()
    if name in _BUILT_IN:
        raise ConfigError(f"{name!r} is a built-in backend. Register yours under another name.")
    if not _is_backend(runtime_class):
        raise WrongType("A backend is a subclass of Runtime with a config_class.")
    _registered[name] = runtime_class


def backend_names() -> list[str]:
    """The name of every backend, built-in ones first."""
    return list(dict.fromkeys([*_BUILT_IN, *sorted({*_registered, *_installed()})]))


def backend_class(name: str) -> type[Runtime]:
    """The class of a backend, whose `capabilities` can be read without starting anything."""
    name = name.strip().lower()
    if name in _registered:
        return _registered[name]
    target = _BUILT_IN.get(name) or _installed().get(name)
    if target is None:
        raise ConfigError(f"There is no backend {name!r}. {suggestion(name, backend_names())}")
    module, _, attribute = target.partition(":")
    try:
        found: type[Runtime] = getattr(import_module(module), attribute)
    except Exception as error:
        raise BackendUnavailable(
            f"The {name} backend could not be loaded from {target}: {error}. "
            "Install what it lacks, or reinstall its package."
        ) from error
    if not _is_backend(found):
        raise BackendUnavailable(
            f"{target} is not a Runtime subclass with a config_class. Fix its entry point."
        )
    _registered[name] = found
    return found


def _is_backend(candidate: object) -> bool:
    from .runtime import Runtime

    is_runtime = isinstance(candidate, type) and issubclass(candidate, Runtime)
    return is_runtime and hasattr(candidate, "config_class")


def backends_with(capability: Capability) -> list[str]:
    having = []
    for name in backend_names():
        try:
            if capability in backend_class(name).capabilities:
                having.append(name)
        except BackendUnavailable:
            continue
    return having
