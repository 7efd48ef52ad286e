"""What an owner leaves with its guest, sealed, so that the next harness can carry on."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._core.config import Model, RuntimeConfig


@dataclass(frozen=True, kw_only=True, repr=False)
class Record:
    """Every field is JSON."""

    options: Mapping[str, Any]
    connection: Mapping[str, Any]
    """The fields of the first Connection that every harness needs."""
    facts: Mapping[str, Any]
    """The backend's own, from its Door."""
    capabilities: Sequence[str]
    guest_account: Sequence[str]
    is_on_gvisor: bool
    proxy_port: int
    owner_number: int
    owner_label: str | None
    """The harness that has started the sandbox gives none, as the sandbox's labels name it."""


def options_to_record(config: RuntimeConfig, **changes: object) -> dict[str, Any]:
    """Each harness has its own way to reach the backend, so those options are left out."""
    access = config._options_for("access")
    options = {name: value for name, value in config._given().items() if name not in access}
    return dict(json.loads(json.dumps(options | changes, default=_plain, skipkeys=True)))


def _plain(value: object) -> object:
    """Turn an option's value into what its config takes as JSON."""
    if isinstance(value, Model):
        return {name: getattr(value, name) for name in value.model_fields_set}
    return sorted(value, key=str) if isinstance(value, set | frozenset) else str(value)
