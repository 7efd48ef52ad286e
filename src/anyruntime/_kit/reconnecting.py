"""The base class for backends whose sandboxes outlive a stream, and with `linger` a harness."""

from __future__ import annotations

import asyncio
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from .._channel.call import Call, Refused
from .._channel.egress import Egress
from .._channel.link import Link
from .._channel.networking import Networking
from .._channel.resumable_link import ResumableLink
from .._channel.runtime import (
    RUN_LOADER,
    ChannelRuntime,
    Connection,
    ConnectRequest,
    Door,
    RouteRequest,
)
from .._core.capabilities import Capability
from .._core.errors import (
    ConfigError,
    MachineLacks,
    SandboxError,
    SandboxUnreachable,
    Unsupported,
    gone,
    printable,
)
from .._core.events import log
from .._core.loop_end import after_last_task
from .._core.owner import KEY_LABEL, LINGER_LABEL, Owner, SandboxInfo
from .._core.requests import NetworkRequest
from .._core.tasks import on_failure, start_task
from .._guest.framing import STREAMS_OF_A_HARNESS, ProtocolError
from .keys import Secret
from .knocking import knock
from .record import Record, fetch_record, options_to_record, owned_here
from .resources import OwnedResource

# The guest waits this much longer for a cut to heal than we do, as it may notice the cut first.
_GUESTS_PATIENCE = 1.25
_MOST_HARNESSES = 2**24
# Otherwise a harness that connects over a network, and then vanishes, would stay for ever.
_ORPHAN_TIMEOUT = 180.0
_OTHER_VERSION = "another version of anyruntime started it, which alone can connect to it"


@dataclass(frozen=True, kw_only=True)
class AdoptRequest:
    facts: Mapping[str, Any] = field(repr=False)
    """What the first harness gave as its door's `facts`."""


class ReconnectingRuntime(ChannelRuntime):
    """A ChannelRuntime that can open further streams to its guest, which gives it `reconnect`.

    `_connect` stores `_reconnect_labels` with the sandbox, and returns a Connection with a Door.
    `_destroy` is also called on a sandbox that is to stay, whose resources are then not owned.
    """

    _can_reconnect = True
    _dials_door = False
    """True if `_dial_guest` returns a stream to the door itself, and not to a Python."""
    _is_vm = False
    _only_observes = False
    """True for a visitor from `observe`."""
    _harness_number = 0
    __connection: Mapping[str, Any] | None = None
    """This is for the record. A sandbox with no door has none."""
    __facts: Mapping[str, Any]
    __is_ending = False
    """Whether we have told the guest to end. It refuses if we are no longer its owner."""
    __is_leaving = False
    """Whether the sandbox is to stay when this runtime stops. Nothing sets it back."""

    @abstractmethod
    async def _find_sandbox(self, sandbox: SandboxInfo) -> Door:
        """For `connect`: get ready to dial a sandbox that the provider has listed. Own nothing."""

    @abstractmethod
    async def _dial_guest(self, request: ConnectRequest) -> Link:
        """Start one more Python in the sandbox, as the guest's user, and return its stdio.

        Raise SandboxGone if the sandbox has ended, and BackendUnavailable to be called again.
        """

    @abstractmethod
    def _sandbox_resources(self) -> Sequence[OwnedResource]:
        """Return all that must go with the sandbox. Each implements `_is_running`."""

    async def _adopt(self, request: AdoptRequest) -> None:
        """For `connect`: `config` is now the sandbox's own. It is called for a visitor too."""

    @cached_property
    def _secret(self) -> Secret:
        return Secret(self._connects_to._key) if self._connects_to else Secret.new()

    @property
    def _may_linger(self) -> bool:
        return bool(self.config.linger or self.config.keep_on_error)

    def _reconnect_labels(self) -> dict[str, str]:
        """Return labels for the provider to list, which nothing in the sandbox may see."""
        return {KEY_LABEL: self._secret.label} | ({LINGER_LABEL: "yes"} if self._may_linger else {})

    # Starting.

    async def _start_or_connect(self) -> None:
        if self._connects_to:
            self.is_owner = False
            await self.__connect_to(self._connects_to)
        else:
            await super()._start_or_connect()
            if self.__connection is not None:
                await self.__take_charge()

    async def _greet_guest(self, connection: Connection, **more: object) -> dict[str, Any]:
        if not (door := connection.door):
            self.__lack_door("the Connection of its backend has no door")
            return await super()._greet_guest(connection, **more)
        link = self._carry_on(connection.link, door)
        more["door"] = {
            "key": self._secret.door_key,
            "name": self.name,
            "fd": door.fd,
            "in_vm": self._is_vm,
        }
        more |= self._terms_of_stream(door)
        answer = await super()._greet_guest(replace(connection, link=link), **more)
        if "why_no_door" in answer:
            self.__lack_door(printable(str(answer["why_no_door"]), 300))
            return answer
        self.__resume_from_now(link)
        self.__facts = door.facts
        self.__connection = {
            "workdir": connection.workdir,
            "extra_hosts": dict(connection.extra_hosts),
            "open_env": dict(connection.open_env),
            "mounts": connection.mounts,
            "orphan_timeout": connection.orphan_timeout,
        }
        return answer

    def __lack_door(self, cause: str) -> None:
        self._narrow(Capability.RECONNECT, f"No harness could get back in: {cause}.")
        if self._may_linger:
            option = "linger" if self.config.linger else "keep_on_error"
            raise MachineLacks(self._lacks(Capability.RECONNECT, f"The option {option!r}"), option)

    def _terms_of_stream(self, door: Door) -> dict[str, object]:
        patience = self.config.response_timeout * _GUESTS_PATIENCE
        return {"resume_within": patience if door.resumes else None}

    def _carry_on(self, link: Link, door: Door) -> Link:
        timeout = self.config.response_timeout
        return ResumableLink(link, self.name, timeout) if door.resumes else link

    def __resume_from_now(self, link: Link) -> None:
        if isinstance(link, ResumableLink):
            link.knock = partial(self.__knock, resume=self._harness_number)

    async def __knock(
        self, message: dict[str, Any], **more: object
    ) -> tuple[Link, dict[str, Any], bytes]:
        link, key = await self._dial_guest(RUN_LOADER), self._secret.door_key
        async with on_failure(link.close):
            answer = knock(link, self.name, key, message | more, is_at_door=self._dials_door)
            return link, *await answer

    # The record that the guest keeps for the next harness.

    async def __take_charge(self) -> None:
        """A start waits for the guest only if it must then outlive us."""
        call = await self.__remember(self.config.linger)
        owned_here.add((self.name, self._harness_number))
        if self.config.linger:
            await self.__result_of(call)

    async def __remember(self, linger: float | None) -> Call:
        assert self.__connection
        record = Record(
            options=options_to_record(self.config, network=self._egress.network, linger=linger),
            connection=self.__connection,
            facts=self.__facts,
            capabilities=sorted(self.capabilities),
            guest_account=self._guest_account,
            is_on_gvisor=self._guest_is_on_gvisor,
            proxy_port=self._networking.proxy_port,
            owner_number=self._harness_number,
            owner_label=Owner.current().label() if self._connects_to else None,
        )
        request = {
            "op": "remember",
            "visitor_env": await self._networking.variables(self._channel),
            "record": self._secret.seal(vars(record)),
            "linger": linger,
        }
        for resource in self._sandbox_resources():  # They must be spared before it lingers.
            resource.let_linger(linger)
        call = self._channel.open(request, is_activity=False)
        self._channel.flush()
        return call

    async def __recall(self) -> Record:
        fields = await fetch_record(partial(self.__ask, "recall"), self._secret)
        if fields is None:
            raise self._channel.reject(ProtocolError("a record that no harness has sealed"))
        try:
            return Record(**fields)
        except TypeError:
            raise self.__cannot_enter(_OTHER_VERSION) from None

    async def __ask(self, operation: str, **arguments: object) -> dict[str, Any]:
        request = {"op": operation, **arguments}
        return await self.__result_of(self._channel.open(request, is_activity=False))

    async def __result_of(self, call: Call) -> dict[str, Any]:
        try:
            return await call.result()
        except Refused:
            raise self._channel.give_up("its guest does not take us for its owner") from None

    # Connecting.

    async def __connect_to(self, sandbox: SandboxInfo) -> None:
        if not self._secret.fits_our_guest:
            unless = "" if sandbox._key else "it is a Compose project, or "
            raise self.__cannot_enter(unless + _OTHER_VERSION)
        # A visit resets the platform's idle timeout, which may be all that is left to end the VM.
        if self._only_observes and self._is_vm and sandbox.owner_state != "alive":
            raise self.__cannot_enter("its harness is not known to be alive")
        seconds = self.config.start_timeout
        try:
            async with asyncio.timeout(seconds):
                door = await self._find_sandbox(sandbox)
                if self._only_observes:
                    await self.__observe(door)
                    return
                await self.__enter(door)
                record = await self.__claim(sandbox)
        except TimeoutError:
            raise SandboxUnreachable(
                f"Sandbox {self.name} gave no answer in {seconds:g} s (`start_timeout`). "
                "It may be paused or overloaded."
            ) from None
        self.__take_record(record)
        await self._adopt(AdoptRequest(facts=record.facts))
        if self.is_owner:
            await self.__take_over()

    def __cannot_enter(self, cause: str) -> Unsupported:
        return Unsupported(f"Sandbox {self.name} cannot be entered: {cause}.")

    async def __observe(self, door: Door) -> None:
        """A harness that makes no claim stays a visitor, and leaves every deadline as it is."""
        timeout = _ORPHAN_TIMEOUT if door.resumes else None
        await self.__enter(door, orphan_timeout=timeout)
        self._beat_within(timeout)

    async def __enter(self, door: Door, **terms: object) -> None:
        link, answer, rest = await self.__knock(self._terms_of_stream(door) | terms)
        self._link, number = link, answer.get("number")
        if rest or type(number) is not int or not 0 < number < _MOST_HARNESSES:
            raise gone(self.name, "lost", "its guest gave an impossible answer")
        self._harness_number, link = number, self._carry_on(link, door)
        self.__resume_from_now(link)
        self._make_channel(link, number * STREAMS_OF_A_HARNESS + 1)

    async def __claim(self, sandbox: SandboxInfo) -> Record:
        """Become the owner if there is none, and return the latest record."""
        record = await self.__recall()
        self.capabilities = frozenset(map(Capability, record.capabilities))
        self._check_required()
        timeout = record.connection["orphan_timeout"]
        timeout = timeout or (_ORPHAN_TIMEOUT if isinstance(self._link, ResumableLink) else None)
        self._beat_within(timeout)
        gone_owner = record.owner_number if record.has_owner_gone(sandbox) else None
        answer = await self.__ask("claim", gone_owner=gone_owner, orphan_timeout=timeout)
        if answer.get("is_owner") is not True:
            return record
        record = await self.__recall()
        # No sandbox that lacks `linger` is ever free, whatever its guest says.
        self.is_owner = bool(record.options["linger"])
        if type(left := answer.get("lifetime")) is float and 0 <= left < float("inf"):
            self._watch_lifetime(left)
        return record

    def __take_record(self, record: Record) -> None:
        assert self._link
        try:
            config = type(self.config)(**{**record.options, **self.config._given()})
            connection = Connection(link=self._link, **record.connection)
        except (ConfigError, TypeError) as error:
            raise Unsupported(
                f"Sandbox {self.name} cannot be entered with this backend or version: {error}"
            ) from None
        self._take_config(config)
        self._guest_account = record.guest_account[0], record.guest_account[1]
        self._guest_is_on_gvisor = record.is_on_gvisor
        self.__connection, self.__facts = record.connection, record.facts
        self._egress = Egress(self.name, config.network)
        # A proxy of a visitor's own would stay open after the owner had tightened the policy.
        egress = self._egress if self.is_owner and not self._is_vm else None
        self._networking = Networking(self._current_channel, egress, record.proxy_port)
        self._take_connection(connection)

    async def __take_over(self) -> None:
        for resource in self._sandbox_resources():
            resource.let_linger(self.config.linger)
            resource.own()
        if Capability.NETWORK_POLICY in self.capabilities:  # An owner may have died in a change.
            await self._restore_policy()
        await self._networking.take_over(self._channel)
        await self.__take_charge()

    async def _restore_policy(self) -> None:
        await self._set_route(RouteRequest(is_open=self.config.network == "open"))

    # Running.

    async def _change_policy(self, request: NetworkRequest) -> None:
        await super()._set_network(request)

    async def _confirm_ownership(self) -> None:
        if self.config.linger:  # A guest answers no harness that it has given up.
            await self.__ask("ping")

    async def _set_network(self, request: NetworkRequest) -> None:
        await self._confirm_ownership()
        await self._change_policy(request)
        if self.__connection is not None:
            await self.__result_of(await self.__remember(self.config.linger))

    async def _change_lifetime(self, seconds: float) -> None:
        self._watch_lifetime(None)
        await self.__ask("set_lifetime", seconds=seconds)
        self._watch_lifetime(seconds)

    def _enforce_lifetime(self) -> None:
        """If we were suspended, a new owner may have moved the deadline. So the guest is asked."""
        channel = self._channel

        async def end_if_ours() -> None:
            await self.__result_of(channel.open({"op": "set_lifetime", "seconds": 0.001}))
            channel.end("lifetime")

        if self.config.linger:
            start_task(end_if_ours())
        else:
            channel.end("lifetime")

    # Leaving.

    @property
    def __is_dismissed(self) -> bool:
        """Whether the guest has given this harness up, so that another may be the owner."""
        return bool(self._link and self._link._is_dismissed)

    async def _is_door_shut(self) -> bool:
        return bool((await self.__ask("check_door")).get("is_shut"))

    async def _check_way_back(self) -> None:
        if self.is_owner and await self._is_door_shut():
            raise Unsupported(
                f"Nobody could connect to sandbox {self.name} again: its Python has been removed, "
                "or users other than root can now change it. This runtime is still its owner."
            )

    async def _prepare_to_leave(self, linger: float | None) -> None:
        if self.is_owner:
            self.__is_leaving = bool(self.config.linger)
            remembering = await self.__remember(linger)
            self.__is_leaving = True
            await self.__result_of(remembering)
        await self.__ask("leave")

    def _on_end(self, error: SandboxError, loop_closing: bool) -> None:
        """Once its stream has closed, a sandbox that lingers may have another owner."""
        owned_here.discard((self.name, self._harness_number))
        lingers = self.config.linger and self._lifecycle.has_started
        is_wanted = not self.__is_ending or self.__is_dismissed
        if lingers and is_wanted and isinstance(error, SandboxUnreachable):
            self.__is_leaving, error = True, gone(self.name, "lost")
            error.args = (f"Contact with sandbox {self.name} was lost. Use connect() to go on.",)
            if self.is_owner:
                log.warning("%s It is left to linger.", error)
        if lingers and loop_closing and not self.__is_ending:
            self.__is_leaving = True
            after_last_task(self._lifecycle.stop_as_dropped)
        super()._on_end(error, loop_closing)

    async def _stop(self) -> None:
        if self.__connection is not None or self._connects_to:
            is_failed_connect = self._connects_to and not self._was_returned
            if is_failed_connect or (self.config.linger and self._lifecycle.is_dropped):
                self.__is_leaving = True
            await self.__say_goodbye()
            if self.config.linger and self.__is_dismissed:
                self.__is_leaving = True
            for resource in self._sandbox_resources() if self.is_owner else ():
                self.__settle(resource)
        await super()._stop()

    async def __say_goodbye(self) -> None:
        """The end of the stream alone would leave a guest waiting that lingers or can resume."""
        if not hasattr(self, "_channel") or self._channel.has_ended:
            return
        stays = self.__is_leaving or not self.is_owner
        if self._lifecycle.is_detached:
            self._channel.fail(self._lifecycle.why_gone())
        elif stays or self.config.linger or type(self._link) is ResumableLink:
            self.__is_ending = not stays
            call = self._channel.open({"op": "leave" if stays else "end"}, is_activity=False)
            self._channel.flush()
            if self._only_observes:  # It holds nothing there, so a stuck guest need not hold it up.
                return
            if stays:
                await call.settle()
            elif self.config.linger:  # The answer may be that another harness is the owner by now.
                with suppress(SandboxError, Refused, TimeoutError):
                    await asyncio.wait_for(call.result(), self.config.response_timeout)

    def __settle(self, resource: OwnedResource) -> None:
        if not self.__is_leaving:
            resource.let_linger(None)
            return
        try:
            resource.hand_over()
        except OSError as error:  # It must not be removed, so what it leaves is for `gc`.
            log.warning("Nothing will clean up after sandbox %s: %s", self.name, error)
            resource.disown()
