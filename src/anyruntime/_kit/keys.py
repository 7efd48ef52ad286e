"""A sandbox's secret, and the sealed record that its guest keeps for the next harness.

Only the backend's labels hold the secret. The guest gets a key that is derived from it, so it can
neither read the record nor forge one. That matters, as the record holds the network policy.
"""

from __future__ import annotations

import base64
import hashlib
import hmac
import json
import os
import zlib
from dataclasses import dataclass
from functools import cache
from typing import Any

from .._channel.boot import guest_sources

_NONCE = 16
_TAG = 32


@cache
def guest_version() -> str:
    """The protocol has no versions, so a harness connects only to a guest that is its own."""
    return f"{zlib.crc32(''.join(guest_sources().values()).encode()):08x}"


@dataclass(frozen=True, repr=False)
class Secret:
    label: str
    """The guest's version, a colon, and random digits."""

    @classmethod
    def new(cls) -> Secret:
        return cls(f"{guest_version()}:{os.urandom(16).hex()}")

    @property
    def fits_our_guest(self) -> bool:
        return self.label.startswith(f"{guest_version()}:")

    @property
    def door_key(self) -> str:
        return self._derive(b"door").hex()

    def seal(self, record: dict[str, Any]) -> str:
        """Mask with SHAKE's output, and then authenticate. The standard library has no cipher."""
        nonce = os.urandom(_NONCE)
        body = nonce + self._masked(json.dumps(record).encode(), nonce)
        return base64.b64encode(self._derive(b"tag" + body) + body).decode()

    def unseal(self, text: str) -> dict[str, Any]:
        """Raises ValueError unless `seal` has made the text, with this secret."""
        data = base64.b64decode(text)
        tag, body = data[:_TAG], data[_TAG:]
        if not hmac.compare_digest(tag, self._derive(b"tag" + body)):
            raise ValueError("its seal is broken")
        return dict(json.loads(self._masked(body[_NONCE:], body[:_NONCE])))

    def _derive(self, purpose: bytes) -> bytes:
        return hmac.digest(self.label.encode(), purpose, "sha256")

    def _masked(self, data: bytes, nonce: bytes) -> bytes:
        mask = hashlib.shake_256(self._derive(b"mask" + nonce)).digest(len(data))
        return (int.from_bytes(data) ^ int.from_bytes(mask)).to_bytes(len(data))
