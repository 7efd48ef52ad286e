"""Getting the images that a build reads, before it begins."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Iterable

from ..._core.container_options import normal_platform
from ._builder import Builder, builder_of, platform_arguments
from ._config import DockerConfig
from ._dockerfile import Base, Dockerfile
from ._engine import Engine, EngineError
from ._images import Image, ensure_image, wanted_platform

_BAD_REQUEST = 400


async def ensure_bases(
    engine: Engine, config: DockerConfig, dockerfile: Dockerfile, provided: Iterable[str] = ()
) -> list[Image | None]:
    """Find or pull each, apart from those that are `provided` in another way.

    None is one that is left to the builder, which also says what is malformed.
    """
    skipped = set(map(_short_name, provided))

    async def ensure(base: Base) -> Image | None:
        if not base.name or _short_name(base.name) in skipped:
            return None
        try:
            platform = normal_platform(base.platform) if base.platform else wanted_platform(config)
        except ValueError:
            return None
        return await ensure_named(engine, base.name, config, platform)

    predefined = await platform_arguments(engine, dockerfile, wanted_platform(config))
    skips_stages = builder_of(engine) is not Builder.CLASSIC
    bases = await asyncio.to_thread(
        dockerfile.bases, config.build_args, predefined, config.build_target, skips_stages
    )
    return [await ensure(base) for base in dict.fromkeys(bases)]


async def ensure_named(
    engine: Engine, name: str, config: DockerConfig, platform: str | None = None
) -> Image | None:
    """None if that is no image's name. It may be untrusted, and becomes part of a request."""
    if not re.fullmatch(r"\w[\w.:@-]*(/\w[\w.:@-]*)*(?<![:@])", name, re.ASCII):
        return None
    try:
        return await ensure_image(engine, name, config, platform)
    except EngineError as error:
        if error.status != _BAD_REQUEST:
            raise
        return None


def _short_name(name: str) -> str:
    return name.removeprefix("docker.io/").removeprefix("library/").removesuffix(":latest")
