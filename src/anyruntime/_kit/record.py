"""What an owner leaves with its guest, sealed, so that the next harness can carry on."""

from __future__ import annotations

import json
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from .._core.config import Model, RuntimeConfig
from .._core.owner import Owner, SandboxInfo
from .keys import Secret

_LARGEST_RECORD = 16 * 1024 * 1024
# An owner may replace the record between two of its pieces, which breaks the seal.
_TRIES = 3

# These are the sandboxes that this process owns on a live channel, with its number in each.
owned_here: set[tuple[str, int]] = set()
os.register_at_fork(after_in_child=owned_here.clear)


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

    def has_owner_gone(self, sandbox: SandboxInfo) -> bool:
        """Whether we know that it has. Over a network, the guest may not have noticed yet."""
        owner = Owner.from_label(self.owner_label) if self.owner_label else sandbox._owner
        if owner == Owner.current():
            return (sandbox.name, self.owner_number) not in owned_here
        return bool(owner and owner.state() == "dead")


async def fetch_record(
    ask: Callable[..., Awaitable[dict[str, Any]]], secret: Secret
) -> dict[str, Any] | None:
    """Return the fields of a guest's record, or None if this secret has not sealed it."""
    for _ in range(_TRIES):
        text, size = "", 1
        while len(text) < size:
            answer = await ask(offset=len(text))
            piece, size = answer.get("piece"), answer.get("size", 0)
            if not (piece and type(piece) is str and type(size) is int):
                break
            text, size = text + piece, min(size, _LARGEST_RECORD)
        with suppress(ValueError):
            return secret.unseal(text)
    return None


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
