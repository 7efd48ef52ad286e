"""The base class for VMs of a hosted service, which hold no stream while they are quiet."""

from __future__ import annotations

import asyncio
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress

from .._channel.boot import PYTHON_OPTIONS
from .._channel.link import Link
from .._channel.networking import Networking
from .._channel.parking_link import ParkingLink
from .._channel.runtime import Door
from .._core.config import RuntimeConfig
from .._core.errors import AuthError, BackendUnavailable, SandboxError, SandboxUnreachable
from .._core.loop_end import AtLoopEnd
from .._core.requests import NetworkRequest
from .._core.retries import retrying
from .._core.tasks import as_tasks, silent_at_most
from .._guest.framing import door_address
from .reconnecting import ReconnectingRuntime

# A stream is closed after this many quiet seconds, and before the channel would ping.
_QUIET, _QUIET_SHARE_OF_TIMEOUT = 5.0, 0.1
_LONGEST_BETWEEN_BEATS = 60.0
# Several beats can fail before the guest gives its harness up.
_TIME_FOR_BEAT, _PAUSE_AFTER_FAILED_BEAT = 20.0, 5.0

# It exits with 0 for a yes, and with 3 if no guest listens.
_SAY = (
    "import _socket,posix;s=_socket.socket(_socket.AF_UNIX);"
    "s.connect_ex({as_user!a} if posix.getuid() else {as_root!a}) and posix._exit(3);"
    "s.send({line!a});posix._exit(0 if s.recv(1) else 2)"
)


def _saying(sandbox: str, words: str) -> tuple[str, ...]:
    addresses = {"as_user": door_address(1, sandbox), "as_root": door_address(0, sandbox)}
    return *PYTHON_OPTIONS, "-c", _SAY.format(**addresses, line=f"- {words}\n".encode())


def _is_transient(error: BaseException) -> bool:
    is_outage = isinstance(error, SandboxUnreachable | BackendUnavailable)
    return is_outage and not isinstance(error, AuthError)


class HostedRuntime(ReconnectingRuntime):
    """A ReconnectingRuntime on a VM whose platform enforces the policy, and runs short programs.

    Its `Door` must resume, and the Python of its hooks must be one that only root can change.
    """

    billed = _is_vm = True
    NO_GUEST = 3
    """The exit code of the programs of `_ask_args` and `_farewell_args` if the guest has ended."""
    __at_loop_end: AtLoopEnd | None = None

    def __init__(self, config: RuntimeConfig) -> None:
        super().__init__(config)
        self._networking = Networking(self._current_channel, None)

    @abstractmethod
    async def _run_python(self, python_args: Sequence[str]) -> int:
        """Run a short program as the guest's user, and return its exit code.

        It must keep the platform from counting the VM as idle. If that Python is known to have been
        removed, return NO_GUEST.
        """

    @abstractmethod
    async def _wait_for_python(self, python_args: Sequence[str], quiet_since: float) -> None:
        """Run a program as the guest's user, and return once it has exited, holding no stream.

        `quiet_since` is a time of the event loop, by which to space out polls. It is safe to return
        early or to raise, which opens a stream again.
        """

    @abstractmethod
    async def _enforce_policy(self, request: NetworkRequest) -> None:
        """Return once the platform applies it. If that stays in doubt, end the sandbox."""

    @abstractmethod
    async def _restore_policy(self) -> None:
        """For a new owner: have the platform apply `config.network`. A failure ends nothing."""

    def _ask_args(self) -> tuple[str, ...]:
        """Return Python's arguments for a program that exits with 0 if the guest runs."""
        return self.__say("ask")

    def _farewell_args(self) -> tuple[str, ...]:
        """The same, but it also says that this harness has gone, which no closed stream shows."""
        return self.__say("gone")

    def __say(self, word: str, received: int = 0, sent: int = 0) -> tuple[str, ...]:
        return _saying(self.name, f"{word} {self._harness_number} {received} {sent}")

    @staticmethod
    def _starters_farewell_args(sandbox: str) -> tuple[str, ...]:
        """The farewell of the harness that has started a sandbox, for `gc`."""
        return _saying(sandbox, "gone 0 0 0")

    async def _start_or_connect(self) -> None:
        await super()._start_or_connect()
        if not self.config.linger:  # The bill would run until this process ends.
            self.__at_loop_end = AtLoopEnd(self._lifecycle.stop_as_dropped)

    async def _stop(self) -> None:
        if self.__at_loop_end:
            self.__at_loop_end.cancel()
        await super()._stop()

    async def _alive(self) -> bool:
        """No stream is opened for a guest with no news, as failing to would end the sandbox."""
        if isinstance(link := self._link, ParkingLink) and link._is_parked:
            retry = retrying(_is_transient, pause=0.2, longest=2)
            try:
                async with silent_at_most(self.config.response_timeout):
                    if await retry(self._run_python, self.__say("beat", *link.counts)) == 0:
                        return True
            except (SandboxError, TimeoutError):
                return False
        return await super()._alive()

    async def _is_door_shut(self) -> bool:
        """The guest cannot know whether the Python of our hooks is still there.

        That is tried first, as without it no stream can be opened to ask the guest. The program
        is empty, so that a guest which has ended is not taken for a missing Python.
        """
        with suppress(SandboxUnreachable, BackendUnavailable):
            if await self._run_python((*PYTHON_OPTIONS, "-c", "pass")) == self.NO_GUEST:
                return True
        return await super()._is_door_shut()

    async def _change_policy(self, request: NetworkRequest) -> None:
        async with self._kept_awake():
            await self._enforce_policy(request)
        await self._egress.change(request.policy)

    def _terms_of_stream(self, door: Door) -> dict[str, object]:
        return super()._terms_of_stream(door) | {"parks": True}

    @property
    def __quiet(self) -> float:
        return min(_QUIET, self.config.response_timeout * _QUIET_SHARE_OF_TIMEOUT)

    def _carry_on(self, link: Link, door: Door) -> Link:
        return ParkingLink(
            link,
            self.name,
            self.config.response_timeout,
            quiet=self.__quiet,
            # A connection from the sandbox must not wait for a poll.
            may_park=lambda: not self._channel.serves_sandbox,
            wait_for_news=self.__wait_for_news,
        )

    async def __wait_for_news(self, received: int, sent: int) -> None:
        async with as_tasks(self.__watch(received, sent), self.__beat(received, sent)) as tasks:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)

    async def __watch(self, received: int, sent: int) -> None:
        """With no call open, the only news to come is that the guest has idled out."""
        loop, idle_timeout = asyncio.get_running_loop(), self.config.idle_timeout
        if not self._channel.is_busy:
            if not (idle_timeout and self.is_owner):
                await loop.create_future()
            await asyncio.sleep(self._channel.last_active() + (idle_timeout or 0) - loop.time())
        await self._wait_for_python(self.__say("watch", received, sent), loop.time() - self.__quiet)

    async def __beat(self, received: int, sent: int) -> None:
        """Keep the guest from giving us up, and the VM from idling out.

        Return if the guest has news, as a command can kill the watch without the platform's notice.
        """
        if self.is_owner and not (self._channel.is_busy or self._may_linger):
            await asyncio.get_running_loop().create_future()
        pause = usual = min(_LONGEST_BETWEEN_BEATS, (self.config.idle_timeout or float("inf")) / 3)
        while True:
            await asyncio.sleep(pause)
            pause = min(usual, _PAUSE_AFTER_FAILED_BEAT)
            with suppress(SandboxUnreachable, BackendUnavailable, TimeoutError):
                async with asyncio.timeout(_TIME_FOR_BEAT):
                    if await self._run_python(self.__say("beat", received, sent)):
                        return
                pause = usual
