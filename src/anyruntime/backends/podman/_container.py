"""A container with a network of its own, which is made before it and removed after it."""

from __future__ import annotations

import logging
from dataclasses import asdict
from typing import Any

from ..._core.watchdog import watchdog
from ..docker._container import Container
from ..docker._engine import EngineError, EngineUnreachable
from ._network import create_network, remove_network, remove_orphan

_log = logging.getLogger("anyruntime")


class PodmanContainer(Container):
    _may_have_network = False
    _network_in_doubt = False

    async def create(self, spec: dict[str, Any]) -> None:
        await self._despite_cancellation(self._create_network())
        # Even with no route, as a container that is created with no network can never join one.
        settings = {**spec["HostConfig"], "NetworkMode": self._name}
        await super().create({**spec, "HostConfig": settings})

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
