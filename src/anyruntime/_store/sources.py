"""What a pull needs of the place that an image comes from."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

from . import limits
from .documents import (
    BadImage,
    Descriptor,
    Manifest,
    check_document_size,
    choose_platform,
    parse,
    verified,
)


@dataclass(frozen=True)
class Blob:
    """This is a part of a file on this machine."""

    path: str
    offset: int
    size: int
    digest: str | None = None
    """If it is set, the bytes have yet to be checked against it."""


Fetch = Callable[[Path], Awaitable[Blob]]
"""This gets a layer's tar. It may write it to the path that it is given."""


@dataclass(frozen=True)
class Contents:
    config: bytes
    layers: list[Fetch]


class Repository(Protocol):
    """This is a registry's repository, or an OCI layout."""

    async def read_manifest(self, digest: str) -> bytes: ...
    async def read_config(self, digest: str) -> bytes: ...
    async def fetch_layer(self, layer: Descriptor, path: Path) -> Blob: ...


async def resolve(repository: Repository, manifest: Manifest, platform: str) -> Contents:
    """Follow indexes down to the image for a platform, and verify each step."""
    for _ in range(limits.NESTED_INDEXES):
        if manifest.manifests is not None:
            entry = choose_platform(manifest.manifests, platform)
            check_document_size(entry.size)
            data = verified(await repository.read_manifest(entry.digest), entry.digest)
            manifest = parse(Manifest, data, "manifest")
    if manifest.schemaVersion == 1:
        raise BadImage("its manifest has Docker's obsolete schema 1")
    if not manifest.config:
        raise BadImage("it leads to no manifest of an image")
    layers = manifest.layers or []
    if sum(layer.size for layer in layers) > limits.IMAGE_BYTES:
        raise BadImage(
            f"its layers have more than {limits.IMAGE_BYTES} bytes", "Use a smaller one."
        )
    check_document_size(manifest.config.size)
    config = verified(await repository.read_config(manifest.config.digest), manifest.config.digest)
    return Contents(config, [partial(repository.fetch_layer, layer) for layer in layers])
