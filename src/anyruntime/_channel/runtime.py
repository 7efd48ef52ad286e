"""The base class for backends that can open a byte stream to a Python in the sandbox."""

from __future__ import annotations

import asyncio
import errno
import os
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

from .._core.capabilities import Capability
from .._core.config import NetworkPolicy, RuntimeConfig
from .._core.endpoint import Endpoint
from .._core.errors import (
    GoneReason,
    MachineLacks,
    SandboxError,
    SandboxGone,
    StartFailed,
    Unsupported,
    gone,
    printable,
)
from .._core.operations import Operations
from .._core.process import Process
from .._core.requests import (
    CommandRequest,
    NetworkRequest,
    PortRequest,
    ReadRequest,
    TransferRequest,
    WriteRequest,
)
from .._core.results import Result
from .._core.runtime import Runtime
from .._guest import framing
from . import commands, files
from .boot import LOADER, PYTHON_OPTIONS, NoUsablePython, boot
from .call import Refused
from .channel import DISMISSED, Channel, unreachable
from .egress import Egress
from .failures import translate
from .link import Link
from .networking import Networking, OwnFiles
from .operations import GuestOperations

if TYPE_CHECKING:
    from .._core.urls import UrlRequest

# The guest keeps the lifetime. The host steps in this much later, if the guest has not.
_LIFETIME_GRACE = 2.0
_BEATS_PER_TIMEOUT = 6


@dataclass(frozen=True, kw_only=True)
class ConnectRequest:
    python_args: tuple[str, ...]
    """Run Python 3.7 or newer with these arguments, and return its stdin and stdout."""


RUN_LOADER = ConnectRequest(python_args=(*PYTHON_OPTIONS, "-c", LOADER))


@dataclass(frozen=True, kw_only=True)
class Door:
    """How further streams reach a running guest."""

    resumes: bool = False
    """Whether a stream that is cut is opened again. Set it where streams cross a network."""
    fd: int | None = None
    """A listening socket that the guest has inherited. Otherwise it makes one in the sandbox."""
    facts: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """JSON that the backend gets back in `_adopt`. The sandbox can neither read nor change it."""


@dataclass(frozen=True, kw_only=True)
class Connection:
    link: Link
    workdir: str
    """Created for the default user, if it is missing."""
    image_user: str | None = None
    """The default user, unless the config names one. None is the guest's own."""
    image_env: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Variables that win over HOME, USER and LOGNAME when acting as `image_user`."""
    base_env: Mapping[str, str] | None = field(default=None, repr=False)
    """What commands inherit. None is the guest's own, which a wrapper for Python may change."""
    orphan_timeout: float | None = None
    """For a stream that can die in silence: the guest ends after hearing nothing for so long."""
    ulimits: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """The soft and hard limits of every command, by names such as "nofile". -1 is no limit."""
    extra_hosts: Mapping[str, str] = field(default_factory=dict)
    """The addresses that the caller has given to host names. The proxy then uses them too."""
    open_env: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Variables that commands get only while the network is open, such as a company's proxy."""
    mounts: Sequence[str] | None = None
    """Where files of others are mounted. Give it if the rest of /etc is the sandbox's own: under a
    policy, the guest then points the resolver and the package managers at the proxy."""
    door: Door | None = None
    """For a ReconnectingRuntime. Without one, the sandbox lacks the capability `reconnect`."""
    has_own_cgroup: bool = False
    """Whether the guest's cgroup holds this sandbox alone, as a container's or a VM's does. `usage`
    and `out_of_memory` then come from it."""


@dataclass(frozen=True, kw_only=True)
class GuestExit:
    """What a backend can find out about a guest whose stream has ended."""

    exit_code: int | None = None
    out_of_memory: bool = False
    cause: str = "its guest ended"
    confirmed: bool = True
    """False if the sandbox may well be running, and only the contact is lost."""

    @property
    def expiry(self) -> GoneReason | None:
        """The deadline at which the guest ended itself, if its exit code names one."""
        deadlines: tuple[GoneReason, ...] = ("lifetime", "idle")
        return next((d for d in deadlines if self.exit_code == framing.EXIT_CODES[d]), None)


@dataclass(frozen=True, kw_only=True)
class RouteRequest:
    is_open: bool


class ChannelRuntime(Runtime):
    """A backend that makes a sandbox, opens a stream and removes it. The guest does the rest."""

    _has_guest = True
    _link: Link | None = None
    _channel: Channel
    _guest_account: tuple[str, ...] = ()
    _guest_tag: int | None = None
    _guest_is_on_gvisor = False
    _lifetime_timer: asyncio.TimerHandle | None = None

    def __init__(self, config: RuntimeConfig) -> None:
        super().__init__(config)
        self._egress = Egress(self.name, config.network)
        self._networking = Networking(self._current_channel, self._egress)

    @abstractmethod
    async def _connect(self, request: ConnectRequest) -> Connection:
        """Provision the sandbox and start its Python. May be cancelled at any await."""

    @abstractmethod
    async def _destroy(self) -> None:
        """Remove all that `_connect` made, however far it got. The link is already closed."""

    async def _inspect_exit(self) -> GuestExit:
        """Say why the stream ended. Called before `_destroy`."""
        return GuestExit()

    async def _memory_is_full(self) -> bool:
        """Asked while the guest is silent. If so, that is why. It must not raise, or take long."""
        return False

    async def _set_route(self, request: RouteRequest) -> None:
        """For `network_policy`: give or take the sandbox's own way out, and return once it is so.

        `_connect` gives it one only if the config's `network` is "open". Raise Unsupported to
        leave things as they are; after any other error the sandbox is destroyed.
        """
        self._refuse(Capability.NETWORK_POLICY, "set_network()")

    async def _start(self) -> None:
        await self._open_channel()
        await self._networking.adapt(self._channel)
        self._watch_lifetime(self.config.lifetime)

    def _watch_lifetime(self, seconds: float | None) -> None:
        if self._lifetime_timer:
            self._lifetime_timer.cancel()
        if seconds is not None:
            self._lifetime_timer = asyncio.get_running_loop().call_later(
                seconds + _LIFETIME_GRACE, self._enforce_lifetime
            )

    def _enforce_lifetime(self) -> None:
        self._channel.end("lifetime")

    async def _current_channel(self) -> Channel:
        self._lifecycle.check_running()
        return self._channel

    async def _open_channel(self) -> None:
        config = self.config
        connection = await self._connect(RUN_LOADER)
        self._take_connection(connection)
        try:
            async with asyncio.timeout(config.start_timeout):
                await boot(connection.link)
        except (NoUsablePython, TimeoutError) as error:
            cause = str(error) or f"no answer in {config.start_timeout:g} s (`start_timeout`)"
            raise StartFailed(
                f"The guest of sandbox {self.name} did not start: {cause}. "
                "Check that the sandbox can run Python 3.7 or newer."
            ) from error
        await self._greet_guest(connection)

    def _take_connection(self, connection: Connection) -> None:
        self._link, self.workdir = connection.link, connection.workdir
        self._networking.extra_hosts = connection.extra_hosts
        self._networking.open_env = connection.open_env
        if connection.mounts is not None:
            own_files = OwnFiles(mounts=connection.mounts, user_variables=self.config.env)
            self._networking.own_files = own_files

    async def _greet_guest(self, connection: Connection, **more: object) -> dict[str, Any]:
        """Set a new guest up, with `more` in the request, and return its answer."""
        abandoned = self._channel.abandoned if self._guest_tag else ()
        self._make_channel(connection.link)
        self._beat_within(connection.orphan_timeout)
        return await self._set_up(connection, abandoned, more)

    def _make_channel(self, link: Link, first_stream: int = 1) -> None:
        self._link = link
        self._channel = Channel(
            link,
            name=self.name,
            response_timeout=self.config.response_timeout,
            explain_end=self._explain_end,
            on_end=self._on_end,
            memory_is_full=self._memory_is_full,
            first_stream=first_stream,
        )

    def _beat_within(self, orphan_timeout: float | None) -> None:
        if orphan_timeout:
            self._channel.beat(orphan_timeout / _BEATS_PER_TIMEOUT)

    async def _set_up(
        self, connection: Connection, abandoned: Sequence[int], more: Mapping[str, object]
    ) -> dict[str, Any]:
        config = self.config
        user = None if config.user is None else self._user(config.user)
        setup = {
            "op": "setup",
            "workdir": self.workdir,
            "user": user,
            "image_user": connection.image_user,
            "image_env": dict(connection.image_env),
            "base_env": connection.base_env and dict(connection.base_env),
            "predecessor": self._guest_tag and [self._guest_tag, abandoned],
            "lifetime": config.lifetime,
            "idle_timeout": config.idle_timeout,
            "orphan_timeout": connection.orphan_timeout,
            "ulimits": dict(connection.ulimits),
            "has_own_cgroup": connection.has_own_cgroup,
            **more,
        }
        try:
            own = await self._channel.open(setup).result()
            self._guest_account = (str(own.get("uid")), str(own.get("user")))
            self._guest_tag = tag if type(tag := own.get("tag")) is int else None
            self._guest_is_on_gvisor = own.get("gvisor") is True
        except Refused as refused:
            if refused.message.get("code") == "cannot_limit":
                raise MachineLacks(
                    f"Sandbox {self.name} cannot have the limit "
                    f"{printable(str(refused.message.get('detail')), 20)!r} of `ulimits`: it is "
                    "above the hard limit that the sandbox was given. Ask for less.",
                    "ulimits",
                ) from None
            user = user or connection.image_user
            error = translate(refused, self._channel, path=self.workdir, user=user)
            if not isinstance(error, OSError):
                raise error from None
            raise StartFailed(
                f"The workdir {printable(self.workdir)} could not be created: {error.strerror}. "
                "Set `workdir` to a folder that exists or can be made."
            ) from None
        return own

    async def _explain_end(self) -> SandboxError:
        if self._link and self._link._is_dismissed:  # The guest runs, so no exit is to be awaited.
            return unreachable(self.name, DISMISSED)
        end = await self._inspect_exit()
        if end.expiry:  # The goodbye is lost if we wrote to the closed stream before we read it.
            return gone(self.name, end.expiry)
        if end.exit_code == framing.EXIT_CODES["host_gone"]:
            return unreachable(self.name, "its stream was cut")
        if not end.confirmed:
            return unreachable(self.name, end.cause)
        if end.out_of_memory:
            return gone(self.name, "out_of_memory")
        return gone(self.name, "lost", end.cause)

    def _on_end(self, error: SandboxError, loop_closing: bool) -> None:
        lost = gone(self.name, "lost", "contact with it failed, so it was stopped")
        why = error if isinstance(error, SandboxGone) else lost
        if self._lifetime_timer:
            self._lifetime_timer.cancel()
        if loop_closing:
            self._lifecycle.note_end(why)
        else:
            self._lifecycle.end(why)

    async def _stop(self) -> None:
        if hasattr(self, "_channel"):
            await self._channel.close()
        if self._link:
            self._link.close()
        await self._networking.close()
        await self._egress.close()
        await self._destroy()
        # Only a full garbage collection frees a runtime, and each object that is left prolongs it.
        for name in ("_channel", "_link", "_lifetime_timer"):
            vars(self).pop(name, None)

    async def _alive(self) -> bool:
        try:
            channel = await self._current_channel()
            await channel.open({"op": "ping"}, is_activity=False).result()
        except (SandboxError, Refused):
            return False
        return True

    @asynccontextmanager
    async def _kept_awake(self) -> AsyncIterator[None]:
        """Work that the guest does not see must not count towards `idle_timeout`."""
        call = (channel := await self._current_channel()).open({"op": "hold"})
        channel.flush()
        try:
            yield
        finally:
            call.cancel()

    @asynccontextmanager
    async def _taking_snapshot(self) -> AsyncIterator[None]:
        """Keep the sandbox awake, and its files free of our proxy's settings, during the block."""
        async with self._kept_awake(), self._networking.left_out_of_snapshot():
            yield

    async def _changed_mount(self, *, spared: Sequence[str], watched: Sequence[str]) -> str | None:
        """Return a mount whose changes a snapshot of the root file system would lose, if any.

        The `spared` ones and the system's do not count, unless they are `watched`.
        """
        question = {"spared": [*spared], "watched": [*watched], "workdir": self.workdir}
        return await self._ask_for_path("changed_mount", **question)

    async def _ask_for_path(self, operation: str, **arguments: object) -> str | None:
        channel = await self._current_channel()
        try:
            path = (await channel.open({"op": operation, **arguments}).result()).get("path")
        except Refused:
            raise SandboxError(
                f"The files of sandbox {self.name} could not be checked for a snapshot. "
                "Let its commands finish, and try again."
            ) from None
        return path if isinstance(path, str) else None

    async def _run_while_starting(self, *argv: str, user: str | None = None) -> Result:
        """Run a short command at once, where `run` would wait for the start to end."""
        request = CommandRequest(argv=argv, cwd="/", env={}, user=user, timeout=60, max_output=4096)
        return await commands.run(self._channel, request)

    async def _check_programs_run(self, image: str, platform: str | None) -> None:
        """A copy of Python starts in an image of any platform. Every command might then fail."""
        result = await self._run_while_starting("/bin/sh", "-c", ":")
        if not result.ok and os.strerror(errno.ENOEXEC) in result.stderr:
            raise MachineLacks(
                f"The sandbox's machine cannot run the programs of {image}, which is for "
                f"{platform}. Install QEMU's binfmt handlers there, or set `platform` to its own.",
                "platform",
            )

    async def _behind_proxy(self, request: CommandRequest) -> CommandRequest:
        variables = await self._networking.variables()
        return replace(request, env={**variables, **request.env}) if variables else request

    async def _run(self, request: CommandRequest) -> Result:
        return await commands.run(await self._current_channel(), await self._behind_proxy(request))

    async def _spawn(self, request: CommandRequest) -> Process:
        channel = await self._current_channel()
        return await commands.spawn(channel, await self._behind_proxy(request))

    async def _read(self, request: ReadRequest) -> bytes:
        return await files.read(await self._current_channel(), request)

    async def _write(self, request: WriteRequest) -> None:
        await files.write(await self._current_channel(), request)

    async def _upload(self, request: TransferRequest) -> None:
        await files.upload(await self._current_channel(), request)

    async def _download(self, request: TransferRequest) -> None:
        await files.download(await self._current_channel(), request)

    async def _file_operations(self) -> Operations:
        return GuestOperations(await self._current_channel())

    async def _expose(self, request: PortRequest) -> Endpoint:
        return await self._networking.expose(request.port)

    async def _reach_host(self, request: PortRequest) -> Endpoint:
        return await self._networking.reach_host(request.port, request.at)

    async def _forward_to_url(self, request: UrlRequest) -> Endpoint:
        return await self._networking.reach_url(request)

    async def _set_network(self, request: NetworkRequest) -> None:
        await change_policy(self, self._egress, self._networking, self._set_route, request.policy)


class _FollowsPolicy(Protocol):
    def changing(self, policy: NetworkPolicy) -> AbstractAsyncContextManager[None]: ...
    async def adapt(self) -> None: ...


async def change_policy(
    rt: Runtime,
    egress: Egress,
    follower: _FollowsPolicy,
    set_route: Callable[[RouteRequest], Awaitable[None]],
    policy: NetworkPolicy,
) -> None:
    """Change the route, the proxy and the sandbox's files. A sandbox left in doubt is ended."""
    try:
        async with follower.changing(policy):
            await set_route(RouteRequest(is_open=policy == "open"))
            await egress.change(policy)
    except Unsupported:
        await follower.adapt()
        raise
    except SandboxError as error:
        cause = f"its network could not be changed, so it was stopped ({error})"
        rt._lifecycle.end(gone(rt.name, "lost", cause))
        raise rt._lifecycle.why_gone() from error
    await follower.adapt()
