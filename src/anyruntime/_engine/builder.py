"""Before a build, check that the builder reads its syntax, and get its base images."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import Iterable
from enum import Enum

from .._core.container_options import normal_platform
from .._core.errors import StartFailed
from .._core.retries import unless_status
from .._images.dockerfile import Base, Dockerfile
from .client import Engine
from .config import ContainerConfig
from .images import Image, ensure_image, wanted_platform

_FIRST_API_WITH_HEREDOCS = (1, 42)  # This is Engine 23.
_OLD_FEATURES = ("--mount", "--chmod", " in FROM")
_BAD_REQUEST = 400
_OFF = ("0", "f", "false")


class Builder(Enum):
    BUILDKIT = "buildkit"
    CLASSIC = "classic"
    BUILDAH = "buildah"
    """Buildah is Podman's. It is called as the classic one is, and reads what BuildKit does."""


def builder_of(engine: Engine) -> Builder:
    """BuildKit is assumed unless it is turned off, as Engine 20.10 has it without saying so."""
    if "libpod-api-version" in engine.greeting:
        return Builder.BUILDAH
    if choice := os.environ.get("DOCKER_BUILDKIT", "").strip().lower():
        return Builder.CLASSIC if choice in _OFF else Builder.BUILDKIT
    return Builder.CLASSIC if engine.greeting.get("builder-version") == "1" else Builder.BUILDKIT


def check_syntax(engine: Engine, dockerfile: Dockerfile, name: object) -> None:
    """Refuse syntax that the builder lacks. It might skip a heredoc's step, and succeed."""
    builder, features = builder_of(engine), dockerfile.buildkit_features()
    if builder is Builder.CLASSIC and features:
        raise StartFailed(
            f"{name} needs BuildKit for {', '.join(features)}, and BuildKit is turned off. Unset "
            "DOCKER_BUILDKIT, or turn on the feature `buildkit` in the engine's daemon.json."
        )
    is_old = builder is Builder.BUILDKIT and engine.api_version < _FIRST_API_WITH_HEREDOCS
    newer = [feature for feature in features if not feature.endswith(_OLD_FEATURES)]
    if is_old and newer and not dockerfile.frontend:
        raise StartFailed(
            f"This engine's BuildKit is too old for {', '.join(newer)} in {name}. Use Engine 23 or "
            "newer, or begin the file with `# syntax=docker/dockerfile:1` and let that be pulled."
        )


async def own_platform(engine: Engine) -> str:
    return f"linux/{(await engine.get('/version'))['Arch']}"


async def platform_arguments(
    engine: Engine, dockerfile: Dockerfile, platform: str | None
) -> dict[str, str]:
    """Return BuildKit's values of TARGETARCH and its kind, if the Dockerfile uses any."""
    if not dockerfile.uses_platform_arguments:
        return {}
    own = await own_platform(engine)
    arguments: dict[str, str] = {}
    for prefix, text in (("BUILD", own), ("TARGET", platform or own)):
        values = (text, *text.split("/"), "")
        names = (prefix + name for name in ("PLATFORM", "OS", "ARCH", "VARIANT"))
        arguments.update(zip(names, values, strict=False))
    return arguments


async def ensure_bases(
    engine: Engine, config: ContainerConfig, dockerfile: Dockerfile, provided: Iterable[str] = ()
) -> list[Image | None]:
    """Find or pull each base image, apart from those that are `provided` in another way.

    An entry is None if it is left to the builder, which also says what is malformed.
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
    engine: Engine, name: str, config: ContainerConfig, platform: str | None = None
) -> Image | None:
    """Find or pull an image, or return None for a malformed name, which may be untrusted."""
    if not re.fullmatch(r"\w[\w.:@-]*(/\w[\w.:@-]*)*(?<![:@])", name, re.ASCII):
        return None
    return await unless_status(_BAD_REQUEST, ensure_image(engine, name, config, platform))


def _short_name(name: str) -> str:
    return name.removeprefix("docker.io/").removeprefix("library/").removesuffix(":latest")
