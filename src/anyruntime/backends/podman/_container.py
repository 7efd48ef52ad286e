"""A container with a network of its own, which is made before it and removed after it."""

from __future__ import annotations

import asyncio
import logging
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import tenacity

from ..._channel.runtime import GuestExit
from ..._core.watchdog import watchdog
from ..docker._container import EXIT_NEWS_WAIT, KILLED, Container
from ..docker._engine import EngineError, EngineUnreachable
from ._network import create_network, remove_network, remove_orphan
from ._tmpfs import tmpfs_as_on_docker

_log = logging.getLogger("anyruntime")

# Podman may answer with an error about a container that it is removing just then.
_despite_a_removal = tenacity.retry(
    retry=tenacity.retry_if_exception_type(EngineError),
    stop=tenacity.stop_after_attempt(5),
    wait=tenacity.wait_fixed(0.2),
    reraise=True,
)


class PodmanContainer(Container):
    _may_have_network = False
    _network_in_doubt = False

    async def create(self, spec: dict[str, Any]) -> None:
        await self._despite_cancellation(self._create_network())
        settings = {
            **spec["HostConfig"],
            # Even with no route, as a container that is created with no network can never join one.
            "NetworkMode": self._name,
            # Podman has no event for running out of memory: only the container itself can tell.
            "AutoRemove": False,
        }
        settings["Tmpfs"] = tmpfs_as_on_docker(settings)
        # That variable is Podman's own, and a snapshot would pass it on to commands.
        await super().create({**spec, "HostConfig": settings, "UnsetEnv": ["container"]})

    async def _create_network(self) -> None:
        self._watch_network(in_doubt=True)
        try:
            await create_network(self._engine, self._name, self._timeout)
        except EngineError:
            self._watch_network(in_doubt=False)
            raise
        except EngineUnreachable as error:
            self._watch_network(in_doubt=error.sent)
            raise
        self._watch_network(in_doubt=False)

    def _watch_network(self, in_doubt: bool) -> None:
        at, name = asdict(self._engine.endpoint), self._name
        watchdog.watch(f"{name}/network", remove_orphan, at=at, name=name, in_doubt=in_doubt)
        self._may_have_network, self._network_in_doubt = True, in_doubt

    async def inspect_exit(self) -> GuestExit:
        try:
            with suppress(TimeoutError, EngineError):
                async with (
                    asyncio.timeout(EXIT_NEWS_WAIT),
                    self._engine.exchange("POST", f"/containers/{self.id}/wait", {}) as response,
                ):
                    await response.body()
            found = await _despite_a_removal(self._engine.get)(f"/containers/{self.id}/json")
        except (EngineError, EngineUnreachable):
            return GuestExit(confirmed=False, cause="the Podman engine does not answer")
        if found is None:
            return GuestExit(cause="its container was removed")
        if found["State"]["Running"]:
            return GuestExit(confirmed=False, cause="its stream was cut")
        code = found["State"]["ExitCode"]
        was_oom_killed = code == KILLED and found["State"]["OOMKilled"]
        return GuestExit(exit_code=code, out_of_memory=was_oom_killed)

    async def remove(self) -> None:
        await super().remove()
        if self.id or not self._may_have_network:  # What is left is the watchdog's.
            return
        try:
            was_there = await remove_network(self._engine, self._name, self._timeout)
        except (EngineError, EngineUnreachable) as error:
            _log.warning("The removal of network %s is not confirmed: %s", self._name, error)
            return
        if was_there or not self._network_in_doubt:
            self._may_have_network = False
            watchdog.forget(f"{self._name}/network")
