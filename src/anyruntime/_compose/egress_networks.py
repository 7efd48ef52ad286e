"""Give a project egress. Each network that is not internal gets a second, with a route out.

The shared network would not do: a service's hostname would resolve there, for every sandbox.
"""

from __future__ import annotations

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from .._core.errors import StartFailed
from .._core.programs import ProgramFailed
from .._core.retries import retrying
from .._core.tasks import gather_or_cancel
from .._engine.client import Engine, EngineError
from .._engine.networks import EngineNetwork, bridge_options, taken_subnets
from .plan import Plan


def is_overlap(error: BaseException) -> bool:
    """Return whether the engine, or Compose on its behalf, says that a subnet is taken."""
    return isinstance(error, EngineError | ProgramFailed) and "overlap" in str(error)


# Another harness may take a subnet between our look at those in use and our request.
repeated_on_overlaps = retrying(is_overlap, attempts=5).wraps


class EgressNetworks:
    def __init__(self, engine: Engine, plan: Plan, timeout: float) -> None:
        self._engine, self._plan, self._timeout = engine, plan, timeout
        self.made: dict[str, EngineNetwork] = {}
        """This holds the egress network of each outward network, by the latter's key."""

    async def create(self) -> None:
        """Create those that are missing. This waits for an open policy, as each takes a subnet."""
        for key in self._plan.outward_networks:
            if key not in self.made:
                self.made[key] = await self._create(f"{self._plan.name}-out_{key}")

    @asynccontextmanager
    async def spare(self) -> AsyncIterator[EngineNetwork]:
        """Yield a network like another project's. If it is left, it goes with this project."""
        network = await self._create(f"{self._plan.name}-{os.urandom(4).hex()}")
        yield network
        with suppress(EngineError):
            await self._engine.delete(f"/networks/{network.id}", timeout=self._timeout)

    async def _create(self, name: str) -> EngineNetwork:
        try:
            return await self._create_on_free_subnet(name)
        except EngineError as error:
            if not is_overlap(error):
                raise
        raise StartFailed(f"Others took every subnet that was chosen for {name}. Start again.")

    @repeated_on_overlaps
    async def _create_on_free_subnet(self, name: str) -> EngineNetwork:
        engine, plan = self._engine, self._plan
        body = {
            "Name": name,
            "CheckDuplicate": True,
            "Labels": plan.labels({}, plan.name),
            "Options": await bridge_options(engine),
            "IPAM": {"Config": [{"Subnet": next(plan.free_subnets(await taken_subnets(engine)))}]},
        }
        made = await engine.post("/networks/create", body, timeout=self._timeout)
        return EngineNetwork(engine, name, made["Id"], self._timeout)

    async def set_open(self, is_open: bool) -> None:
        plan = self._plan
        await gather_or_cancel(
            network.set_joined(plan.container_name(name), is_open)
            for key, network in self.made.items()
            for name, service in plan.services.items()
            if key in service.get("networks", ())
        )
