"""Which builder an engine has, and whether it can build a Dockerfile as it is written."""

from __future__ import annotations

import os
from enum import Enum

from ..._core.errors import StartFailed
from ._dockerfile import Dockerfile
from ._engine import Engine

_FIRST_API_WITH_HEREDOCS = (1, 42)  # Engine 23
_OLD_FEATURES = ("--mount", "--chmod", " in FROM")
_OFF = ("0", "f", "false")


class Builder(Enum):
    BUILDKIT = "buildkit"
    CLASSIC = "classic"
    BUILDAH = "buildah"
    """Podman's. It is called as the classic one is, and reads what BuildKit does."""


def builder_of(engine: Engine) -> Builder:
    """Engine 20.10 has BuildKit without saying so. Any engine says when it is turned off."""
    if b"libpod-api-version" in engine.greeting:
        return Builder.BUILDAH
    if choice := os.environ.get("DOCKER_BUILDKIT", "").strip().lower():
        return Builder.CLASSIC if choice in _OFF else Builder.BUILDKIT
    return Builder.CLASSIC if engine.greeting.get(b"builder-version") == b"1" else Builder.BUILDKIT


def check_syntax(engine: Engine, dockerfile: Dockerfile, name: object) -> None:
    """A builder that does not know heredocs may succeed, and skip the step."""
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
    """The values that BuildKit gives to TARGETARCH and its kind, if the Dockerfile uses any."""
    if not dockerfile.uses_platform_arguments:
        return {}
    own = await own_platform(engine)
    arguments: dict[str, str] = {}
    for prefix, text in (("BUILD", own), ("TARGET", platform or own)):
        values = (text, *text.split("/"), "")
        names = (prefix + name for name in ("PLATFORM", "OS", "ARCH", "VARIANT"))
        arguments.update(zip(names, values, strict=False))
    return arguments
