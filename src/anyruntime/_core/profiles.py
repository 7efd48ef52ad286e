"""Configs stored as TOML."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import is_dataclass
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from .errors import ConfigError

_MAX_PROFILE_BYTES = 1024 * 1024
_MAX_PROFILE_VALUES = 20_000

# What a relative host path in a config starts from: a profile's folder, or else ours.
base_folder: ContextVar[str] = ContextVar("base_folder", default="")


def read_profile(path: Path) -> tuple[str, dict[str, Any]]:
    """Return the backend that a profile names, and its options as they are spelt there."""
    from .toml import parse_toml  # Every config imports this module, and few come from a file.

    try:
        with path.open("rb") as file:
            data = file.read(_MAX_PROFILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(
            f"The profile {path} cannot be read: {error.strerror}. Check the path."
        ) from None
    if len(data) > _MAX_PROFILE_BYTES:
        raise ConfigError(f"The profile {path} is over 1 MiB. Is it the right file?")
    try:
        options = parse_toml(data.decode("utf-8-sig"), _MAX_PROFILE_VALUES)
    except UnicodeDecodeError:
        raise ConfigError(f"The profile {path} is not UTF-8. Save it as UTF-8.") from None
    except ValueError as error:
        raise ConfigError(f"The profile {path} is not valid TOML: {error}.") from None
    backend = next((value for key, value in options.items() if option_name(key) == "type"), None)
    if not isinstance(backend, str):
        raise ConfigError(
            f'The profile {path} names no backend. Add a first line such as type = "docker".'
        )
    return backend, options


def option_name(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def folded(value: Any, kind: object) -> Any:
    """Fold the names of the options in a value whose type is `kind`, such as a config's class.

    Only a class with fields has options. The keys of a dict are the user's own words, or another
    system's, and keep their spelling.
    """
    forms = list(_forms(kind))
    for form in forms:
        origin, arguments = get_origin(form), get_args(form)
        if isinstance(value, dict) and (fields := _fields(form)) is not None:
            return _folded_options(value, fields)
        if not (arguments and isinstance(origin, type)):
            continue
        if issubclass(origin, Mapping):
            if isinstance(value, dict):
                return {key: folded(item, arguments[-1]) for key, item in value.items()}
        elif isinstance(value, list):
            return [folded(item, arguments[0]) for item in value]
        else:  # One item can stand for a list of them.
            forms += _forms(arguments[0])
    return value


def _folded_options(table: dict[str, Any], fields: Mapping[str, object]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for key, value in table.items():
        name = key if key in fields else option_name(key)
        if name in options:
            raise ConfigError(f"It sets {name!r} twice. Remove one spelling.")
        options[name] = folded(value, fields.get(name))
    return options


def _forms(kind: object) -> Iterator[object]:
    """Each member of a union, without its validators."""
    if get_origin(kind) is Annotated:
        yield from _forms(get_args(kind)[0])
    elif get_origin(kind) in (Union, UnionType):
        for member in get_args(kind):
            yield from _forms(member)
    else:
        yield kind


def _fields(kind: object) -> Mapping[str, object] | None:
    """The type of each field of a model, a dataclass or a TypedDict."""
    if (declared := getattr(kind, "model_fields", None)) is not None:
        return {name: field.annotation for name, field in declared.items()}
    if is_dataclass(kind) or hasattr(kind, "__required_keys__"):
        return get_type_hints(kind)
    return None
