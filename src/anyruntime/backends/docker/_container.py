"""One container's life, with no moment at which it can leak."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import tenacity

from ..._channel.runtime import GuestExit
from ..._core.errors import SandboxError, lacks_descriptors
from ..._core.owner import NAME_LABEL, PROJECT_LABEL, owner_labels
from ..._core.tasks import cancel_all, mark_retrieved
from ..._core.watchdog import watchdog
from ._attach import AttachLink
from ._endpoint import Endpoint
from ._engine import (
    Engine,
    EngineError,
    EngineUnreachable,
    is_gateway_error,
    repeated_on_gateway_errors,
)

_log = logging.getLogger("anyruntime")

WATCHDOG_PATIENCE = 60.0
# How long the engine may take to report an exit that the stream has shown already.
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
KILLED = 137


class Container:
    def __init__(self, engine: Engine, name: str, timeout: float) -> None:
        self._engine, self._name, self._timeout = engine, name, timeout
        self.id: str | None = None
        self.is_on_gvisor = False
        self.warnings: list[str] = []
        """What the engine said as it created the container."""
        self._link: AttachLink | None = None
        self._change: asyncio.Task[Any] | None = None
        # Whether the engine may have made a container whose id we never heard.
        self._in_doubt = False

    async def create(self, spec: dict[str, Any]) -> None:
        labels = {**spec.get("Labels", {}), **owner_labels(self._name)}
        await self._despite_cancellation(self._create({**spec, "Labels": labels}))

    @repeated_on_gateway_errors
    async def _create(self, spec: dict[str, Any]) -> None:
        """Safe to repeat, as the engine gives a name to one container only."""
        is_repeat, self._in_doubt = self._in_doubt, True
        try:
            self._watch()
        except OSError:
            self._in_doubt = is_repeat
            raise
        body = dict(spec)
        query = {"name": self._name, "platform": body.pop("Platform", "")}
        try:
            created = await self._engine.call(
                "POST", "/containers/create", body, timeout=self._timeout, **query
            )
        except EngineError as error:
            self._in_doubt = is_repeat or is_gateway_error(error)
            is_taken = is_repeat and error.status == 409
            created = is_taken and await self._engine.get(f"/containers/{self._name}/json")
            if not created:
                raise
        except EngineUnreachable as error:
            self._in_doubt = is_repeat or error.sent
            raise
        self.id, self._in_doubt = created["Id"], False
        self.warnings = created.get("Warnings") or []
        self._watch()

    def _watch(self) -> None:
        endpoint = asdict(self._engine.endpoint)
        watchdog.watch(
            self._name, remove_orphan, at=endpoint, name=self._name, in_doubt=self._in_doubt
        )

    async def attach(self) -> AttachLink:
        path = f"/containers/{self.id}/attach"
        upgraded = await self._engine.upgrade(path, stream=1, stdin=1, stdout=1, stderr=1)
        self._link = AttachLink(*upgraded)
        return self._link

    @repeated_on_gateway_errors
    async def start(self) -> None:
        await self._despite_cancellation(
            self._engine.call("POST", f"/containers/{self.id}/start", timeout=self._timeout)
        )

    async def _despite_cancellation(self, request: Coroutine[Any, Any, Any]) -> None:
        """The engine finishes a request whether or not we wait, so `remove` must come after."""
        self._change = asyncio.create_task(request)
        self._change.add_done_callback(mark_retrieved)
        await asyncio.wait([self._change])
        self._change.result()

    async def remove(self) -> None:
        """If the engine does not confirm it, the watchdog tries again when this process ends."""
        if self._change and not self._change.done():
            await asyncio.wait([self._change], timeout=self._engine.timeout)
            await cancel_all([self._change])
        if self._link:
            self._link.close()
        if self.id and self.is_on_gvisor:
            await self._wait_for_own_exit()
        try:
            if self.id:
                await remove_container(self._engine, self.id, self._timeout)
            elif self._in_doubt and not await _remove_by_label(self._engine, self._name):
                return
        except (EngineError, EngineUnreachable) as error:
            _log.warning("The removal of container %s is not confirmed: %s", self._name, error)
            return
        self.id, self._in_doubt = None, False
        watchdog.forget(self._name)

    async def _wait_for_own_exit(self) -> None:
        """A kill that meets gVisor's own exit can hold up the removal for minutes.

        gVisor leaves a host process behind for each of its own that ran at one time. While a kill
        is under way, containerd's shim takes a second to reap each of them past the 32nd.
        """
        with suppress(EngineError, EngineUnreachable):
            path = f"/containers/{self.id}/wait"
            await self._engine.call("POST", path, timeout=_GVISORS_OWN_EXIT_WAIT)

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
        return GuestExit(exit_code=code, out_of_memory=code == KILLED and oom_gap < window)

    async def _collect_events(self, events: dict[str, dict[str, Any]], wait: float) -> None:
        query = {"since": 1, "filters": {"container": [self.id], "type": ["container"]}}
        with suppress(TimeoutError):
            async with (
                asyncio.timeout(wait) as deadline,
                self._engine.exchange("GET", "/events", query) as response,
            ):
                async for event in response.messages():
                    if event["Action"] == "oom" or "die" not in events:
                        events[event["Action"]] = event
                    if event["Action"] == "die":
                        if "kill" in events or _exit_code(event) != KILLED:
                            return
                        # The news of an out-of-memory kill may come after that of the exit.
                        is_likely = self.is_on_gvisor and "oom" not in events
                        late = _PAST_EVENTS_WAIT if is_likely else _LATE_EVENTS_WAIT
                        deadline.reschedule(asyncio.get_running_loop().time() + late)


def _exit_code(died: dict[str, Any]) -> int:
    return int(died["Actor"]["Attributes"].get("exitCode", -1))


def _is_still_going(error: BaseException) -> bool:
    """The engine says 409 during its own removal, and gives up on a kill that takes over 10 s."""
    return isinstance(error, EngineError) and (
        error.status == 409 or "could not kill" in str(error).lower()
    )


async def remove_container(engine: Engine, container: str, timeout: float) -> None:
    """Return once it is gone.

    A descriptor comes free once the sandbox's stream has closed, or another request has ended.
    """
    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(
            lambda error: (
                _is_still_going(error) or is_gateway_error(error) or lacks_descriptors(error)
            )
        ),
        wait=tenacity.wait_exponential(multiplier=0.005, exp_base=1.3, max=0.5),
        stop=tenacity.stop_after_delay(timeout),
        reraise=True,
    )
    try:
        await retrying(
            engine.call, "DELETE", f"/containers/{container}", timeout=timeout, force=1, v=1
        )
    except EngineError as error:
        if error.status != 404:
            raise


async def list_ours(engine: Engine, label: str = NAME_LABEL) -> list[dict[str, Any]]:
    listed = await engine.get("/containers/json", all=1, filters={"label": [label]})
    # An image committed from a sandbox passes its labels on to other tools' containers.
    return [found for found in listed if f"/{found['Labels'].get(NAME_LABEL)}" in found["Names"]]


def project_of(listed: dict[str, Any]) -> str | None:
    """The Compose project of one of our containers, unless the label came with its image."""
    project = listed["Labels"].get(PROJECT_LABEL)
    return project if project and listed["Labels"][NAME_LABEL].startswith(f"{project}-") else None


async def _remove_by_label(engine: Engine, name: str) -> bool:
    found = await list_ours(engine, f"{NAME_LABEL}={name}")
    for container in found:
        await remove_container(engine, container["Id"], engine.timeout)
    return bool(found)


async def remove_orphan(at: dict[str, Any], name: str, in_doubt: bool) -> None:
    """Run by the watchdog. A container in doubt may be on its way still."""

    async def attempt(engine: Engine) -> bool:
        return await _remove_by_label(engine, name) or not in_doubt

    await until_removed(at, attempt)


async def until_removed(at: dict[str, Any], attempt: Callable[[Engine], Awaitable[bool]]) -> None:
    """The watchdog's loop."""
    give_up_at = time.monotonic() + WATCHDOG_PATIENCE
    while time.monotonic() < give_up_at:
        with suppress(EngineError, SandboxError):
            if await attempt(await Engine.connect(Endpoint(**at), WATCHDOG_PATIENCE)):
                return
        await asyncio.sleep(0.25)
