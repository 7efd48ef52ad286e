"""Prime's labels are plain strings of unknown greatest length, so the owner takes several."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping

from .. import NAME_LABEL, OWNER_LABEL, owner_labels

OURS = "anyruntime"


def name_label(name: str) -> str:
    return f"{NAME_LABEL}={name}"


def to_labels(name: str, labels: Mapping[str, str]) -> list[str]:
    fields = json.loads(owner_labels(name)[OWNER_LABEL])
    owner = {f"{OWNER_LABEL}.{key}": value for key, value in fields.items()}
    return [OURS, name_label(name), *(f"{k}={v}" for k, v in {**owner, **labels}.items())]


def from_labels(labels: Iterable[str]) -> dict[str, str]:
    """As other backends hold them."""
    found = {key: value for key, _, value in (label.partition("=") for label in labels)}
    found.pop(OURS, None)
    prefix = f"{OWNER_LABEL}."
    owner: dict[str, object] = {
        key.removeprefix(prefix): found.pop(key) for key in list(found) if key.startswith(prefix)
    }
    pid = str(owner.get("pid"))
    if pid.isdecimal() and len(pid) <= 10:
        found[OWNER_LABEL] = json.dumps({**owner, "pid": int(pid)}, separators=(",", ":"))
    return found
