"""Each service is a Runtime. Its guest is started by exec on first use, and again if it dies."""

from __future__ import annotations

import asyncio
import posixpath
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from .._channel.boot import SilentExit
from .._channel.channel import Channel
from .._channel.egress import Egress
from .._channel.networking import Networking, OwnFiles
from .._channel.proxy import proxy_variables
from .._channel.runtime import ChannelRuntime, Connection, ConnectRequest
from .._core.capabilities import Capability
from .._core.errors import RemovalFailed, SandboxError, SandboxGone, SandboxUnreachable, gone
from .._core.listeners import Audience, Listeners
from .._core.requests import NetworkRequest
from .._core.retries import unless_status
from .._core.runtime import Runtime
from .._core.tasks import cancel_all, start_task
from .._engine.attach import exec_in
from .._engine.client import Engine, EngineError, EngineUnreachable
from .._engine.config import ContainerConfig, can_switch_users
from .._engine.container import exit_of, memory_is_full, wait_for_exit
from .._engine.images import account_variables, parse_env
from .._kit.guest_python import GuestPython
from .images import ServicePython
from .plan import PROXY_PORT, Plan
from .startup import Inspected

# A container's processes die before the engine says that it has.
_EXIT_NEWS_WAIT = 1.0
_OF_ONE_CONTAINER = {Capability.SNAPSHOTS, Capability.RECONNECT}


@dataclass(frozen=True)
class Shared:
    """This holds what all the services of one project have in common."""

    owner: Runtime
    """This is the runtime that the user started."""
    config: ContainerConfig
    plan: Plan
    engine: Engine
    egress: Egress
    proxies: Mapping[str, str]
    """These proxy variables come from Docker's settings, and are for an open network."""
    resolvable: list[str]
    """The engine's resolver answers for these names and domains."""
    has_cgroups: bool


class Service(ChannelRuntime):
    config_class = ContainerConfig
    config: ContainerConfig

    def __init__(
        self, project: Shared, key: str, container: Inspected, python: ServicePython
    ) -> None:
        plan, host = project.plan, container["HostConfig"]
        self._project, self._python = project, python
        self._engine, self._settings = project.engine, container["Config"]
        self._can_switch = can_switch_users(host["CapAdd"] or (), host["CapDrop"] or ())
        self.capabilities = type(project.owner).capabilities - _OF_ONE_CONTAINER
        # The project keeps the deadlines, as a guest that ended would not end its container.
        options: dict[str, object] = {"lifetime": None, "idle_timeout": None}
        if key != plan.main:
            options.update(env={}, user=None, workdir=None, ulimits={}, extra_hosts={})
        super().__init__(project.config.model_copy(update=options))
        if not self._can_switch:
            self.capabilities -= {Capability.USER_SWITCHING}
        self.name, self.id = plan.container_name(key), container["Id"]
        can_make = self._can_switch and not host["ReadonlyRootfs"]
        fallback = self.config.fallback_workdir if can_make else ""
        own_workdir = posixpath.join("/", self._settings["WorkingDir"] or fallback)
        self.workdir = self.config.workdir or own_workdir
        owner = plan.network_owner(key)
        self._networking = Networking(
            self._current_channel,
            project.egress if owner in plan.outward else None,
            PROXY_PORT if owner == key else 0,
            plan.neighbours(),
            self._locate,
        )
        self._networking.own_files = OwnFiles(
            mounts=[mount["Destination"] for mount in container["Mounts"] or ()],
            user_variables={*self.config.env, *plan.services[key]["environment"]},
            neighbours=project.resolvable,
            owns_names=owner == key,
        )
        self._names, self._own_networks = plan.names(), {*plan.services[owner].get("networks", ())}
        self._connecting: asyncio.Task[None] | None = None
        self._active_at = 0.0
        """This is the time of its last activity, once it has stopped."""
        self._started_at: str | None = None
        """This is set once the project is up. A later start has lost the service's processes."""

    def _is_default_user(self, user: str) -> bool:
        return user in (self.config.user or self._settings["User"] or "root", *self._guest_account)

    async def _start(self) -> None:
        pass

    async def _current_channel(self) -> Channel:
        self._lifecycle.check_running()
        connecting = self._connecting
        if connecting is None or (connecting.done() and not self._is_connected()):
            connecting = self._connecting = start_task(self._reconnect())
        if not connecting.done():
            await asyncio.wait([connecting])
            self._lifecycle.check_running()
            connecting.result()
        return self._channel

    async def _locate(self, name: str) -> list[str]:
        """Return the addresses of the named service, on the networks that this one shares."""
        if name not in self._names:
            return []
        plan = self._project.plan
        container = plan.container_name(plan.network_owner(self._names[name]))
        shared = {plan.table["networks"][key]["name"] for key in self._own_networks}
        with suppress(EngineError, EngineUnreachable):
            if found := await self._engine.get(f"/containers/{container}/json"):
                joined = found["NetworkSettings"]["Networks"]
                return [address for n in shared & {*joined} if (address := joined[n]["IPAddress"])]
        return []

    def _is_connected(self) -> bool:
        return hasattr(self, "_channel") and not self._channel.has_ended

    def _last_active(self) -> float:
        if self._connecting and not self._connecting.done():  # A call is waiting for its guest.
            return asyncio.get_running_loop().time()
        return self._channel.last_active() if hasattr(self, "_channel") else self._active_at

    async def _reconnect(self) -> None:
        has_worked = bool(self._guest_account) and self._started_at is not None
        try:
            if hasattr(self, "_channel"):
                await self._channel.finished()
            if not (ended := await self._why_ended()):
                await self._open_channel()
                await self._networking.listen_again(self._channel)
                return await self._networking.adapt(self._channel)
        except (SandboxError, EngineError) as error:
            if self._link:
                self._link.close()
            if self._is_connected():
                self._channel.give_up("its guest could not be set up")
            if not (ended := await self._why_ended(patience=_EXIT_NEWS_WAIT)):
                if isinstance(error, EngineError | EngineUnreachable):
                    raise self._unreachable(f"no guest could be started ({error})") from None
                if isinstance(error.__cause__, SilentExit | TimeoutError) and has_worked:
                    raise self._unreachable("its new guest did not answer") from error
                if isinstance(error, SandboxUnreachable) or not has_worked:
                    raise
                ended = self._beyond_repair(error)
        if self._started_at is None:  # The project is starting, and will judge it.
            raise ended
        return self._lifecycle.end(ended)

    def _beyond_repair(self, error: SandboxError) -> SandboxGone:
        """Its Python, user or workdir has been broken, and only a guest could mend that."""
        if isinstance(error, SandboxGone):
            return error
        cause = str(error.__cause__ or error).rstrip(".")
        return gone(self.name, "lost", f"its guest ended, and no other could start ({cause})")

    async def _connect(self, request: ConnectRequest) -> Connection:
        if isinstance(self._python, SandboxError):
            raise self._python
        argv = [*GuestPython(is_copy=bool(self._python)).argv, *request.python_args]
        user = "0" if self._can_switch else self.config.user or ""
        link = await exec_in(self._engine, self.id, argv, user)
        # Commands get the proxy variables according to the policy of the moment.
        proxies, neighbours = self._project.proxies, self._project.plan.neighbours()
        added = {*proxy_variables(PROXY_PORT, neighbours).items(), *proxies.items()}
        env = dict(pair for pair in parse_env(self._settings["Env"]).items() if pair not in added)
        return Connection(
            link=link,
            workdir=self.workdir,
            image_user=(self._settings["User"] or None) if self._can_switch else None,
            image_env=account_variables(env),
            base_env=env,
            open_env={name: value for name, value in proxies.items() if name not in env},
            ulimits=self.config.ulimits,
            extra_hosts=self.config.extra_hosts,
            has_own_cgroup=self._project.has_cgroups,
        )

    async def _why_ended(self, patience: float = 0.0) -> SandboxGone | None:
        """Return why the container ended, or None if it runs or the engine does not say."""
        if patience:
            await wait_for_exit(self._engine, self.id, patience)
        try:
            found = await self._engine.get(f"/containers/{self.id}/json")
        except (EngineError, EngineUnreachable):
            return None
        state = found and found["State"]
        if state and (state["Restarting"] or self._started_at not in (None, state["StartedAt"])):
            return gone(self.name, "lost", "its container restarted")
        if (end := exit_of(found)).out_of_memory:
            return gone(self.name, "out_of_memory")
        return gone(self.name, "lost", end.cause) if end.confirmed else None

    async def _explain_end(self) -> SandboxError:
        ended = await self._why_ended(patience=_EXIT_NEWS_WAIT)
        return ended or self._unreachable("its guest was killed")

    async def _memory_is_full(self) -> bool:
        return await memory_is_full(self._engine, self.id)

    def _unreachable(self, cause: str) -> SandboxUnreachable:
        return SandboxUnreachable(
            f"Contact with service {self.name} was lost: {cause}. The outcome of the call is "
            "unknown, and it was not repeated. The next call reconnects."
        )

    def _on_end(self, error: SandboxError, loop_closing: bool) -> None:
        if isinstance(error, SandboxGone) and self._started_at is not None:
            super()._on_end(error, loop_closing)

    def _end(self, why: SandboxGone) -> None:
        """Fail the calls in flight with the project's reason."""
        self._lifecycle.end(why)
        if hasattr(self, "_channel"):
            self._channel.fail(why)

    async def _stop(self) -> None:
        await cancel_all([self._connecting] if self._connecting else [])
        self._active_at = self._last_active()
        await super()._stop()

    async def _destroy(self) -> None:
        if not self._project.owner._lifecycle.running:  # It is removing everything.
            return
        grace = self._settings.get("StopTimeout") or 0
        path, timeout = f"/containers/{self.id}/stop", grace + self.config.start_timeout
        try:
            await unless_status(404, self._engine.post(path, timeout=timeout, t=grace))
        except (EngineError, EngineUnreachable) as error:
            raise RemovalFailed(
                f"{self._engine.endpoint.product} could not stop {self.name}: "
                f"{str(error).rstrip('.')}. Try again, or stop the project."
            ) from None

    def _report_to(self) -> Audience | None:
        """The project's callbacks hear of a service's calls too."""
        owner = self._project.owner
        if not (self._event_listeners or owner._event_listeners):
            return None
        listeners = Listeners(owner._event_listeners | self._event_listeners)
        self._event_labels = owner._event_labels
        return listeners, self._twin, self._defaults.as_arguments()

    async def _set_network(self, request: NetworkRequest) -> None:
        await self._project.owner.set_network(request.policy)

    def _services(self) -> Mapping[str, Runtime]:
        return self._project.owner._services()
