"""Undoing Podman's own defaults for tmpfs mounts, which differ from those on Docker."""

from __future__ import annotations

from pathlib import PurePosixPath
from typing import Any

# Podman puts a writable tmpfs on each of these in a read-only container, unless we mount one.
_KEPT_WRITABLE = ("/run", "/tmp", "/var/tmp")


def tmpfs_as_on_docker(settings: dict[str, Any]) -> dict[str, str]:
    """The field Tmpfs for this HostConfig. Podman would fill each with the image's files."""
    mounts = {
        path: options if "tmpcopyup" in str(options) else f"{options or 'rw'},notmpcopyup"
        for path, options in settings.get("Tmpfs", {}).items()
    }
    if settings.get("ReadonlyRootfs"):
        targets = [*mounts, *_other_targets(settings)]
        for folder in _KEPT_WRITABLE:
            if not any(map(PurePosixPath(folder).is_relative_to, targets)):
                mounts[folder] = "ro,exec,tmpcopyup"
    return mounts


def _other_targets(settings: dict[str, Any]) -> list[str]:
    """An overlay's entries may be malformed, which is for Podman to say."""
    mounts = (mount for mount in settings["Mounts"] if isinstance(mount, dict))
    targets = [str(v) for mount in mounts for k, v in mount.items() if k.lower() == "target"]
    return targets + [f"{bind}:".split(":")[1] for bind in settings.get("Binds", ())]
