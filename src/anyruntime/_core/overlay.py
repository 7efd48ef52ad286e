"""Laying a user's table over a request that a backend has made."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def overlaid(base: Any, overlay: Any) -> Any:
    """Tables merge by key, and lists of named tables by name. Anything else is replaced."""
    if isinstance(base, Mapping) and isinstance(overlay, Mapping):
        return {**base, **{key: overlaid(base.get(key), value) for key, value in overlay.items()}}
    if _are_named(base) and _are_named(overlay):
        by_name = ({item["name"]: item for item in items} for items in (base, overlay))
        return list(overlaid(*by_name).values())
    return overlay


def _are_named(items: object) -> bool:
    return isinstance(items, list) and all(
        isinstance(item, Mapping) and isinstance(item.get("name"), str) for item in items
    )
