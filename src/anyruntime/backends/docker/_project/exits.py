"""A project's ways out. Each of its outward networks has a twin that leads to the world.

The shared network would not do: a service's hostname would resolve there, for every sandbox.
"""

from __future__ import annotations

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from ...._core.errors import StartFailed
from ...._core.tasks import gather_or_cancel
from .._engine import Engine, EngineError
from .._network import EngineNetwork, bridge_options, taken_subnets
from .plan import Plan

_ATTEMPTS = 5


class Exits:
    def __init__(self, engine: Engine, plan: Plan, timeout: float) -> None:
        self._engine, self._plan, self._timeout = engine, plan, timeout
        self._twins: dict[str, EngineNetwork] = {}

    async def create(self) -> None:
        """Only a project that is opened takes the subnets."""
        for key in self._plan.outward_networks:
            if key not in self._twins:
                self._twins[key] = await self._create(f"{self._plan.name}-out_{key}")

    @property
    def twins(self) -> list[EngineNetwork]:
        return [*self._twins.values()]

    @asynccontextmanager
    async def spare(self) -> AsyncIterator[EngineNetwork]:
        """A network like another project's twin. If it is left, it goes with this project."""
        network = await self._create(f"{self._plan.name}-{os.urandom(4).hex()}")
        yield network
        with suppress(EngineError):
            await self._engine.call("DELETE", f"/networks/{network.id}", timeout=self._timeout)

    async def _create(self, name: str) -> EngineNetwork:
        engine, plan = self._engine, self._plan
        body = {
            "Name": name,
            "CheckDuplicate": True,
            "Labels": plan.labels({}, plan.name),
            "Options": await bridge_options(engine),
        }
        for _ in range(_ATTEMPTS):
            subnet = next(plan.free_subnets(await taken_subnets(engine)))
            body["IPAM"] = {"Config": [{"Subnet": subnet}]}
            try:
                made = await engine.call("POST", "/networks/create", body, timeout=self._timeout)
            except EngineError as error:
                if "overlap" not in str(error):  # Otherwise another harness was first.
                    raise
            else:
                return EngineNetwork(engine, name, made["Id"], self._timeout)
        raise StartFailed(f"Others took every subnet that was chosen for {name}. Start again.")

    async def set_open(self, is_open: bool) -> None:
        plan = self._plan
        await gather_or_cancel(
            (twin.add if is_open else twin.remove)(plan.container_name(name))
            for key, twin in self._twins.items()
            for name, service in plan.services.items()
            if key in service.get("networks", ())
        )
