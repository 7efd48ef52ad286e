"""Snapshots as images, with the config of the image that the sandbox started from."""

from __future__ import annotations

import os
import re
import time
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from ..._core.errors import ConfigError, SandboxError, StartFailed, printable
from ..._core.owner import NAME_LABEL, OWNER_LABEL
from ..._core.snapshots import Snapshot
from ..._core.watchdog import watchdog
from ._container import WATCHDOG_PATIENCE, until_removed
from ._engine import Engine, EngineError
from ._images import Image, find_image

if TYPE_CHECKING:
    from ._runtime import DockerRuntime

_REPOSITORY = "anyruntime-snapshot"
_ID = re.compile(rf"{_REPOSITORY}:[0-9a-f]+")
_ID_LABEL, _SOURCE_LABEL = "anyruntime.snapshot", "anyruntime.snapshot.source"
_CONFLICT = 409


async def commit(rt: DockerRuntime, keep: bool) -> Snapshot:
    engine, tag = rt._engine, os.urandom(8).hex()
    name = f"{_REPOSITORY}:{tag}"
    config, query = rt._commit_request(_config(rt, name))
    _watch(engine, name, in_doubt=True)
    try:
        # Not paused: the guest would fall silent, and running commands would lose their time.
        await engine.call(
            "POST",
            "/commit",
            config,
            timeout=rt.config.build_timeout,
            container=rt.id,
            repo=_REPOSITORY,
            tag=tag,
            pause=0,
            **query,
        )
    except EngineError:
        await remove(engine, name)  # A gateway's error does not say that none was made.
        raise
    if keep:
        watchdog.forget(name)
    else:
        _watch(engine, name, in_doubt=False)
    return Snapshot(rt, id=name, created=time.time(), source=rt.name)


def _config(rt: DockerRuntime, name: str) -> dict[str, Any]:
    """The engine fills in what is missing or empty from the container, which is the guest's."""
    own = rt._image.config
    labels = dict.fromkeys((*rt.config.labels, NAME_LABEL, OWNER_LABEL), "")
    started_as_another = rt.config.user and not rt.config._can_switch_users()
    return {
        **own,
        "Entrypoint": own.get("Entrypoint") or [],
        "User": own.get("User") or ("0" if started_as_another else ""),
        "StopSignal": own.get("StopSignal") or "SIGTERM",
        "Labels": {**labels, **(own.get("Labels") or {}), _ID_LABEL: name, _SOURCE_LABEL: rt.name},
    }


def _watch(engine: Engine, name: str, in_doubt: bool) -> None:
    watchdog.watch(name, remove_orphan, at=asdict(engine.endpoint), name=name, in_doubt=in_doubt)


async def image_of(engine: Engine, name: str) -> Image:
    if _ID.fullmatch(name) and (image := await find_image(engine, name)):
        return image
    raise StartFailed(
        f"This {engine.endpoint.product} engine has no snapshot {printable(name, 100)!r}. "
        "See `runtime snapshots ls`; the name of an image goes in `image`."
    )


async def list_ours(engine: Engine, runtime: DockerRuntime) -> list[Snapshot]:
    return [
        Snapshot(runtime, id=name, created=found["Created"], source=found["Labels"][_SOURCE_LABEL])
        for found in await engine.get("/images/json", filters={"label": [_ID_LABEL]})
        # An image that was built on a snapshot has its labels too.
        if (name := found["Labels"][_ID_LABEL]) in map(_short_name, found["RepoTags"] or ())
    ]


def _short_name(tag: str) -> str:
    """Podman spells out the registry that Docker leaves unsaid."""
    return tag.removeprefix("docker.io/library/")


async def remove(engine: Engine, name: str) -> bool:
    """Returns whether there was one."""
    if not _ID.fullmatch(name):
        raise ConfigError(f"{name!r} is not a snapshot's id. See `runtime snapshots ls`.")
    found = await engine.get(f"/images/{name}/json")
    try:
        if found:
            await _delete(engine, name)
    except EngineError as error:
        if error.status == _CONFLICT:
            raise SandboxError(
                f"The snapshot {name} is in use ({error}). Stop its sandboxes, and try again."
            ) from None
        if error.status != 404:
            raise
    watchdog.forget(name)
    with suppress(EngineError):  # Something else rests on it.
        await _remove_deleted_parents(engine, found and found.get("Parent"))
    return bool(found)


async def _remove_deleted_parents(engine: Engine, parent: str | None) -> None:
    """A deleted snapshot stays, untagged, while a snapshot of its sandbox rests on it."""
    while parent and (found := await engine.get(f"/images/{parent}/json")):
        if found["RepoTags"] or _ID_LABEL not in (found["Config"].get("Labels") or {}):
            return
        await _delete(engine, parent)
        parent = found.get("Parent")


async def _delete(engine: Engine, image: str) -> None:
    """Left to prune, the engine would also take a user's image that has no tag."""
    await engine.call("DELETE", f"/images/{image}", timeout=WATCHDOG_PATIENCE, noprune=1)


async def remove_orphan(at: dict[str, Any], name: str, in_doubt: bool) -> None:
    """Run by the watchdog. Its sandboxes may still be going, or the commit still under way."""

    async def attempt(engine: Engine) -> bool:
        return await remove(engine, name) or not in_doubt

    await until_removed(at, attempt)
