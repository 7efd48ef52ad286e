"""Read the settings of the `docker` command, from its config.json and its variables."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any, TypeVar

from .._core.container_options import normal_platform
from .._core.errors import BackendUnavailable, ConfigError

T = TypeVar("T", dict[str, Any], list[Any], str)

_PROXY_KINDS = ("http", "https", "ftp", "all", "no")


def settings_folder() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker")).absolute()


def read_json(path: Path) -> dict[str, Any]:
    """A missing or empty file is an empty table."""
    try:
        return dict(json.loads(path.read_text("utf-8-sig").strip() or "{}"))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, TypeError) as error:
        raise BackendUnavailable(
            f"Docker's settings in {path} cannot be read: {error}. "
            "Mend it, or point DOCKER_CONFIG at another folder."
        ) from None


def read_settings() -> dict[str, Any]:
    """Like the `docker` command, this does without a file that only another user may read."""
    path = settings_folder() / "config.json"
    return read_json(path) if os.access(path, os.R_OK) else {}


def field_of(table: object, name: str, kind: type[T]) -> T:
    """Docker ignores letter case in the names of settings. One that is not there is empty."""
    entries = table.items() if isinstance(table, dict) else ()
    found = (value for key, value in entries if key.lower() == name.lower())
    return next((value for value in found if isinstance(value, kind)), kind())


def configured_proxies(host: str) -> dict[str, str]:
    """Return the proxy variables that `docker` gives to builds and containers on this engine."""
    by_host = field_of(read_settings(), "proxies", dict)
    chosen = by_host.get(host, by_host.get("default"))
    return {
        name: value
        for kind in _PROXY_KINDS
        if (value := field_of(chosen, f"{kind}Proxy", str))
        for name in (f"{kind}_proxy", f"{kind}_proxy".upper())
    }


def extra_plugin_folders() -> list[Path]:
    return [Path(str(folder)) for folder in field_of(read_settings(), "cliPluginsExtraDirs", list)]


def default_platform() -> str | None:
    text = os.environ.get("DOCKER_DEFAULT_PLATFORM", "").strip().lower()
    try:
        return None if text in ("", "linux") else normal_platform(text)
    except ValueError as error:
        raise ConfigError(f"Invalid DOCKER_DEFAULT_PLATFORM: {error}.") from None
