"""Finding an image locally, or pulling it."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field
from typing import Any

from .._core.container_options import normal_platform
from .._core.errors import StartFailed
from .._core.shared import shared
from .._core.tasks import in_turn
from .._images.credentials import find_login, registry_of
from .._images.settings import default_platform
from .client import Engine
from .config import ContainerConfig
from .pull import command_for, pull
from .pull import progress as progress

# On a snapshot whose image named no workdir, and which has "/" in its place.
NO_WORKDIR_LABEL = "anyruntime.snapshot.no-workdir"
_INSPECTS_BY_PLATFORM = (1, 49)  # Engine 28.1


@dataclass(frozen=True)
class Image:
    id: str
    name: str
    user: str | None
    workdir: str | None
    env: dict[str, str] = field(repr=False)
    config: dict[str, Any] = field(repr=False)
    platform: str | None = None


def parse_env(entries: list[str] | None) -> dict[str, str]:
    return dict(entry.partition("=")[::2] for entry in entries or ())


def account_variables(env: dict[str, str]) -> dict[str, str]:
    return {name: env[name] for name in ("HOME", "USER", "LOGNAME") if name in env}


def wanted_platform(config: ContainerConfig) -> str | None:
    return config.platform or default_platform()


def _serves(actual: str | None, wanted: str) -> bool:
    """An image that names no variant, or a request that names none, goes with any."""
    pairs = zip((actual or wanted).split("/"), wanted.split("/"), strict=False)
    return all(ours == theirs for ours, theirs in pairs)


def _platform_of(inspected: dict[str, Any]) -> str | None:
    parts = (inspected.get(key) for key in ("Os", "Architecture", "Variant"))
    try:
        return normal_platform("/".join(filter(None, parts)))
    except ValueError:
        return None


async def find_image(engine: Engine, name: str, platform: str | None = None) -> Image | None:
    """On the containerd store a name may stand for several platforms, and `platform` picks one.

    Elsewhere the image that has the name is returned, whatever its platform.
    """
    path = f"/images/{name}/json"
    found = await engine.get(path)
    if found is None:
        return None
    if platform and _platform_of(found) != platform and engine.api_version >= _INSPECTS_BY_PLATFORM:
        wanted = dict(zip(("os", "architecture", "variant"), platform.split("/"), strict=False))
        # The engine finds an image only by the id of the whole, and not by that of one platform.
        found = {**(await engine.get(path, platform=wanted) or found), "Id": found["Id"]}
    config = found.get("Config") or {}
    if config.get("WorkingDir") == "/" and NO_WORKDIR_LABEL in (config.get("Labels") or {}):
        del config["WorkingDir"]
    env = parse_env(config.get("Env"))
    user, workdir = config.get("User") or None, config.get("WorkingDir") or None
    return Image(found["Id"], name, user, workdir, env, config, _platform_of(found))


def not_local(engine: Engine, name: str, platform: str | None = None) -> str:
    pull = command_for(engine, f"pull --platform {platform} {name}" if platform else f"pull {name}")
    what = f"{name} for {platform}" if platform else name
    return f"The image {what} is not on this engine, and pulling is off. Run {pull}."


async def ensure_image(
    engine: Engine, name: str, config: ContainerConfig, platform: str | None = None
) -> Image:
    """With no `platform`, any local image of that name serves, as it does for `docker run`."""

    async def find() -> Image | None:
        image = await find_image(engine, name, platform)
        return image if image and (not platform or _serves(image.platform, platform)) else None

    async def fetch_in_turn() -> Image:
        async with in_turn((engine.endpoint, "pull", name)):  # Each platform may take the tag.
            return await fetch()

    async def fetch() -> Image:
        if image := await find():  # Another pull has ended since we looked.
            return image
        # The helper's deadline comes first, so that the error can name it.
        patience = min(config.response_timeout, config.pull_timeout / 2)
        await pull(engine, name, platform, await find_login(registry_of(name), patience))
        if image := await find():
            return image
        if other := await find_image(engine, name):
            raise StartFailed(
                f"The image {name} is for {other.platform}, not {platform}. "
                "Change `platform` or DOCKER_DEFAULT_PLATFORM."
            )
        again = command_for(engine, f"pull {name}")
        raise StartFailed(f"The pull of {name} ended without an image. Try {again}.")

    if image := await find():
        return image
    if config.pull == "never":
        raise StartFailed(not_local(engine, name, platform))
    try:
        async with asyncio.timeout(config.pull_timeout):
            return await shared((engine.endpoint, "pull", name, platform), fetch_in_turn)
    except TimeoutError:
        raise StartFailed(
            f"Pulling {name} took more than {config.pull_timeout:g} s. "
            f"Raise `pull_timeout`, or run {command_for(engine, f'pull {name}')} first."
        ) from None
