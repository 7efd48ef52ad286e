"""Find Podman's API socket, and make sure that Podman is behind it."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..._engine.client import Engine
from ..._engine.endpoint import Endpoint
from ..errors import BackendUnavailable

_RUN = "/run"
_HOW_TO_START = (
    "Run `systemctl --user enable --now podman.socket` (as root, without --user) or "
    "`podman system service --time=0`, or set CONTAINER_HOST to unix:// and the socket's path."
)


class PodmanEngine(Engine):
    _how_to_start = _HOW_TO_START
    _how_to_get_in = "Run as the socket's owner, or start a rootless Podman of your own."
    _how_to_upgrade = "is not Podman 5 or newer. Upgrade it, or use another."
    how_to_isolate = (
        "netavark's iptables driver does that once any sandbox stops: set `firewall_driver = "
        '"nftables"` under [network] in containers.conf, stop all containers, and restart Podman.'
    )

    async def _greet(self) -> None:
        await super()._greet()
        version, engine = self.greeting.get("libpod-api-version"), self.endpoint.host
        if version is None:
            raise BackendUnavailable(
                f"The engine at {engine} is not Podman. Use the docker backend, or "
                "point `podman_host` or CONTAINER_HOST at Podman's socket."
            )
        if not re.match(r"[5-9]|\d\d", version):
            raise BackendUnavailable(f"The engine at {engine} {self._how_to_upgrade}")

    def _parse(self, answer: bytes) -> Any:
        return None if answer.strip() == b"OK" else super()._parse(answer)

    def _target(self, path: str, query: Mapping[str, object]) -> str:
        """Podman's own API has versions of its own."""
        target = super()._target(path, query)
        return target.replace(self._prefix, "/v4.0.0", 1) if path.startswith("/libpod/") else target


def find_endpoint(host: str | None) -> Endpoint:
    host = host or os.environ.get("CONTAINER_HOST", "").strip() or f"unix://{_usual_socket()}"
    if not host.startswith(("unix://", "tcp://")):
        # The address is not quoted, as an ssh:// one may hold a password.
        raise BackendUnavailable(
            "Podman's address, in `podman_host` or CONTAINER_HOST, must begin with unix:// or "
            "tcp://. For a Podman on another machine, forward its socket with `ssh -L`."
        )
    return Endpoint(host, product="Podman")


def _usual_socket() -> str:
    """Root's socket comes first only for root, as with the `podman` command."""
    own = os.environ.get("XDG_RUNTIME_DIR") or f"{_RUN}/user/{os.geteuid()}"
    folders = (own, _RUN) if os.geteuid() else (_RUN, own)
    paths = [os.path.abspath(f"{folder}/podman/podman.sock") for folder in folders]
    for path in paths:
        with suppress(OSError):
            if stat.S_ISSOCK(os.stat(path).st_mode):
                return path
    raise BackendUnavailable(
        f"Podman has no API socket that this user can see at {' or '.join(paths)}. {_HOW_TO_START}"
    )
