"""Create one container, set its network, explain a failed start or an exit, and remove it."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from .._channel.link import Link
from .._channel.runtime import GuestExit
from .._core.errors import RemovalFailed
from .._core.events import log
from .._core.owner import NAME_LABEL, PROJECT_LABEL, owner_labels
from .._core.tasks import gather_all
from .._kit.resources import OwnedResource
from .._linux.memory import is_used_up
from .attach import AttachLink
from .client import (
    Engine,
    EngineError,
    EngineUnreachable,
    is_gateway_error,
    messages,
    repeated_on_gateway_errors,
)
from .images import parse_env
from .init_process import dies_within, find_init
from .mounted_socket import MountedSocket, SwitchingLink
from .networks import EngineNetwork, shared_network

# The engine may take this long to report an exit that the stream has shown already.
EXIT_NEWS_WAIT = 10.0
# The events of a removed container are sent at once, but a busy engine may have forgotten them.
_PAST_EVENTS_WAIT = 3.0
_LATE_EVENTS_WAIT = 0.3
# Mostly the kernel kills one process and the container lives on, so only an exit right after
# counts. Under gVisor it kills the sandbox's kernel, whose end is slow to be reported.
_OOM_CAUSES_EXIT_WITHIN = 2.0
_OOM_CAUSES_GVISORS_EXIT_WITHIN = 120.0
# A guest exits as soon as its stream ends, unless it is paused or starved. Then it is killed.
_GVISORS_OWN_EXIT_WAIT = 5.0
# A guest that has not exited by then is paused, stuck or hostile, so the engine must kill it.
_OWN_EXIT_WAIT = 0.25
# The engine says at once that it has no such container.
_GONE_ANSWER_WAIT = 3.0
_KILLED = 137
# Unless the engine has seen it first, the kernel calls an unmapped id an invalid argument.
_UNMAPPED_ID = re.compile(
    r"to unmapped |doesn't map [UG]ID"
    r"|\b(set(res)?[ug]id|setgroups|setup user: chown)\b[^:]*: invalid argument",
    re.IGNORECASE,
)
# gVisor is a Go program, and Go exits with this when it cannot start a thread.
_GO_PANIC = 2
# gVisor takes some dozens of threads before the first command runs.
_FEW_PIDS = 100


class EngineResource(OwnedResource):
    """This is anything on an engine that must not outlive this process."""

    def __init__(self, engine: Engine, name: str, timeout: float = 60.0) -> None:
        super().__init__(name, timeout=timeout, location=engine.endpoint)
        self._engine = engine

    def _was_refused(self, error: Exception) -> bool:
        if isinstance(error, EngineUnreachable):
            return not error.sent
        return isinstance(error, EngineError) and not is_gateway_error(error)

    def _is_transient(self, error: Exception) -> bool:
        return is_gateway_error(error)

    async def _is_running(self) -> bool:
        """A sandbox's network has the name of its container."""
        found = await self._engine.get(f"/containers/{self.name}/json", timeout=self.patience)
        return bool(found and found["State"]["Running"])

    async def remove_orphan(self) -> None:
        self._engine.timeout = self.patience
        await super().remove_orphan()


class Container(EngineResource):
    kind = "container"

    is_on_gvisor = has_route = False
    network: EngineNetwork | None = None
    """This network gives it its route. Unless one is set, it is the one that all share."""
    socket: MountedSocket | None = None
    """If one is set, it is mounted, and the guest is asked to dial it."""
    _link: Link | None = None
    _init: int | None = None

    def __init__(self, engine: Engine, name: str, timeout: float, id: str = "") -> None:
        super().__init__(engine, name, timeout)
        self.id = id

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_link": None, "socket": None}

    async def create_from(self, spec: dict[str, Any]) -> list[str]:
        """Create it, with a route if `has_route` is set, and return the engine's warnings."""
        if self.has_route:
            self.network = self.network or await shared_network(self._engine, self.timeout)
        settings: dict[str, Any] = {"NetworkMode": self.network.id if self.network else "none"}
        if self.socket:
            settings["Mounts"] = [*spec["HostConfig"]["Mounts"], self._socket_mount(self.socket)]
        body = {
            **spec,
            "Labels": {**spec.get("Labels", {}), **owner_labels(self.name)},
            "HostConfig": {**spec["HostConfig"], **settings},
        }
        platform = body.pop("Platform", "")
        # It is safe to repeat, as the engine gives a name to one container only.
        create = repeated_on_gateway_errors(self.create)
        return await create(partial(self._post_create, body, platform))

    async def adopt(self, inspected: dict[str, Any]) -> None:
        """Stand for a container that another harness has made."""
        joined = inspected["NetworkSettings"]["Networks"] or {}
        self.has_route = bool(joined.keys() - {"none"})
        if "none" not in joined:
            self.network = self.network or await shared_network(self._engine, self.timeout)

    def resources(self) -> list[OwnedResource]:
        """Return all that must last as long as the container."""
        return [self]

    def _socket_mount(self, socket: MountedSocket) -> dict[str, Any]:
        return socket.mount()

    async def _post_create(self, body: dict[str, Any], platform: str) -> list[str]:
        query = {"name": self.name, "platform": platform}
        try:
            created = await self._post("/containers/create", body, **query)
        except EngineError as error:
            # The name is ours alone, so a container that has it comes from an earlier try.
            created = None
            if error.status == 409:
                with suppress(EngineError, EngineUnreachable):  # The 409 keeps it in doubt.
                    created = await self._engine.get(f"/containers/{self.name}/json")
            if not created:
                raise
        self.id = created["Id"]
        return created.get("Warnings") or []

    async def _post(self, path: str, body: object = None, **query: Any) -> Any:
        return await self._engine.post(path, body, timeout=self.timeout, repeatable=True, **query)

    async def attach(self) -> Link:
        path = f"/containers/{self.id}/attach"
        streams = await self._engine.upgrade(path, stream=1, stdin=1, stdout=1, stderr=1)
        link = AttachLink(streams)
        self._link = SwitchingLink(link, self.socket) if self.socket else link
        return self._link

    @repeated_on_gateway_errors
    async def start(self) -> None:
        await self.create(partial(self._post, f"/containers/{self.id}/start"))

    async def start_guest(
        self, boot: Callable[[Link], Awaitable[object]], shares_kernel: bool
    ) -> Link:
        """Start it, and return its stdin and stdout once `boot` has finished with them."""
        link = await self.attach()
        # Joining the network takes as long as the guest's start, so the two are made to overlap.
        # A kernel of the container's own sees only the interfaces that are there at its start.
        late_network = self.network if shares_kernel else None
        if late_network:
            await late_network.set_joined(self.id, False)
        await self.start()
        steps = [boot(link), *([late_network.set_joined(self.id, True)] if late_network else [])]
        await gather_all(steps)  # The guest's failure comes first, as it is the cause.
        return link

    async def settle_on_socket(self) -> bool:
        """Return whether the guest, which is up, has dialled the socket."""
        link = self._link
        if not isinstance(link, SwitchingLink) or link.peer is None:
            return False
        link.close_unused()
        with suppress(EngineError):
            if found := await self._engine.get(f"/containers/{self.id}/json"):
                self._init = find_init(link.peer, found["State"]["Pid"])
        return True

    async def set_route(self, is_open: bool) -> None:
        """Connect the container to its network, or disconnect it."""
        if self.network is None:
            self.network = await shared_network(self._engine, self.timeout)
            await replace(self.network, name="none", id="none").set_joined(self.id, False)
        await self.network.set_joined(self.id, is_open)
        self.has_route = is_open

    def commit_request(
        self, config: dict[str, Any], running: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, str]]:
        """Return the body and the query that give a snapshot `config`, not the running one.

        A variable of the container's own may hold a secret. Its name alone unsets it.
        """
        own = config.get("Env") or []
        added = sorted(parse_env(running["Env"]).keys() - parse_env(own).keys())
        return {**config, "Env": [*own, *added]}, {}

    async def stop(self) -> None:
        """Like `remove`, but it returns once every process is dead, where that can be known."""
        await self._hang_up()
        if self._init and self.is_owned and await dies_within(_OWN_EXIT_WAIT, self._init):
            await self.remove_in_background()
        else:
            await self.remove()

    async def _hang_up(self) -> None:
        if self._link:
            self._link.close()
        if self.socket:
            try:
                await self.socket.remove()
            except RemovalFailed as error:  # It must not keep the container alive.
                log.warning("%s", error)

    async def remove(self, *, grace: float | None = None) -> None:
        await self._hang_up()
        if self.is_on_gvisor and self.is_owned:
            # A kill that meets gVisor's own exit can hold up the removal for minutes. gVisor leaves
            # a host process behind for each of its own that ran at one time, and during a kill,
            # containerd's shim takes a second to reap each of them past the 32nd.
            await wait_for_exit(self._engine, self.id, _GVISORS_OWN_EXIT_WAIT)
        await super().remove(grace=grace or self._engine.timeout)

    async def _delete(self) -> bool:
        delete = partial(self._engine.delete, timeout=self.timeout, force=1, v=1)
        if self.id:
            await delete(f"/containers/{self.id}")
            return True
        # Engine 20.10 lists a container that it is still making, but cannot yet find it by its id.
        listed = await list_ours(self._engine, f"{NAME_LABEL}={self.name}")
        return any([await delete(f"/containers/{found['Id']}") for found in listed])

    def _was_refused(self, error: Exception) -> bool:
        """A name that is taken shows that an earlier try is still at work in the engine."""
        is_taken = isinstance(error, EngineError) and error.status == 409
        return not is_taken and super()._was_refused(error)

    def _is_transient(self, error: Exception) -> bool:
        """The engine says 409 during its own removal, and gives up on a kill that takes 10 s."""
        is_still_going = isinstance(error, EngineError) and (
            error.status == 409 or "could not kill" in str(error).lower()
        )
        return is_still_going or super()._is_transient(error)

    async def inspect_exit(self) -> GuestExit:
        """A removed container cannot be inspected, so this reads the engine's recent events."""
        events: dict[str, dict[str, Any]] = {}
        try:
            exists = await self._engine.get(f"/containers/{self.id}/json") is not None
            await self._collect_events(events, EXIT_NEWS_WAIT if exists else _PAST_EVENTS_WAIT)
        except (EngineError, EngineUnreachable):
            product = self._engine.endpoint.product
            return GuestExit(confirmed=False, cause=f"the {product} engine does not answer")
        if "die" not in events:
            cause = "its stream was cut" if exists else "its container was removed"
            return GuestExit(confirmed=not exists, cause=cause)
        if "kill" in events:
            return GuestExit(cause="its container was stopped, restarted or removed from outside")
        died, code = events["die"]["timeNano"], _exit_code(events["die"])
        oom_gap = (died - events.get("oom", {}).get("timeNano", 0)) / 1e9
        window = _OOM_CAUSES_GVISORS_EXIT_WITHIN if self.is_on_gvisor else _OOM_CAUSES_EXIT_WITHIN
        return GuestExit(exit_code=code, out_of_memory=code == _KILLED and oom_gap < window)

    async def _collect_events(self, events: dict[str, dict[str, Any]], wait: float) -> None:
        query = {"since": 1, "filters": {"container": [self.id], "type": ["container"]}}
        with suppress(TimeoutError):
            async with (
                asyncio.timeout(wait) as deadline,
                self._engine.exchange("GET", "/events", query) as response,
            ):
                async for event in messages(response):
                    if event["Action"] == "oom" or "die" not in events:
                        events[event["Action"]] = event
                    if event["Action"] == "die":
                        if "kill" in events or _exit_code(event) != _KILLED:
                            return
                        # The news of an out-of-memory kill may come after that of the exit.
                        is_likely = self.is_on_gvisor and "oom" not in events
                        late = _PAST_EVENTS_WAIT if is_likely else _LATE_EVENTS_WAIT
                        deadline.reschedule(asyncio.get_running_loop().time() + late)


def _exit_code(died: dict[str, Any]) -> int:
    return int(died["Actor"]["Attributes"].get("exitCode", -1))


async def wait_for_exit(engine: Engine, container: str, timeout: float) -> None:
    """Return once the container has exited, the time is up or the engine has failed."""
    with suppress(EngineError, EngineUnreachable):
        await engine.post(f"/containers/{container}/wait", timeout=timeout, repeatable=True)


def exit_of(inspected: Mapping[str, Any] | None) -> GuestExit:
    """Say how a container ended. The end of one that still runs is not `confirmed`."""
    if inspected is None:
        return GuestExit(cause="its container was removed")
    if (state := inspected["State"])["Running"]:
        return GuestExit(confirmed=False, cause="its stream was cut")
    code, host = state["ExitCode"], inspected["HostConfig"]
    if state["OOMKilled"] and code == _KILLED:  # The flag alone may be about any of its processes.
        return GuestExit(exit_code=code, out_of_memory=True)
    return GuestExit(
        exit_code=code, cause=exit_cause(code, host.get("Runtime"), host.get("PidsLimit"))
    )


async def list_ours(engine: Engine, label: str = NAME_LABEL) -> list[dict[str, Any]]:
    listed = await engine.get("/containers/json", all=1, filters={"label": [label]})
    # An image committed from a sandbox passes its labels on to other tools' containers.
    ours = [found for found in listed if f"/{found['Labels'].get(NAME_LABEL)}" in found["Names"]]
    return [found for found in ours if not await _is_only_listed(engine, found)]


async def _is_only_listed(engine: Engine, found: dict[str, Any]) -> bool:
    """A busy engine lists a container for some milliseconds after it has confirmed the removal."""
    if found["State"] in ("dead", "removing"):
        with suppress(EngineError, EngineUnreachable):  # A stuck removal holds up its inspection.
            path = f"/containers/{found['Id']}/json"
            return await engine.get(path, timeout=_GONE_ANSWER_WAIT) is None
    return False


def project_of(listed: dict[str, Any]) -> str | None:
    """Return the Compose project of one of our containers, unless the label is its image's."""
    project = listed["Labels"].get(PROJECT_LABEL)
    return project if project and listed["Labels"][NAME_LABEL].startswith(f"{project}-") else None


async def memory_is_full(engine: Engine, container: str) -> bool:
    """Return whether the container's memory is used up, which can stall its guest for long.

    The kernel drops the programs' own code from its cache before it kills any of them.
    """
    try:
        stats = await engine.get(f"/containers/{container}/stats", stream=0, **{"one-shot": 1})
    except (EngineError, EngineUnreachable):  # One that has exited may have no body.
        return False
    return is_used_up((stats or {}).get("memory_stats") or {})


def shares_kernel(runtime: str | None) -> bool:
    """Return whether the runtime's containers are known to run on the host's kernel."""
    return runtime in ("runc", "crun")


def exit_cause(code: int, runtime: str | None, pids_limit: int | None) -> str:
    cause = f"its container exited with code {code}"
    if code == _GO_PANIC and (pids_limit or 0) > 0 and not shares_kernel(runtime):
        cause += (
            f", as gVisor does on reaching `pids_limit` ({pids_limit}). gVisor's own threads count "
            "towards that limit, so raise it"
        )
    return cause


def start_hint(runtime: str | None, pids_limit: int | None) -> str | None:
    """Say what else may have failed a start, as gVisor's own errors point elsewhere."""
    if pids_limit and pids_limit < _FEW_PIDS and not shares_kernel(runtime):
        return (
            f"If {runtime} is gVisor, first raise `pids_limit` ({pids_limit}) to {_FEW_PIDS} or "
            "more, as its own threads count towards that limit."
        )
    return None


def blames_id_mapping(message: str) -> bool:
    """Return whether a start failed as the container's user is not mapped in its namespace."""
    return bool(_UNMAPPED_ID.search(message))
