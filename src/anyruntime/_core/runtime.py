"""The class that users call and backends subclass."""

from __future__ import annotations

import asyncio
import functools
import os
import re
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self, TypeVar, cast

from . import arguments, events, paths, registry, session_script
from .arguments import MAX_OUTPUT, Data, Seconds, StrPath
from .arguments import User as User
from .callbacks import LiveOutput
from .capabilities import Capability, parse_capabilities
from .copies import start_copies
from .endpoint import Endpoint
from .errors import (
    ConfigError,
    SandboxError,
    Unsupported,
    UnsupportedOption,
    WrongType,
    needs_guest,
    suggestion,
)
from .event_types import CommandEvent, Event
from .file_calls import FileCalls
from .keeping import detached, is_worth_debugging, tell_how_to_enter, way_to
from .lifecycle import Lifecycle
from .listeners import Audience, Listeners, reported
from .operations import Operations
from .process import Job, Process, checked, input_bytes, run_to_completion, with_options
from .provider import Provider
from .requests import (
    CommandRequest,
    NetworkRequest,
    OnOutput,
    PortRequest,
    SnapshotRequest,
)
from .results import Result
from .session import Session
from .snapshots import Snapshot
from .tasks import in_turn, on_failure, uninterrupted
from .terminal import Terminal, open_terminal
from .twins import Holds, WeakLink, twin_of
from .usage import Usage

if TYPE_CHECKING:
    from .config import Network, RuntimeConfig
    from .owner import SandboxInfo
    from .urls import UrlRequest

_LONGEST_SCRIPT_ARGUMENT = 64 * 1024

Env = Mapping[str, str]
_Init = TypeVar("_Init", bound=Callable[..., None])


@dataclass(frozen=True)
class _Defaults:
    env: Env = field(repr=False)
    user: str | None = None
    cwd: str = ""
    is_view: bool = False

    def as_arguments(self) -> dict[str, object]:
        """What an event shows of these. The variables may hold the harness's own secrets."""
        return {name: value for name, value in (("user", self.user), ("cwd", self.cwd)) if value}


def _on_twin(init: _Init) -> _Init:
    """Run a constructor on the twin, so that the callbacks which it stores hold only that."""

    @functools.wraps(init)
    def construct(self: Runtime, /, *args: Any, **kwargs: Any) -> None:
        if "_users_object" not in vars(self):
            self._twin = twin = twin_of(self, Runtime)
            twin._twin, self._users_object, self._holds = twin, WeakLink(self), Holds()
        init(self._twin, *args, **kwargs)
        if "_lifecycle" in vars(self):
            self._defaults = self._twin._defaults

    return cast(_Init, construct)


class Runtime(FileCalls):
    """A sandbox. Make one with `anyruntime.create`.

    The public methods check arguments and capabilities, then call the hooks that a backend
    implements. Any of them may raise SandboxGone or SandboxUnreachable.
    """

    # A view shares the instance's __dict__, and has only these defaults for itself. Hooks and
    # background tasks get the twin, so that a runtime which the user has dropped is collected.
    __slots__ = ("__dict__", "__weakref__", "_defaults", "_twin")
    _twin: Self
    _users_object: weakref.ref[Runtime]
    _holds: Holds
    _as_service: weakref.ref[Runtime] | None = None

    config_class: ClassVar[type[RuntimeConfig]]
    provider_class: ClassVar[type[Provider]] = Provider
    """What checks that the backend is available, and lists and removes its sandboxes."""
    capabilities: frozenset[Capability] = frozenset()
    billed: ClassVar[bool] = False
    """True where a sandbox costs money or cluster capacity. It is then probed only by name."""
    is_owner = True
    """False for a visitor, which `connect` has found beside a living owner."""
    _connects_to: SandboxInfo | None = None
    _event_labels: Mapping[str, str] = MappingProxyType({})
    """What a pool's `acquire` adds to the labels of its events."""
    _was_returned = False
    """Whether `connect` has returned it. Until then, a stop must leave the sandbox running."""
    _can_reconnect: ClassVar[bool] = False
    _has_guest: ClassVar[bool] = False
    _required: frozenset[Capability] = frozenset()
    _why_lacking: Mapping[Capability, str] = MappingProxyType({})
    _optional: ClassVar[bool] = False
    """True where its absence is no fault even in CI, unless the tests name it."""
    _keeps_sandboxes_apart: ClassVar[bool] = False
    """True where no sandbox can reach another over the network. The probe then tries that."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__init__" in vars(cls):
            cls.__init__ = _on_twin(cls.__init__)  # type: ignore[method-assign]
        # A backend that declares every flag may have been written before there was this one.
        flags = cls.capabilities if isinstance(cls.capabilities, frozenset) else frozenset()
        if Capability.RECONNECT in flags and not cls._can_reconnect:
            cls.capabilities -= {Capability.RECONNECT}

    @_on_twin
    def __init__(self, config: RuntimeConfig) -> None:
        if not isinstance(config, self.config_class):
            raise WrongType(f"{type(self).__name__} takes a {self.config_class.__name__}.")
        self.config = config
        slug = re.sub(r"[^a-z0-9]+", "-", (config.name or "").lower())[:32].strip("-")
        self.name = "-".join(filter(None, ("anyruntime", slug, os.urandom(6).hex())))
        """Unique, and legal as a container, pod or file name."""
        self.id = self.name
        """The backend's own identifier, once started."""
        self.workdir = config.workdir or "/app"
        """Where commands run, once started."""
        self.network_policy = config.network
        """The egress policy in force: the config's, until `set_network` changes it."""
        self._defaults = _Defaults(env=dict(config.env))
        self._event_listeners = Listeners()
        self._lifecycle = Lifecycle(self, self._users_object)
        for option, capability in config._needs().items():
            if capability not in self.capabilities:
                raise UnsupportedOption(self._lacks(capability, f"The option {option!r}"), option)
        if config.user is not None:
            self._check_user(config.user)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def __eq__(self, other: object) -> bool:
        """A runtime equals the `self` of its hooks, so a backend may use either as a key."""
        if not isinstance(other, Runtime):
            return NotImplemented
        return getattr(self, "_twin", self) is getattr(other, "_twin", other)

    def __hash__(self) -> int:
        return id(self.__dict__)

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]] | dict[str, Any]) -> None:
        # A subclass's `__getstate__` may give the attributes alone.
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        vars(self).update(attributes)
        for name, value in slots.items():
            setattr(self, name, value)

    def __copy__(self) -> Self:
        """A shallow copy has attributes of its own, and keeps the same sandbox alive."""
        make, parts, *state = cast("tuple[Any, ...]", self.__reduce_ex__(4))
        copy: Self = make(*parts)
        if not state or state[0] is None:  # A subclass's `__reduce__` has made or found it whole.
            return self if copy is self._twin else copy
        copy.__setstate__(state[0])
        if getattr(copy, "_twin", self._twin) is self._twin:  # Unless a subclass built it anew.
            copy._twin = copy
        return self._holds.add(copy, self)

    # Hooks.

    @abstractmethod
    async def _start(self) -> None:
        """Provision the sandbox, and set `id` and `workdir`. May be cancelled at any await."""

    @abstractmethod
    async def _stop(self) -> None:
        """Remove all that `_start` made, however far it got, and fail the calls in flight."""

    @abstractmethod
    async def _alive(self) -> bool: ...

    @abstractmethod
    async def _spawn(self, request: CommandRequest) -> Process: ...

    async def _run(self, request: CommandRequest) -> Result:
        return await run_to_completion(await self._spawn(request), request)

    async def _start_job(self, request: CommandRequest) -> Job:
        return Job(await self._spawn(request), request)

    async def _file_operations(self) -> Operations:
        from . import guestless

        return guestless.ThroughHooks(self.config.type, self._run, self._read)

    async def _expose(self, request: PortRequest) -> Endpoint:
        self._refuse(Capability.PORT_EXPOSURE, "expose()")

    async def _expose_publicly(self, request: PortRequest) -> Endpoint:
        raise Unsupported(
            f"The {self.config.type} backend has no public addresses. Leave `public` out."
        )

    async def _reach_host(self, request: PortRequest) -> Endpoint:
        self._refuse(Capability.HOST_ACCESS, "reach_host()")

    async def _forward_to_url(self, request: UrlRequest) -> Endpoint:
        advice = "Run a proxy of your own, and pass its port to reach_host()"
        raise needs_guest(self.config.type, "reach_url()", advice)

    async def _set_network(self, request: NetworkRequest) -> None:
        """Called for one change at a time, and never cancelled."""
        self._refuse(Capability.NETWORK_POLICY, "set_network()")

    async def _snapshot(self, request: SnapshotRequest) -> Snapshot:
        """Never cancelled. Return once a sandbox can start from it."""
        self._refuse(Capability.SNAPSHOTS, "snapshot()")

    async def _start_or_connect(self) -> None:
        await self._start()
        self._check_required()  # A start may take a capability away.

    async def _confirm_ownership(self) -> None:
        """Raise if another harness has become the owner, as it may while this one is suspended."""

    async def _check_way_back(self) -> None:
        """Raise Unsupported if no harness could connect to the sandbox any more."""

    async def _prepare_to_leave(self, linger: float | None) -> None:
        """Make the `_stop` that follows leave the sandbox running. Never cancelled."""
        self._refuse(Capability.RECONNECT, "detach()")

    async def _change_lifetime(self, seconds: float) -> None:
        self._refuse(Capability.RECONNECT, "set_lifetime()")

    def _services(self) -> Mapping[str, Runtime]:
        return {}

    def _image_in_use(self) -> str | None:
        """Once started: also where it was built, or is a Compose service's."""
        return self.config.image

    def _platform_url(self) -> str | None:
        """Of a hosted service that keeps the network policy itself, once it is known. The probe
        shows it, and proves the policy by calling it from the sandbox.
        """
        return None

    def _is_default_user(self, user: str) -> bool:
        """Whether naming this user asks for no switch. Used without `user_switching`."""
        return False

    # Hooks that need no running sandbox. A backend overrides either these or its provider's.

    @functools.cached_property
    def _own_provider(self) -> Provider:
        """It is kept, as it may remember which account the sandbox is in."""
        return self.provider_class(self.config)

    async def _check_available(self) -> None:
        await self._own_provider.check_available()

    async def _check_tools(self, capability: Capability) -> None:
        await self._own_provider.check_tools(capability)

    async def _list(self) -> list[SandboxInfo]:
        return await self._own_provider.list_sandboxes()

    async def _remove(self, sandbox: SandboxInfo) -> None:
        await self._own_provider.remove_sandbox(sandbox)

    async def _list_snapshots(self) -> list[Snapshot]:
        listed = await self._own_provider.list_snapshots()
        return [
            Snapshot(self, id=s.id, created=s.created, source=s.source, place=s._place)
            for s in listed
        ]

    async def _remove_snapshot(self, snapshot_id: str) -> None:
        if self.provider_class.remove_snapshot is Provider.remove_snapshot:
            self._refuse(Capability.SNAPSHOTS, "Deleting a snapshot")
        await self._own_provider.remove_snapshot(snapshot_id)

    # Lifecycle.

    async def start(self) -> Self:
        """Start the sandbox. If this fails, or every caller is cancelled, nothing is left behind.

        Keep the runtime: one that is garbage-collected is stopped, with a ResourceWarning.
        """
        if self._defaults.is_view:
            self._lifecycle.check_running()
        else:
            self._twin.__dict__ = self.__dict__  # Pickling and deep copying part them.
            await self._lifecycle.start()
        return self

    async def stop(self) -> None:
        """Destroy the sandbox, even if cancelled meanwhile. Safe to repeat, at any time.

        Raises RemovalFailed or AuthError if that fails. The end of a `with` block logs it instead.
        A visitor only leaves.
        """
        if not self._defaults.is_view:
            await self._lifecycle.stop()

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, exc_type: object, *_: object) -> None:
        if self._defaults.is_view:
            return
        keep, error = self.config.keep_on_error, _[0] if _ else None
        if keep and self.is_owner and self._lifecycle.running and is_worth_debugging(error):
            try:
                await self._leave(keep)
            except SandboxError as failure:
                events.log.warning("Sandbox %s may not have been kept. %s", self.name, failure)
            else:
                tell_how_to_enter(self.name, way_to(self.config, self.billed), keep, error)
        with self._lifecycle.logging_failed_removal():
            await self._lifecycle.stop(quietly=exc_type is not None)

    async def detach(self) -> None:
        """Let go of a sandbox that has `linger`, and leave it running for `connect`.

        Its commands run on, but calls in flight raise SandboxGone. A visitor only leaves.
        Raises Unsupported, and keeps the sandbox, if nobody could connect to it.
        """
        self._require(Capability.RECONNECT, "detach()")
        if self.is_owner and not self.config.linger:
            raise Unsupported(
                f"Sandbox {self.name} has no `linger`, so it cannot run on without its owner. "
                "Create it with that option, or call stop()."
            )
        if not (self._defaults.is_view or self._lifecycle.is_detached):
            await self._leave(self.config.linger)

    async def _leave(self, linger: float | None) -> None:
        async def leave() -> None:
            async with in_turn((self._lifecycle, "network")):  # A change must end first.
                self._lifecycle.check_running()
                await self._twin._check_way_back()
                try:
                    with events.lifecycle(self, "detach"):
                        await self._twin._prepare_to_leave(linger)
                    self._lifecycle.is_detached = True
                    self._lifecycle.end(detached(self.name))
                finally:
                    await self._lifecycle.stop(quietly=True)

        await uninterrupted(leave(), f"Sandbox {self.name} could not be left running")

    async def set_lifetime(self, duration: Seconds) -> None:
        """End the sandbox this long from now, in place of any earlier deadline."""
        self._require_owner(Capability.RECONNECT, "set_lifetime()")
        if not (seconds := arguments.parse_duration(duration, "duration")):
            raise ConfigError("duration must be more than 0. To end the sandbox now, call stop().")
        self._lifecycle.check_running()
        await self._twin._confirm_ownership()
        await uninterrupted(self._twin._change_lifetime(seconds))

    async def _stop_or_warn(self) -> None:
        with self._lifecycle.logging_failed_removal():
            await self.stop()

    async def alive(self) -> bool:
        """Whether the sandbox answers. Asking does not keep it from idling out."""
        if not self._lifecycle.running:
            return False
        self._lifecycle.check_running()
        return await self._twin._alive()

    async def usage(self) -> Usage:
        """What this sandbox uses now. Asking does not keep it from idling out."""
        self._lifecycle.check_running()
        return await (await self._twin._file_operations()).usage()

    def on_event(self, callback: Callable[[Event], object]) -> Callable[[], None]:
        """Have `callback` hear of each command, file call and lifecycle event, as it ends.

        It may be a coroutine function, which gets them in order while the work goes on. An error
        in it is logged. Returns a function that ends the calls.
        """
        return self._event_listeners.add(callback, is_awaited=False)

    def _report_to(self) -> Audience | None:
        if not self._event_listeners:
            return None
        return self._event_listeners, self._twin, self._defaults.as_arguments()

    def bind(
        self, *, user: User | None = None, env: Env | None = None, cwd: StrPath | None = None
    ) -> Self:
        """A view of this sandbox with other defaults. Stopping it leaves the sandbox up."""
        base = self._defaults
        defaults = _Defaults(
            env={**base.env, **arguments.check_env(env)},
            user=self._user(user),
            cwd=base.cwd
            if cwd is None
            else paths.joined(base.cwd, arguments.check_path(cwd, "cwd")),
            is_view=True,
        )
        twin = self._new_alias(defaults)
        twin._twin = twin
        return self._holds.add(twin._new_alias(defaults), self)

    def _new_alias(self, defaults: _Defaults) -> Self:
        alias = object.__new__(type(self))
        alias.__dict__, alias._twin, alias._defaults = self.__dict__, self._twin, defaults
        return alias

    # Commands.

    @reported(CommandEvent)
    async def run(
        self,
        argv: Sequence[StrPath],
        *,
        input: Data | str | None = None,
        cwd: StrPath | None = None,
        env: Env | None = None,
        user: User | None = None,
        timeout: Seconds | None = None,
        max_output: int | None = MAX_OUTPUT,
        check: bool = False,
        merge_stderr: bool = False,
        on_output: OnOutput | None = None,
        timeout_grace: Seconds | None = None,
    ) -> Result:
        """Run a program until it exits. A timeout or a cancellation kills all that it started.

        With `merge_stderr`, all output is in `stdout`, in the order written. `on_output` is called
        with "stdout" or "stderr" and bytes as they come, and may be a coroutine function. With
        `timeout_grace`, the deadline brings SIGINT, and the kill comes that much later.

        Raises CommandTimeout, UnknownUser, an OSError for a bad `cwd`, and with `check`,
        CommandFailed.
        """
        request = self._command(argv, cwd, env, user, input, timeout, max_output)
        return await self._run_checked(
            with_options(request, merge_stderr, timeout_grace), check, on_output
        )

    @reported(CommandEvent)
    async def shell(
        self,
        script: str,
        *,
        shell: str | Sequence[str] = "sh",
        input: Data | str | None = None,
        cwd: StrPath | None = None,
        env: Env | None = None,
        user: User | None = None,
        timeout: Seconds | None = None,
        max_output: int | None = MAX_OUTPUT,
        check: bool = False,
        merge_stderr: bool = False,
        on_output: OnOutput | None = None,
        timeout_grace: Seconds | None = None,
    ) -> Result:
        """Like `run`, for a script of any length. `shell` may hold options, as in "bash -l"."""
        text = arguments.encoded(script, "script")
        argv = arguments.check_shell(shell)
        fits = len(text) <= _LONGEST_SCRIPT_ARGUMENT
        if fits:
            # A shell would take a leading sign for an option.
            argv += ("-c", " " + script if script.startswith(("-", "+")) else script)
        request = self._command(argv, cwd, env, user, input, timeout, max_output)
        if not fits:
            request = replace(request, script=text)
        return await self._run_checked(
            with_options(request, merge_stderr, timeout_grace), check, on_output
        )

    @reported(CommandEvent, ends_later=True)
    async def spawn(
        self,
        argv: Sequence[StrPath],
        *,
        cwd: StrPath | None = None,
        env: Env | None = None,
        user: User | None = None,
        pty: bool = False,
    ) -> Process:
        """Start a program with live stdin, stdout and stderr.

        With `pty`, the three are one terminal, and all of its output comes on `stdout`.
        """
        if pty:
            self._require(Capability.PTY, "spawn(pty=True)")
        request = replace(self._command(argv, cwd, env, user), pty=bool(pty))
        return await self._spawn_logged(request)

    @reported(CommandEvent, "spawn", ends_later=True)
    async def _spawn_on_terminal(self, argv: Sequence[StrPath], rows: int, columns: int) -> Process:
        """With a guest, the program has this size from its start."""
        request = replace(
            self._command(argv, None, None, None), pty=True, _terminal_size=(rows, columns)
        )
        # The screen is an xterm's, whatever the harness's own terminal is.
        process = await self._spawn_logged(replace(request, env={"TERM": "xterm", **request.env}))
        if not self._has_guest:
            async with on_failure(process.__aexit__):
                await process.resize(rows, columns)
        return process

    async def _spawn_logged(self, request: CommandRequest) -> Process:
        process = await self._twin._spawn(await self._placed(request))
        events.follow(self._twin, "spawn", request, process.wait)
        return self._holds.handle_for(process, self)

    @reported(CommandEvent, "job", ends_later=True)
    async def start_job(
        self,
        argv: Sequence[StrPath],
        *,
        cwd: StrPath | None = None,
        env: Env | None = None,
        user: User | None = None,
        max_output: int | None = MAX_OUTPUT,
    ) -> Job:
        """Start a program in the background, with no input."""
        request = self._command(argv, cwd, env, user, max_output=max_output)
        job = await self._twin._start_job(await self._placed(request))
        events.follow(self._twin, "job", request, job.wait)
        return self._holds.handle_for(job, self)

    async def session(
        self,
        *,
        user: User | None = None,
        cwd: StrPath | None = None,
        env: Env | None = None,
        restart: bool = False,
    ) -> Session:
        """Open a shell in which `cd`, variables and functions last from one script to the next.

        With `restart`, a shell that has ended, as by `exit`, is replaced for the next script. The
        new one has the last folder and exported variables.
        """
        if arguments.check_switch(restart, "restart") and not self._has_guest:
            raise needs_guest(self.config.type, "session(restart=True)", "Open a new one instead")
        request = await self._placed(self._command(session_script.LAUNCH, cwd, env, user))
        request = replace(request, is_session=True, _keeps_notes=restart)
        return self._holds.handle_for(await Session._open(self._twin, request), self)

    async def terminal(
        self,
        argv: Sequence[StrPath] | None = None,
        *,
        rows: int = 24,
        columns: int = 80,
        cwd: StrPath | None = None,
        env: Env | None = None,
        user: User | None = None,
    ) -> Terminal:
        """Start a program, by default a shell, on a terminal whose screen can be read.

        It needs the capability `pty` and the extra `terminal`.
        """
        self._require(Capability.PTY, "terminal()")
        view = self._twin.bind(cwd=cwd, env=env, user=user)
        return self._holds.handle_for(await open_terminal(view, argv, rows, columns), self)

    async def _run_checked(
        self, request: CommandRequest, check: bool, on_output: OnOutput | None
    ) -> Result:
        request, run = await self._placed(request), self._twin._run
        if not self._has_guest and (request._merges_stderr or request._grace or on_output):
            from . import guestless

            run = functools.partial(guestless.run, self.config.type, run, self._twin._spawn)
        work = run(request) if on_output is None else LiveOutput(on_output).during(run, request)
        return checked(await events.command(self, "run", request, work), request, check)

    # Networking.

    async def expose(self, port: int, *, public: bool = False) -> Endpoint:
        """An address on the harness's loopback that leads to this port of the sandbox's.

        With `public`, an HTTPS address on the internet instead, open to anyone who knows it.
        """
        self._require(Capability.PORT_EXPOSURE, "expose()")
        arguments.check_switch(public, "public")
        expose = self._twin._expose_publicly if public else self._twin._expose
        return self._holds.handle_for(await expose(self._port(port)), self)

    async def reach_host(self, port: int, *, at: int | None = None) -> Endpoint:
        """An address inside the sandbox that leads to this port of the harness's loopback.

        `at` is the port to take in the sandbox, for an address that must be known beforehand.
        """
        self._require(Capability.HOST_ACCESS, "reach_host()")
        at = None if at is None else arguments.check_port(at)
        endpoint = await self._twin._reach_host(replace(self._port(port), at=at))
        if at not in (None, endpoint.port):
            await endpoint.close()
            raise Unsupported(f"The {self.config.type} backend picks the port. Leave `at` out.")
        return self._holds.handle_for(endpoint, self)

    async def reach_url(self, url: str, headers: Mapping[str, str] | None = None) -> Endpoint:
        """An address inside the sandbox whose HTTP requests the harness forwards to `url`.

        The harness sets `headers` on each, so the sandbox can use a key that it never holds.
        Requests go to that origin alone, whatever the network policy.
        """
        from .urls import url_request

        self._require(Capability.HOST_ACCESS, "reach_url()")
        request = url_request(url, headers)
        self._lifecycle.check_running()
        return self._holds.handle_for(await self._twin._forward_to_url(request), self)

    async def set_network(self, policy: str | Network) -> None:
        """Change the egress policy, even if cancelled meanwhile. Returns once it is enforced."""
        from .config import parse_network

        self._require_owner(Capability.NETWORK_POLICY, "set_network()")
        request = NetworkRequest(policy=parse_network(policy))
        self._lifecycle.check_running()

        async def change() -> None:
            async with in_turn((self._lifecycle, "network")):
                self._lifecycle.check_running()
                with events.lifecycle(self._twin, "set_network", policy=request.policy):
                    await self._twin._set_network(request)
                self.network_policy = request.policy

        await uninterrupted(change(), f"The network of sandbox {self.name} could not be changed")

    # Compose.

    @property
    def services(self) -> Mapping[str, Runtime]:
        """Every service of the Compose project, by name."""
        self._require(Capability.COMPOSE, "A service")
        services = self._twin._services().items()
        return MappingProxyType({name: self._hand_out(service) for name, service in services})

    def _hand_out(self, service: Runtime) -> Runtime:
        """The project holds its services, so the user gets an alias that holds the project."""
        if self is self._twin or service is service._twin is service._users_object():
            return service
        alias = service._as_service() if service._as_service else None
        if alias is None or alias != service:
            alias = self._holds.add(service._new_alias(service._defaults), self, service)
            service._as_service = weakref.ref(alias)
        return alias

    def service(self, name: str) -> Runtime:
        """One service of the Compose project. Stopping it stops that service alone."""
        services = self.services
        if name not in services:
            hint = "Pass `compose=` to create()."
            hint = suggestion(str(name), sorted(services)) if services else hint
            raise ConfigError(f"Sandbox {self.name} has no service {name!r}. {hint}")
        return services[name]

    # Snapshots.

    async def snapshot(self, *, keep: bool = True) -> Snapshot:
        """Save the sandbox's files, for `create(snapshot=...)`. The sandbox runs on.

        It lasts until it is deleted. With `keep=False`, it also goes when this process ends.
        """
        self._require_owner(Capability.SNAPSHOTS, "snapshot()")
        arguments.check_switch(keep, "keep")
        self._lifecycle.check_running()
        await self._twin._confirm_ownership()

        async def take() -> Snapshot:
            with events.lifecycle(self._twin, "snapshot", keep=keep) as fields:
                snapshot = await self._twin._snapshot(SnapshotRequest(keep=keep))
                fields["snapshot"] = snapshot.id
                return snapshot

        taking = asyncio.create_task(take())
        try:
            return await uninterrupted(taking)
        except asyncio.CancelledError:  # Nobody would learn its id.
            if not taking.cancelled() and not taking.exception():
                await taking.result().delete()
            raise

    async def fork(self, n: int, *, require: Iterable[str] = (), **options: Any) -> list[Self]:
        """Start `n` sandboxes, from 1 to 1,024, with this one's files, config and network policy.

        `require` and `options` are those of `create`, except what chooses the backend or the
        image. If a start fails, the others are stopped and its error is raised. Stop each copy
        yourself: the snapshot that they share is deleted with the last of them.
        """
        self._require_owner(Capability.SNAPSHOTS, "fork()")
        return await start_copies(self, n, parse_capabilities(require), options)

    def _take_config(self, config: RuntimeConfig) -> None:
        """Take the config of the sandbox that this runtime has connected to."""
        self.config, self.network_policy = config, config.network
        self._defaults = _Defaults(env=dict(config.env))

    def _inherit_defaults(self, source: Runtime, options: Mapping[str, object]) -> None:
        """Take what `bind` gave the source of a fork, unless an option takes its place."""
        own, bound = self._defaults, source._defaults
        self._event_labels = dict(source._event_labels)
        self._defaults = self._twin._defaults = _Defaults(
            env=(own if "env" in options else bound).env,
            user=self._user((own if "user" in options else bound).user),
            cwd=(own if "workdir" in options else bound).cwd,
        )

    # From arguments to requests.

    def _narrow(self, capability: Capability, reason: str) -> None:
        """Take away a capability that this machine cannot give. A refusal quotes `reason`."""
        self.capabilities -= {capability}
        self._why_lacking = {**self._why_lacking, capability: reason}

    def _lacks(self, capability: Capability, feature: str) -> str:
        others = registry.backends_with(capability)
        advice = f"Backends that have it: {', '.join(others)}." if others else "No backend has it."
        if capability in type(self).capabilities:
            options = "` or `".join(self.config._options_for("narrows"))
            advice = f"The backend has it, but an option like `{options}` takes it away."
        advice = self._why_lacking.get(capability, f"{advice} See `runtime matrix`.")
        return (
            f"{feature} needs the capability {capability}, which this {self.config.type} runtime "
            f"lacks. {advice}"
        )

    def _refuse(self, capability: Capability, feature: str) -> NoReturn:
        self._require(capability, feature)
        raise SandboxError(
            f"The {self.config.type} backend declares {capability} but does not implement "
            f"{feature}. Report this to its maintainers."
        )

    def _require(self, capability: Capability, feature: str) -> None:
        if capability not in self.capabilities:
            raise Unsupported(self._lacks(capability, feature))

    def _require_owner(self, capability: Capability, feature: str) -> None:
        self._require(capability, feature)
        if not self.is_owner:
            raise Unsupported(
                f"{feature} is for the owner of sandbox {self.name}, and this runtime is a "
                "visitor. Call it in the harness that owns the sandbox."
            )

    def _check_required(self) -> None:
        for capability in sorted(self._required):
            self._require(capability, "Your `require`")

    def _port(self, port: int) -> PortRequest:
        request = PortRequest(port=arguments.check_port(port))
        self._lifecycle.check_running()
        return request

    def _check_user(self, user: str) -> None:
        if Capability.USER_SWITCHING not in self.capabilities and not self._is_default_user(user):
            message = self._lacks(Capability.USER_SWITCHING, f"Acting as user {user!r}")
            raise UnsupportedOption(message, "user")

    def _user(self, user: User | None) -> str | None:
        if user is None:
            return self._defaults.user
        name = arguments.check_user(user)
        self._check_user(name)
        return name if Capability.USER_SWITCHING in self.capabilities else None

    def _path(self, given: str) -> str:
        """Make a path absolute, but for a `~`. Call it last: only a start fixes the workdir."""
        self._lifecycle.check_running()
        return paths.joined(paths.joined(self.workdir, self._defaults.cwd), given)

    async def _absolute(self, path: StrPath, user: str | None, what: str = "path") -> str:
        found = self._path(arguments.check_path(path, what))
        return await self._in_home(found, user, self._defaults.env) if found[0] == "~" else found

    async def _placed(self, request: CommandRequest) -> CommandRequest:
        """Give a command whose `cwd` has a `~` an absolute one."""
        if request.cwd[0] != "~":
            return request
        return replace(request, cwd=await self._in_home(request.cwd, request.user, request.env))

    async def _in_home(self, path: str, user: str | None, env: Env) -> str:
        """The home is the HOME that a command would have, so that `~` means the same to both."""
        home = env.get("HOME") or await (await self._twin._file_operations()).home(user)
        return paths.in_home(home, path)

    def _command(
        self,
        argv: Sequence[StrPath],
        cwd: StrPath | None,
        env: Env | None,
        user: User | None,
        data: Data | str | None = None,
        timeout: Seconds | None = None,
        max_output: int | None = None,
    ) -> CommandRequest:
        words = arguments.check_argv(argv)
        variables = {**self._defaults.env, **arguments.check_env(env)}
        arguments.check_command_size(words, variables)
        return CommandRequest(
            argv=words,
            env=variables,
            user=self._user(user),
            input=None if data is None else input_bytes(data),
            timeout=arguments.parse_duration(timeout, "timeout"),
            max_output=arguments.check_limit(max_output, "max_output"),
            cwd=self._path("" if cwd is None else arguments.check_path(cwd, "cwd")),
        )
