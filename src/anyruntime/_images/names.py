"""The names of images and snapshots, and the platforms of images."""

from __future__ import annotations

import re

from .._core.container_options import normal_platform
from .._core.errors import ConfigError

SNAPSHOT_REPOSITORY = "anyruntime-snapshot"
SNAPSHOT_ID = re.compile(rf"{SNAPSHOT_REPOSITORY}:[0-9a-f]+")


def check_snapshot_id(name: str) -> None:
    if not SNAPSHOT_ID.fullmatch(name):
        raise ConfigError(f"{name!r} is not a snapshot's id. See `runtime snapshots ls`.")


def split_tag(name: str) -> tuple[str, str]:
    """Return the repository and its digest or tag. Given neither, an engine pulls every tag."""
    tagged, _, digest = name.partition("@")
    repository, _, tag = tagged.rpartition(":")
    if not repository or "/" in tag:
        repository, tag = tagged, "latest"
    return repository, digest or tag


def short_name(name: str) -> str:
    """Leave out the default registry and tag, which Podman and some users spell out."""
    return name.removeprefix("docker.io/").removeprefix("library/").removesuffix(":latest")


def join_platform(*parts: str | None) -> str | None:
    """Spell a system, an architecture and a variant as one. It is None unless it is Linux's."""
    try:
        return normal_platform("/".join(filter(None, parts)))
    except ValueError:
        return None


def serves(actual: str | None, wanted: str) -> bool:
    """An image that names no variant, or a request that names none, goes with any."""
    pairs = zip((actual or wanted).split("/"), wanted.split("/"), strict=False)
    return all(ours == theirs for ours, theirs in pairs)
