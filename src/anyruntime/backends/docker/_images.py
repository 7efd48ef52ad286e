"""Finding an image locally, or pulling it."""

from __future__ import annotations

import asyncio
import logging
import re
import time
from dataclasses import dataclass, field
from typing import Any

from ..._core.errors import AuthError, StartFailed, printable
from ..._core.shared import shared
from ._config import DockerConfig
from ._engine import Engine, EngineError

progress = logging.getLogger("anyruntime.progress")

# On a snapshot whose image named no workdir, for which Podman writes "/".
NO_WORKDIR_LABEL = "anyruntime.snapshot.no-workdir"
_PROGRESS_INTERVAL = 1.0
_REJECTED_LOGIN = re.compile("unauthorized|authentication required|no basic auth", re.IGNORECASE)


@dataclass(frozen=True)
class Image:
    id: str
    name: str
    user: str | None
    workdir: str | None
    env: dict[str, str] = field(repr=False)
    config: dict[str, Any] = field(repr=False)


def parse_env(entries: list[str] | None) -> dict[str, str]:
    return dict(entry.partition("=")[::2] for entry in entries or ())


def account_variables(env: dict[str, str]) -> dict[str, str]:
    return {name: env[name] for name in ("HOME", "USER", "LOGNAME") if name in env}


async def find_image(engine: Engine, name: str) -> Image | None:
    found = await engine.get(f"/images/{name}/json")
    if found is None:
        return None
    config = found.get("Config") or {}
    if config.get("WorkingDir") == "/" and NO_WORKDIR_LABEL in (config.get("Labels") or {}):
        del config["WorkingDir"]
    env = parse_env(config.get("Env"))
    user, workdir = config.get("User") or None, config.get("WorkingDir") or None
    return Image(found["Id"], name, user, workdir, env, config)


def _command(engine: Engine, words: str) -> str:
    return f"`{engine.endpoint.product.lower()} {words}`"


def not_local(engine: Engine, name: str) -> str:
    pull = _command(engine, f"pull {name}")
    return f"The image {name} is not on this engine, and pulling is off. Run {pull}."


async def ensure_image(engine: Engine, name: str, config: DockerConfig) -> Image:
    if image := await find_image(engine, name):
        return image
    if config.pull == "never":
        raise StartFailed(not_local(engine, name))
    try:
        async with asyncio.timeout(config.pull_timeout):
            return await shared((engine.endpoint, "pull", name), lambda: _pull(engine, name))
    except TimeoutError:
        raise StartFailed(
            f"Pulling {name} took more than {config.pull_timeout:g} s. "
            f"Raise `pull_timeout`, or run {_command(engine, f'pull {name}')} first."
        ) from None


async def _pull(engine: Engine, name: str) -> Image:
    if image := await find_image(engine, name):  # Another pull has ended since we looked.
        return image
    query, headers = await asyncio.to_thread(_pull_request, name)
    progress.info("Pulling %s", name)
    tally = _Tally(name)
    try:
        async with engine.exchange("POST", "/images/create", query, None, headers) as response:
            async for message in response.messages():
                raise_if_error(message)
                tally.add(message)
    except EngineError as error:
        kind = AuthError if _REJECTED_LOGIN.search(str(error)) else StartFailed
        raise kind(
            f"The image {name} could not be pulled: {error}. "
            f"Check its name, and run {_command(engine, 'login')} if it is private."
        ) from None
    if image := await find_image(engine, name):
        progress.info("Pulled %s", name)
        return image
    pull = _command(engine, f"pull {name}")
    raise StartFailed(f"The pull of {name} ended without an image. Try {pull}.")


def raise_if_error(message: dict[str, Any]) -> None:
    """A streamed reply begins with 200, and reports a failure in its body."""
    if error := (message.get("errorDetail") or {}).get("message") or message.get("error"):
        raise EngineError(200, str(error))


def _pull_request(name: str) -> tuple[dict[str, str], dict[str, str]]:
    from docker import auth, errors, utils

    repository, tag = utils.parse_repository_tag(name)
    try:
        registry, _ = auth.resolve_repository_name(repository)
        credentials = auth.load_config().resolve_authconfig(registry)
    except (errors.DockerException, RuntimeError, ValueError) as error:
        raise AuthError(
            f"Docker's credentials for {name} could not be read ({type(error).__name__}). "
            "Check the credential helper in Docker's config.json, or run `docker login`."
        ) from None
    headers = {"X-Registry-Auth": auth.encode_header(credentials).decode()} if credentials else {}
    # With no tag, the engine would pull every one.
    return {"fromImage": repository, "tag": tag or "latest"}, headers


class _Tally:
    def __init__(self, name: str) -> None:
        self._name = name
        self._layers: dict[str, tuple[int, int]] = {}
        self._next_report = 0.0

    def add(self, message: dict[str, Any]) -> None:
        detail = message.get("progressDetail") or {}
        if message.get("status") != "Downloading" or not detail.get("total"):
            return
        self._layers[str(message.get("id"))] = (detail.get("current", 0), detail["total"])
        if time.monotonic() >= self._next_report:
            self._next_report = time.monotonic() + _PROGRESS_INTERVAL
            done, total = (sum(sizes) / 1e6 for sizes in zip(*self._layers.values(), strict=True))
            progress.info("Pulling %s: %.0f of %.0f MB", printable(self._name), done, total)
