"""Start a Compose project, keep its network policy, and remove it.

For egress, each network that is not internal gets a second, with a route out. The shared network
would not do: a service's hostname would resolve there, for every sandbox.
"""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from .._channel.egress import Egress
from .._channel.runtime import RouteRequest, change_policy
from .._core.config import Network, NetworkPolicy
from .._core.errors import SandboxError, SandboxGone, StartFailed, UnsupportedOption
from .._core.events import progress
from .._core.programs import ProgramFailed
from .._core.retries import retrying
from .._core.runtime import Runtime
from .._core.tasks import gather_or_cancel
from .._engine.client import Engine, EngineError, EngineUnreachable, engine_errors
from .._engine.config import ContainerConfig
from .._engine.limits import check_service_limits, checked_info, forget_info, gives_cgroups
from .._engine.networks import EngineNetwork, bridge_options, default_bridge, taken_subnets
from .._engine.trials import (
    Testbed,
    check_dns_closes,
    keeps_reaching,
    require_isolation,
    throwaways,
)
from .._images.settings import configured_proxies
from .images import ServiceImages
from .model import read_model
from .plan import Plan
from .program import Driver, find_compose
from .resources import ProjectResources
from .service import Service, Shared
from .startup import Containers, bring_up, health_budget, inspect_services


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

    async def set_open(self, services: dict[str, Service], is_open: bool) -> None:
        await gather_or_cancel(
            network.set_joined(services[name].id, is_open)
            for key, network in self.made.items()
            for name, service in self._plan.services.items()
            if key in service.get("networks", ())
        )


@dataclass(frozen=True)
class EngineHost:
    """This describes the machine whose engine runs a project."""

    connect: Callable[[], Awaitable[Engine]]
    """It is called only once the files have passed, so a bad one costs nothing."""
    prepare: Callable[[dict[str, Any]], Awaitable[None]] | None = None
    """It may change the model, which it gets once the images are there and before any runs."""
    is_disposable: bool = False
    """A machine of the sandbox's own is disposable: the project goes with it, with no removal.
    It gets none of the harness's proxy settings, which may hold a password."""


class Project:
    """This runs the services of one Compose project. `owner` names it, and keeps its lifecycle."""

    _engine: Engine | None = None
    _resources: ProjectResources | None = None

    def __init__(self, owner: Runtime, config: ContainerConfig, host: EngineHost) -> None:
        self._owner, self._config, self._host = owner, config, host
        self._name, self._timeout = owner.name, config.start_timeout
        self._egress, self._has_route = Egress(owner.name, config.network), False
        self.services: dict[str, Service] = {}

    async def start(self) -> Service:
        """Return the main service. However this ends, `stop` must follow."""
        config = self._config
        assert config.compose
        program = await find_compose()
        model = await read_model(program, config.compose, self._name, self._timeout)
        self._plan = plan = Plan(model, self._name, config)
        with engine_errors(StartFailed, f"start sandbox {self._name}"):
            self._engine = engine = await self._host.connect()
            check_service_limits(plan.services, info := await checked_info(engine, config))
            proxies = {} if self._host.is_disposable else configured_proxies(engine.endpoint.host)
            is_open, variables = config.network == "open", config.compose.variables
            gives_proxies = is_open and bool(proxies)
            self._driver = Driver(program, engine.endpoint, self._name, variables, gives_proxies)
            self._egress_networks = EgressNetworks(engine, plan, self._timeout)
            images = ServiceImages(engine, self._driver, plan, config)
            if not is_open:
                self._check_covered()
            await images.prepare()
            self.testbed = Testbed(engine, images.images[plan.main], config)
            if not is_open:
                await self._check_can_close()
            containers = await self._create(engine)
            hostnames = (found["Config"]["Hostname"].lower() for found in containers.values())
            resolvable = [*plan.resolvable(), *filter(None, hostnames)]
            shared = Shared(
                self._owner,
                config,
                plan,
                engine,
                self._egress,
                proxies,
                resolvable,
                gives_cgroups(info),
            )
            for key, container in containers.items():
                self.services[key] = Service(shared, key, container, images.pythons[key])
                await self.services[key].start()
            if is_open:
                await self._move(is_open=True)
            await self._bring_up(engine, containers)
        await self.services[plan.main]._current_channel()
        return self.services[plan.main]

    async def _make(self, request: Callable[[], Awaitable[None]]) -> None:
        """Await a request that makes some of the project's containers, networks or volumes."""
        resources = self._resources

        async def send() -> None:
            began = time.monotonic()
            try:
                await request()
            # Compose makes containers side by side, and exits at the first that fails.
            except (ProgramFailed, EngineUnreachable, asyncio.CancelledError) as error:
                if resources and not is_overlap(error):  # Networks come before any container.
                    resources.expect_late_creates(time.monotonic() - began)
                raise

        await (resources.create(send) if resources else request())

    async def _create(self, engine: Engine) -> Containers:
        """Nothing runs yet, so that each service is under the policy from its first instruction."""
        if self._host.prepare:
            await self._host.prepare(self._plan.table)
        resources = ProjectResources(engine, self._name, self._timeout)
        if not self._host.is_disposable:
            resources.own()  # A create that fails may have made a part.
            self._resources = resources

        @repeated_on_overlaps
        async def create() -> None:
            self._plan.choose_subnets(await taken_subnets(engine))
            self._table = table = self._plan.with_proxy_variables()
            try:
                await self._make(partial(self._driver.run, table, "create", timeout=self._timeout))
            except ProgramFailed as error:
                if is_overlap(error):
                    await resources.delete()
                raise

        progress.info("Creating %d services", len(self._plan.services))
        try:
            await create()
        except ProgramFailed as error:
            advice = "Mend the file."
            if is_overlap(error):
                advice = "A fixed subnet allows one copy at a time: take it out of the file."
            raise StartFailed(f"Compose could not create the project: {error}. {advice}") from None
        return await inspect_services(engine, self._plan, engine.timeout)

    async def _bring_up(self, engine: Engine, created: Containers) -> None:
        allowed = self._timeout + sum(map(health_budget, created.values()))
        start = self._driver.run(self._table, "start")
        started = await bring_up(engine, self._plan, start, self._serve_entrypoints, allowed)
        for name, container in started.items():
            self.services[name]._started_at = container["State"]["StartedAt"]

    async def _serve_entrypoints(self, containers: Containers) -> None:
        """Under an egress list, a service's own program needs its proxy as soon as it runs."""
        running = (name for name in self._plan.outward if containers[name]["State"]["Running"])
        if isinstance(self._config.network, Network):  # A guest opens it as it starts.
            opening = (self.services[name]._current_channel() for name in running)
            await asyncio.gather(*opening, return_exceptions=True)

    def last_active(self) -> float:
        return max(service._last_active() for service in self.services.values())

    def end(self, why: SandboxGone) -> None:
        """Fail the calls in flight with this reason."""
        for service in self.services.values():
            service._end(why)

    async def stop(self) -> None:
        """Remove all that `start` made, however far it got."""
        self.end(self._owner._lifecycle.why_gone())
        await asyncio.gather(*(s._lifecycle.stop(quietly=True) for s in self.services.values()))
        await self._egress.close()
        try:
            if self._resources:
                await self._resources.remove()
        finally:
            if self._engine:
                await self._engine.close()
                if self._host.is_disposable:
                    forget_info(self._engine)

    # The methods below keep the network policy.

    async def set_network(self, policy: NetworkPolicy) -> None:
        await change_policy(self._owner, self._egress, self, self._set_route, policy)

    @asynccontextmanager
    async def changing(self, policy: NetworkPolicy) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            for service in self.services.values():
                with suppress(SandboxError):  # A service that has ended needs nothing.
                    await stack.enter_async_context(service._networking.changing(policy))
            yield

    async def adapt(self) -> None:
        """Under "none", a service that no call has used is not given a guest for this."""
        is_list = isinstance(self._egress.network, Network)
        services = (s for s in self.services.values() if is_list or s._connecting)
        await asyncio.gather(*(s._networking.adapt() for s in services), return_exceptions=True)

    def _check_covered(self) -> None:
        if self._plan.uncovered:
            raise UnsupportedOption(
                f"A network policy cannot be enforced on {', '.join(self._plan.uncovered)}, as the "
                "network is not the project's own. Remove its network_mode, driver or external.",
                "network",
            )

    async def _check_can_close(self) -> None:
        self._check_covered()
        if self._plan.table.get("networks"):
            await check_dns_closes(self.testbed)

    async def _set_route(self, request: RouteRequest) -> None:
        with engine_errors(SandboxError, f"change the network of {self._name}"):
            if not request.is_open:
                await self._check_can_close()
            if request.is_open != self._has_route:
                self._owner._lifecycle.check_running()
                await self._move(request.is_open)
                self._owner._lifecycle.check_running()

    async def _move(self, is_open: bool) -> None:
        if is_open:
            await self._make(self._prepare_egress_networks)
        await self._egress_networks.set_open(self.services, is_open)
        self._has_route = is_open

    async def _prepare_egress_networks(self) -> None:
        """Projects are on bridges of their own, so other firewall rules must keep them apart."""
        engine, networks = self.testbed.engine, self._egress_networks

        async def leaks() -> bool:
            ours = next(iter(networks.made.values()))
            async with networks.spare() as spare, throwaways(self.testbed, spare, ours) as pair:
                return await keeps_reaching(*pair)

        await networks.create()
        if networks.made:
            engine_run = (await default_bridge(engine)).get("Id") or engine.endpoint
            own = [service.id for service in self.services.values()]
            await require_isolation(self._owner, engine, engine_run, own, leaks)
