"""From what a user names to a Runtime."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

from . import registry
from .capabilities import parse_capabilities
from .errors import BackendUnavailable, ConfigError, WrongType
from .runtime import Runtime
from .snapshots import as_snapshot

if TYPE_CHECKING:
    from .config import RuntimeConfig

Spec: TypeAlias = "str | os.PathLike[str] | RuntimeConfig"


class _Omitted(str):
    """A default that can be told from the same text passed on purpose."""


DEFAULT_SPEC: str = _Omitted("subprocess")


def register_backend(name: str, runtime_class: type[Runtime]) -> None:
    """Add a backend to this process. A package uses the entry-point group instead."""
    if not _is_backend(runtime_class):
        raise WrongType("A backend is a subclass of Runtime with a config_class.")
    registry.register(name, runtime_class)


def backend_class(name: str) -> type[Runtime]:
    """The class of a backend, whose `capabilities` can be read without starting anything."""
    found: type[Runtime] = registry.load(name)
    if not _is_backend(found):
        raise BackendUnavailable(
            f"The {name} backend is not a Runtime subclass with a config_class. "
            "Fix its entry point."
        )
    return found


def _is_backend(candidate: object) -> bool:
    is_runtime = isinstance(candidate, type) and issubclass(candidate, Runtime)
    return is_runtime and hasattr(candidate, "config_class")


def create(spec: Spec = DEFAULT_SPEC, *, require: Iterable[str] = (), **options: Any) -> Runtime:
    """Return an unstarted Runtime.

    `spec` is a backend's name, a config, or the path of a TOML profile; `options` override it.
    Without one, a `Snapshot` given as `snapshot` brings its sandbox's config and network policy.
    Raises ConfigError for a bad option, and Unsupported if a capability in `require` is missing.
    """
    required = parse_capabilities(require)
    config = resolve_config(spec, options)
    runtime = backend_class(config.type)(config)
    if required:
        runtime._required = required
        runtime._check_required()
    return runtime


def resolve_config(spec: Spec, options: dict[str, Any]) -> RuntimeConfig:
    from .config import RuntimeConfig

    if spec is DEFAULT_SPEC:
        snapshot = as_snapshot(options.get("snapshot"))
        spec = snapshot._config if snapshot else "subprocess"
    if isinstance(spec, RuntimeConfig):
        config = spec
    elif isinstance(spec, os.PathLike) or (isinstance(spec, str) and _names_a_file(spec)):
        return _load_profile(spec, options)
    elif isinstance(spec, str):
        return _build(spec, options)
    else:
        raise WrongType(
            f"spec cannot be {type(spec).__name__}. Pass a backend's name, a config or a profile."
        )
    if not options:
        return config
    return _build(config.type, {**config._given(), **options})


def _names_a_file(spec: str) -> bool:
    return os.sep in spec or "." in spec


def _build(backend: str, options: dict[str, Any]) -> RuntimeConfig:
    named = backend_class(backend)
    if backend_class(str(options.get("type", backend))) is not named:
        raise ConfigError(f"`type` cannot turn {backend} into another backend. Change the spec.")
    return named.config_class(**{"type": backend, **options})


def _load_profile(spec: str | os.PathLike[str], options: dict[str, Any]) -> RuntimeConfig:
    from pathlib import Path

    from .arguments import check_path
    from .profiles import base_folder, folded, read_profile

    path = Path(os.path.expanduser(check_path(spec, "spec").strip()))
    backend, stored = read_profile(path)
    token = base_folder.set(str(path.absolute().parent))
    try:
        config = _build(backend, folded(stored, backend_class(backend).config_class))
    except ConfigError as error:
        error.args = (f"In the profile {path}: {error}",)
        raise
    finally:
        base_folder.reset(token)
    return resolve_config(config, options)
