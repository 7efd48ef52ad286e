"""Configs stored as TOML."""

from __future__ import annotations

import tomllib
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from .errors import ConfigError

_MAX_PROFILE_BYTES = 1024 * 1024
# Tables whose keys are the user's own words, and keep their case.
_FREE_TABLES = ("env", "labels", "build_args", "variables")

# What a relative host path in a config starts from: a profile's folder, or else ours.
base_folder: ContextVar[str] = ContextVar("base_folder", default="")


def read_profile(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_PROFILE_BYTES + 1)
        if len(data) > _MAX_PROFILE_BYTES:
            raise ConfigError(f"The profile {path} is over 1 MiB. Is it the right file?")
        options = _normalised(tomllib.loads(data.decode("utf-8-sig")), path)
    except OSError as error:
        raise ConfigError(
            f"The profile {path} cannot be read: {error.strerror}. Check the path."
        ) from None
    except UnicodeDecodeError:
        raise ConfigError(f"The profile {path} is not UTF-8. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"The profile {path} is not valid TOML: {error}.") from None
    if not isinstance(options.get("type"), str):
        raise ConfigError(
            f'The profile {path} names no backend. Add a first line such as type = "docker".'
        )
    return options


def option_name(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def _normalised(table: dict[str, Any], path: Path) -> dict[str, Any]:
    def convert(value: Any) -> Any:
        if isinstance(value, list):
            return [convert(item) for item in value]
        return _normalised(value, path) if isinstance(value, dict) else value

    options: dict[str, Any] = {}
    for key, value in table.items():
        name = option_name(key)
        if name in options:
            raise ConfigError(f"The profile {path} sets {name!r} twice. Remove one spelling.")
        options[name] = value if name in _FREE_TABLES else convert(value)
    return options
