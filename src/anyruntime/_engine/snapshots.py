"""Keep snapshots as images, with the config of the image that the sandbox started from."""

from __future__ import annotations

import os
import time
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from typing import Any

from .._core.errors import (
    MachineLacks,
    RemovalFailed,
    SandboxError,
    StartFailed,
    Unsupported,
    printable,
)
from .._core.owner import LINGER_LABEL
from .._core.provider import Provider
from .._core.retries import poll, retrying, unless_status
from .._core.snapshots import Snapshot
from .._core.tasks import in_turn, on_failure
from .._images.names import SNAPSHOT_ID, SNAPSHOT_REPOSITORY, check_snapshot_id, short_name
from .client import Engine, EngineError, is_gateway_error
from .container import Container, EngineResource
from .images import NO_WORKDIR_LABEL, Image, find_image
from .sandbox import ContainerSandbox

_ID_LABEL, _SOURCE_LABEL = "anyruntime.snapshot", "anyruntime.snapshot.source"
_CONFLICT = 409
# The container of a sandbox that another process has just stopped may hold its image this long.
_REMOVAL_TIME = 2.0
_LONGEST_PAUSE_WHILE_HELD = 30.0

# These are the snapshots that this process has taken with `keep=False`.
_temporary: set[str] = set()
os.register_at_fork(after_in_child=_temporary.clear)


class _SnapshotImage(EngineResource):
    kind = "snapshot"

    async def _delete(self) -> bool:
        if found := await self._engine.get(f"/images/{self.name}/json"):
            await self._delete_image(self.name)
            with suppress(EngineError):  # Something else rests on it.
                await self._delete_untagged(found.get("Parent"))
        return bool(found)

    async def is_held(self) -> bool:
        """Whether a sandbox that may outlive its harness runs on it."""
        filters = {"ancestor": [self.name], "label": [f"{LINGER_LABEL}=yes"]}
        return bool(await self._engine.get("/containers/json", filters=filters))

    async def outlast(self) -> bool:
        """The engine deletes no image that is in use, and a sandbox may linger for days."""

        async def is_free() -> bool:
            return not await retrying(Exception, seconds=self.patience, pause=1)(self.is_held)

        with suppress(Exception):
            await poll(is_free, pause=0.25, growth=1.25, longest=_LONGEST_PAUSE_WHILE_HELD)
        return True

    async def _delete_untagged(self, parent: str | None) -> None:
        """A deleted snapshot stays, untagged, while a snapshot of its sandbox rests on it."""
        while parent and (found := await self._engine.get(f"/images/{parent}/json")):
            if found["RepoTags"] or _ID_LABEL not in (found["Config"].get("Labels") or {}):
                return
            await self._delete_image(parent)
            parent = found.get("Parent")

    async def _delete_image(self, image: str) -> None:
        """Left to prune, the engine would also take a user's image that has no tag."""
        await self._engine.delete(f"/images/{image}", timeout=self.timeout, noprune=1)


async def take(rt: ContainerSandbox, keep: bool) -> Snapshot:
    """Take a snapshot, or raise Unsupported if it would lack files that the sandbox wrote."""
    async with AsyncExitStack() as undo, rt._taking_snapshot():
        image = await _check_and_commit(rt)
        await undo.enter_async_context(on_failure(image.remove))
    if keep:
        image.disown()
    else:
        _temporary.add(image.name)
    return Snapshot(rt, id=image.name, created=time.time(), source=rt.name)


async def _check_and_commit(rt: ContainerSandbox) -> _SnapshotImage:
    container = await rt._engine.get(f"/containers/{rt.id}/json")
    if container is None:
        raise EngineError(404, "its container is gone", rt._engine.endpoint.product)
    await _check_mounts(rt, container)
    if not rt._shares_kernel and not container["HostConfig"]["ReadonlyRootfs"]:
        await _check_engine_sees_writes(rt)
    try:
        return await _commit(rt, container, pause=False)
    except EngineError as error:
        if is_gateway_error(error):
            raise
        # A commit can fail on a file that changes size as it is read. A pause is the last
        # resort, as it takes time from running commands.
        async with in_turn((rt.id, "pause")):
            with (await rt._current_channel()).paused():
                return await _commit(rt, container, pause=True)


async def _check_mounts(rt: ContainerSandbox, container: dict[str, Any]) -> None:
    """The guest is asked for the mounts, as gVisor adds a /tmp that the engine does not know."""
    mounts = container["Mounts"] or ()
    spared = [m["Destination"] for m in mounts if m["Type"] == "bind" or not m["RW"]]
    watched = [m["Destination"] for m in mounts if m["Destination"] not in spared]
    watched += container["HostConfig"].get("Tmpfs") or ()
    if path := await rt._changed_mount(spared=spared, watched=watched):
        if path in (rt._image.config.get("Volumes") or ()):
            what, remedy = "its image declares as a VOLUME", "use an image without that VOLUME"
        else:
            what, remedy = "is a tmpfs or a volume", "remove them first"
        raise Unsupported(
            f"Sandbox {rt.name} has changed {printable(path)}, which {what}, and "
            f"{rt._engine.endpoint.product} leaves those out of a snapshot. "
            f"Keep those files elsewhere, or {remedy}."
        )


async def _check_engine_sees_writes(rt: ContainerSandbox) -> None:
    """A runtime with its own kernel may keep writes to itself, as gVisor does by default."""
    folders, name = ("/", rt.workdir, "/var/tmp", "/tmp"), f".anyruntime-{os.urandom(8).hex()}"
    mark = await rt._ask_for_path("mark", folders=folders, name=name)
    if mark is None or not mark.endswith(f"/{name}"):
        raise Unsupported(
            f"Sandbox {rt.name} cannot write to its root file system, so there is no way to show "
            f"that a snapshot under {rt._oci_runtime} would hold its files. Give it a `workdir` "
            "there that it can write to."
        )
    try:
        request = rt._engine.request("HEAD", f"/containers/{rt.id}/archive", {"path": mark})
        if await unless_status(404, request):
            return
        raise MachineLacks(
            f"The runtime {rt._oci_runtime} hides a container's writes from the engine, so a "
            "snapshot would hold none of them. For gVisor, register a runtime whose `runtimeArgs` "
            "have --overlay2=none, and name it in `oci_runtime`.",
            "oci_runtime",
        )
    finally:
        await rt._ask_for_path("unmark", path=mark)


async def _commit(rt: ContainerSandbox, container: dict[str, Any], pause: bool) -> _SnapshotImage:
    tag, running, seconds = os.urandom(8).hex(), container["Config"], rt.config.build_timeout
    image = _SnapshotImage(rt._engine, f"{SNAPSHOT_REPOSITORY}:{tag}")
    config, more = rt._container.commit_request(_config(rt, running, image.name), running)
    query: dict[str, Any] = {"container": rt.id, "repo": SNAPSHOT_REPOSITORY, "tag": tag, **more}
    query["pause"] = int(pause)
    async with on_failure(image.remove):
        await image.create(lambda: rt._engine.post("/commit", config, timeout=seconds, **query))
    return image


def _config(rt: ContainerSandbox, running: dict[str, Any], name: str) -> dict[str, Any]:
    """The engine fills in what is missing or empty from the container, which is the guest's."""
    own = rt._image.config
    labels = {**dict.fromkeys(running["Labels"], ""), **(own.get("Labels") or {})}
    # No commit can take a WORKDIR away again, so a label says that this one is not the image's.
    gains_workdir = running["WorkingDir"] and not own.get("WorkingDir")
    if gains_workdir:
        labels[NO_WORKDIR_LABEL] = "true"
    started_as_another = rt.config.user and not rt.config._can_switch_users()
    return {
        **own,
        "Entrypoint": own.get("Entrypoint") or [],
        "User": own.get("User") or ("0" if started_as_another else ""),
        "WorkingDir": "/" if gains_workdir else own.get("WorkingDir") or "",
        "StopSignal": own.get("StopSignal") or "SIGTERM",
        "Labels": {**labels, _ID_LABEL: name, _SOURCE_LABEL: rt.name},
    }


async def image_of(engine: Engine, name: str, platform: str | None) -> Image:
    image = await find_image(engine, name) if SNAPSHOT_ID.fullmatch(name) else None
    if image is None:
        raise StartFailed(
            f"This {engine.endpoint.product} engine has no snapshot {printable(name, 100)!r}. "
            "See `runtime snapshots ls`; the name of an image goes in `image`."
        )
    if platform and image.platform and platform.split("/")[1] != image.platform.split("/")[1]:
        raise StartFailed(
            f"The snapshot {name} is for {image.platform}, not {platform}. Change `platform`."
        )
    if image.config.get("Entrypoint") == [""]:  # Podman is told in this way that there is none.
        del image.config["Entrypoint"]
    unset = image.config.get("Env") or ()  # An entry with no "=" takes a variable away.
    return replace(image, env={key: text for key, text in image.env.items() if key not in unset})


async def list_ours(engine: Engine, provider: Provider) -> list[Snapshot]:
    return [
        Snapshot(provider, id=name, created=found["Created"], source=found["Labels"][_SOURCE_LABEL])
        for found in await engine.get("/images/json", filters={"label": [_ID_LABEL]})
        # An image that was built on a snapshot has its labels too.
        if (name := found["Labels"][_ID_LABEL]) in map(short_name, found["RepoTags"] or ())
    ]


async def remove(engine: Engine, name: str) -> None:
    check_snapshot_id(name)
    image = _SnapshotImage(engine, name)
    await Container.finish_removals(engine.endpoint)
    try:
        await retrying(_is_in_use, seconds=_REMOVAL_TIME, pause=0.05, longest=0.25)(image.delete)
    except RemovalFailed as error:
        if not _is_in_use(error):
            raise
        if not (name in _temporary and await image.is_held()):
            raise SandboxError(
                f"The snapshot {name} is in use ({error.__cause__}). "
                "Stop its sandboxes, and try again."
            ) from None
        image.own()
        image.hand_over()  # It goes once the last of them has ended, whenever this process does.
    _temporary.discard(name)
    image.disown()


def _is_in_use(failure: BaseException) -> bool:
    return isinstance(error := failure.__cause__, EngineError) and error.status == _CONFLICT
