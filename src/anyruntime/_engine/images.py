"""Find an image on an engine, or pull it and say what a failure means."""

from __future__ import annotations

import asyncio
import re
from dataclasses import dataclass, field
from typing import Any

from .._core.errors import AuthError, SandboxError, StartFailed
from .._core.events import progress
from .._core.tasks import in_turn, shared
from .._images.names import join_platform, serves, split_tag
from .._images.pulls import ATTEMPTS, Tally, retrying_pull, too_slow, wrong_platform
from .._images.settings import Login, default_platform, find_login, registry_of
from .client import Engine, EngineError, is_gateway_error, messages
from .config import ContainerConfig

# This label marks a snapshot whose image named no workdir, and which has "/" in its place.
NO_WORKDIR_LABEL = "anyruntime.snapshot.no-workdir"
_INSPECTS_BY_PLATFORM = (1, 49)  # This is Engine 28.1.

# The engine has only text for these, and quotes the image's name in it. A name holds no space,
# so each phrase holds one, and none can begin inside a name.
_REJECTED_LOGIN = re.compile(
    r"(^| )unauthorized: |401 Unauthorized|authentication required|no basic auth"
    r"|invalid username/password|incorrect username or password",
    re.IGNORECASE,
)
_RATE_LIMIT = re.compile(r"(^| )toomanyrequests: |429 Too Many")
_CERTIFICATE = re.compile(r"(^| )x509: |gave HTTP response to HTTPS client")
_NETWORK_FAULT = re.compile(
    r"connection (refused|reset|timed out)|no such host|no route to host|network is unreachable"
    r"|server misbehaving|failure in name resolution|i/o timeout|handshake timeout|broken pipe"
    r"|deadline exceeded|Timeout exceeded|unexpected EOF|: EOF|short read|stream error"
    r"|dial tcp|sent GOAWAY|\b5\d\d (Internal Server|Bad Gateway|Service Un|Gateway Time)"
)
_NO_SUCH_PLATFORM = re.compile(
    "no matching manifest|no match for platform|does not (match|provide) the specified platform"
    "|no image found in (manifest list|image index)"
)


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


def _platform_of(inspected: dict[str, Any]) -> str | None:
    return join_platform(*(inspected.get(key) for key in ("Os", "Architecture", "Variant")))


async def find_image(engine: Engine, name: str, platform: str | None = None) -> Image | None:
    """On the containerd store a name may stand for several platforms, and `platform` picks one.

    On other stores, the image that has the name is returned, whatever its platform.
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


async def ensure_image(
    engine: Engine, name: str, config: ContainerConfig, platform: str | None = None
) -> Image:
    """Find or pull an image. With no `platform`, any local one serves, as for `docker run`."""

    async def find() -> Image | None:
        image = await find_image(engine, name, platform)
        return image if image and (not platform or serves(image.platform, platform)) else None

    async def fetch_in_turn() -> Image:
        async with in_turn((engine.endpoint, "pull", name)):  # Each platform may take the tag.
            return await find() or await fetch()  # Another pull may have ended since we looked.

    async def fetch() -> Image:
        # The helper's deadline comes first, so that the error can name it.
        patience = min(config.response_timeout, config.pull_timeout / 2)
        await _pull(engine, name, platform, await find_login(registry_of(name), patience))
        if image := await find():
            return image
        if other := await find_image(engine, name):
            raise wrong_platform(name, other.platform, platform)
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
        raise too_slow(name, config.pull_timeout, command_for(engine, f"pull {name}")) from None


def _is_transient(error: BaseException) -> bool:
    if not isinstance(error, EngineError):
        return False
    # The engine's own 500 is its status for every failure, so only a proxy's status says more.
    return is_gateway_error(error) or bool(_NETWORK_FAULT.search(str(error)))


async def _pull(engine: Engine, name: str, platform: str | None, login: Login | None) -> None:
    """Pull an image, and retry after a network fault. The engine keeps the finished layers."""
    repository, tag = split_tag(name)
    query = {"fromImage": repository, "tag": tag, **({"platform": platform} if platform else {})}
    headers = {"X-Registry-Auth": login.header()} if login else {}

    async def attempt() -> None:
        tally = Tally(name)
        async with engine.exchange("POST", "/images/create", query, None, headers) as response:
            async for message in messages(response):
                detail = message.get("progressDetail") or {}
                if message.get("status") == "Downloading" and detail.get("total"):
                    tally.add(str(message.get("id")), detail.get("current", 0), detail["total"])

    progress.info("Pulling %s", name)
    try:
        await retrying_pull(name, _is_transient)(attempt)
    except EngineError as error:
        raise _explain_failure(engine, name, error) from None
    progress.info("Pulled %s", name)


def command_for(engine: Engine, words: str) -> str:
    return f"`{engine.endpoint.product.lower()} {words}`"


def not_local(engine: Engine, name: str, platform: str | None = None) -> str:
    pull = command_for(engine, f"pull --platform {platform} {name}" if platform else f"pull {name}")
    what = f"{name} for {platform}" if platform else name
    return f"The image {what} is not on this engine, and pulling is off. Run {pull}."


def _explain_failure(engine: Engine, name: str, error: EngineError) -> SandboxError:
    reason, registry = str(error), registry_of(name)
    failure = f"The image {name} could not be pulled: {reason}."
    log_in = command_for(engine, f"login {registry}".removesuffix(" docker.io"))
    if _is_transient(error):
        return StartFailed(
            f"{failure} That is a network fault between the engine and {registry}, and it lasted "
            f"for {ATTEMPTS} attempts. Check that the registry is up and the engine can reach it."
        )
    if _RATE_LIMIT.search(reason):
        return StartFailed(f"{failure} That is its rate limit. Wait, use a mirror or run {log_in}.")
    if _REJECTED_LOGIN.search(reason):
        return AuthError(f"{failure} Run {log_in}.")
    if _CERTIFICATE.search(reason):
        return StartFailed(
            f"{failure} The engine does not trust {registry}. Put its CA in the engine's "
            f"certs.d/{registry}, or list it as an insecure registry."
        )
    if _NO_SUCH_PLATFORM.search(reason):
        return StartFailed(f"{failure} Set `platform` to one that the image has.")
    if "no space left" in reason:
        return StartFailed(f"{failure} Free some of the engine's disk.")
    return StartFailed(f"{failure} Check its name, and run {log_in} if it is private.")
