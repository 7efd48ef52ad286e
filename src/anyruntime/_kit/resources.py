"""Creating and removing one thing outside this process, with no moment at which it can leak.

The watchdog hears of a resource before the request that creates it is sent, and forgets it only
once its removal is confirmed.
"""

from __future__ import annotations

import asyncio
import atexit
import os
import pickle
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from enum import IntEnum
from functools import partial
from typing import Any, ClassVar, TypeVar

from .._core.errors import AuthError, ConfigError, RemovalFailed, lacks_descriptors, printable
from .._core.events import log
from .._core.retries import poll, retrying
from .._core.tasks import cancel_all, start_task
from .._core.watchdog import watchdog
from .background import BackgroundRemovals

T = TypeVar("T")


# A create that was never answered may still take effect for this many seconds.
_LATEST_CREATE = 600.0
_LOOKS_WHEN_IN_DOUBT = 3
# The error of a failed create waits for those looks, so each is retried only this long.
_RETRY_TIME_IN_DOUBT = 2.0
# Nobody waits for the watchdog, so it does not share its harness's haste.
_WATCHDOG_TIMEOUT = 60.0
# A later try holds up the removal of another resource, so it is short and is not made often.
_LATER_TRY_TIMEOUT, _LATER_TRY_INTERVAL = 5.0, 60.0
# There may be no later removal to retry one in the background, so a quick failure is not final.
_TRIES_IN_BACKGROUND, _RETRY_TIME_IN_BACKGROUND = 3, 2.0
_LONGEST_PAUSE_WHILE_LINGERING = 30.0
_MAIN_SCRIPT = ("__main__", "__mp_main__")

# These are the removals that were not confirmed, oldest first. The watchdog acts only after the
# harness, which may run for days, so each removal that succeeds also tries these again.
_backlog: dict[str, OwnedResource] = {}
os.register_at_fork(after_in_child=_backlog.clear)
_background: BackgroundRemovals[OwnedResource] = BackgroundRemovals()
atexit.register(_background.wait)  # The loop of the blocking API never ends.


class _State(IntEnum):
    """What is known of a resource. A further request to create it never lowers this."""

    UNOWNED = 0
    IN_DOUBT = 1
    EXISTS = 2


class OwnedResource(ABC):
    """A container, a VM, a network or anything else that must not outlive this process.

    A subclass implements `_delete`. If this process dies, a watchdog calls that on a pickled
    copy, so the class must be importable and its attributes must pickle.
    """

    kind: ClassVar[str] = "resource"
    """What messages call it."""
    patience: ClassVar[float] = 60.0
    """For how many seconds the watchdog tries to remove it."""
    pauses: ClassVar[tuple[float, float]] = (0.005, 0.5)
    """The first and the longest pause between the tries of a removal, in seconds."""
    __linger: float | None = None
    _may_come_back_until = 0.0
    """An abandoned request may add to it until this monotonic time, so it stays owned that long."""

    def __init__(self, name: str, *, timeout: float = 60.0, location: Hashable = None) -> None:
        """`name` is unique within the class, and `timeout` bounds the retries of a removal.

        `location` stands for its engine or account. A removal that succeeds shows that the
        location works, so one that failed there earlier is then tried again.
        """
        self.name, self.timeout = name, timeout
        self.__location, self.__state = location, _State.UNOWNED
        self.__key = f"{type(self).__module__}.{type(self).__qualname__} {name}"
        self.__request: asyncio.Task[Any] | None = None
        self.__doubt_ends = self.__next_try = 0.0
        self.__owner_pid: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_OwnedResource__request": None, "_OwnedResource__owner_pid": None}

    @abstractmethod
    async def _delete(self) -> bool:
        """Try once to remove it, and return whether there was one.

        It must find the resource by `name`, as the reply with an id may have been lost.
        """

    def _was_refused(self, error: Exception) -> bool:
        """Whether this error of a create shows that its request made nothing, and never will."""
        return False

    def _is_transient(self, error: Exception) -> bool:
        """Whether `_delete` should be tried again after this error."""
        return isinstance(error, ConnectionError | TimeoutError)

    async def _is_running(self) -> bool:
        """For `let_linger`: whether its sandbox still runs. It must find that by `name`."""
        return False

    @property
    def is_owned(self) -> bool:
        """Whether this process has to remove it."""
        return self.__state is not _State.UNOWNED

    @property
    def linger(self) -> float | None:
        """What `let_linger` has set."""
        return self.__linger

    async def create(self, request: Callable[[], Awaitable[T]]) -> T:
        """Own the resource, then await `request()`, which creates it or changes it.

        A service finishes a request whether or not we wait. So it goes on if the caller is
        cancelled, and `remove` waits for it. The request must have a deadline of its own.
        """
        before = self.__state

        async def send() -> T:
            try:
                result = await request()
            except Exception as error:
                if before is _State.UNOWNED and self._was_refused(error):
                    self.disown()
                raise
            self.own()
            return result

        self.__enter(max(before, _State.IN_DOUBT))
        self.__request = sending = start_task(send())
        self.__doubt_ends = 0.0
        await asyncio.wait([sending])
        return sending.result()

    def own(self) -> None:
        """Own a resource that exists. Call it again to show the watchdog a changed attribute."""
        self.__enter(_State.EXISTS)

    def disown(self) -> None:
        """Let it outlive this process. `remove` then does nothing."""
        self.__state = _State.UNOWNED
        _backlog.pop(self.__key, None)
        watchdog.forget(self.__key)

    def let_linger(self, seconds: float | None) -> None:
        """If this process dies, have it removed only once its sandbox has ended itself.

        `seconds` is how long that waits for a new owner. None takes this back.
        """
        if seconds != self.__linger:
            self.__linger = seconds
            if self.is_owned:
                self.__enter(self.__state)

    def hand_over(self) -> None:
        """Disown it, and have another process do at once what the watchdog would do."""
        if self.is_owned:
            watchdog.hand_over(self.__key)
            self.disown()

    async def outlast(self) -> bool:
        """Wait until a lingering sandbox has ended. Return False if it must be left alone.

        The watchdog calls this first. Another harness may own the sandbox by now, and a later
        watchdog takes this one's place.
        """
        if not (linger := self.__linger):
            return True

        from .turns import Turn  # Only a watchdog needs what it imports.

        turn, has_ended = Turn(self.__key), False

        async def need_not_wait() -> bool:
            nonlocal has_ended
            ask = retrying(Exception, seconds=linger + self.patience, pause=1, longest=longest)
            has_ended = not await ask(self._is_running)
            return has_ended or turn.is_over

        longest = min(max(1.0, linger / 20), _LONGEST_PAUSE_WHILE_LINGERING)
        try:
            with suppress(Exception):
                await poll(need_not_wait, pause=0.25, growth=1.25, longest=longest)
        finally:
            turn.end()
        return has_ended

    async def remove(self, *, grace: float | None = None) -> None:
        """Remove it if it is owned, however far its creation got. Safe to repeat.

        A request that is under way gets `grace` seconds to finish, or all that it needs. After
        RemovalFailed, or a warning that a create is still in doubt, the resource stays owned.
        A forked child leaves its parent's alone.
        """
        if self.__owner_pid not in (None, os.getpid()):  # The watchdog's copy has none.
            return
        if self.__request and not self.__request.done():
            await asyncio.wait([self.__request], timeout=grace)
            await cancel_all([self.__request])
        if self.__state is _State.UNOWNED:
            return
        began = time.monotonic()
        try:
            if self.__state is _State.EXISTS:
                await self.delete()
            elif not await self.__delete_if_made():
                log.warning("It is not known whether %s %s was made.", self.kind, self.name)
                return
            if began < self._may_come_back_until:
                self.__next_try = self._may_come_back_until
            else:
                self.disown()
        finally:
            self.__queue()
        self.__queue_stranded()
        give_up_at = time.monotonic() + _LATER_TRY_TIMEOUT
        while time.monotonic() < give_up_at and (earlier := self.__next_in_backlog()):
            await earlier.__try_again()

    async def remove_in_background(self) -> None:
        """Begin `remove`, and return. Call it once nothing that is left can run or cost money.

        It waits for the removal if many are under way, or if this process has closed an event
        loop under one. A loop that is shut down waits too, as does a process that ends. After up
        to three tries a failure is logged, and is tried again later like any other.
        """

        async def remove_or_warn() -> None:
            seconds = _RETRY_TIME_IN_BACKGROUND
            retry = retrying(
                RemovalFailed, attempts=_TRIES_IN_BACKGROUND, seconds=seconds, pause=0.1
            )
            try:
                await retry(self.remove)
            except (RemovalFailed, AuthError) as error:
                log.warning("%s", error)

        self.__queue_stranded()
        await _background.begin(self, remove_or_warn)

    @classmethod
    def names_in_background(cls) -> set[str]:
        """Return the names of this class that are being removed, for a listing to leave out."""
        cls.__queue_stranded()
        return {each.name for each in list(_background.running.values()) if isinstance(each, cls)}

    @classmethod
    async def finish_removals(cls, location: Hashable = None) -> None:
        """Wait for this class's removals in the background there, to remove what they rest on."""
        for task, each in (_background.running | _background.stranded).items():
            if not isinstance(each, cls) or each.__location != location:
                continue
            if each.__state is _State.UNOWNED and task in _background.stranded:
                continue
            if task.get_loop() is asyncio.get_running_loop():
                await asyncio.wait([task])
            else:  # That loop may not be running.
                with suppress(RemovalFailed, AuthError):
                    await each.delete()

    async def delete(self, *, timeout: float | None = None) -> bool:
        """Remove it whoever owns it, as `gc` does, and return whether there was one.

        `timeout` bounds the retries, in place of its own. Raises RemovalFailed once they are
        over, or AuthError if credentials are rejected.
        """

        def is_transient(error: BaseException) -> bool:
            # A descriptor comes free once a stream has closed, or another request has ended.
            return isinstance(error, Exception) and (
                self._is_transient(error) or lacks_descriptors(error)
            )

        seconds, (first, longest) = self.timeout if timeout is None else timeout, self.pauses
        retry = retrying(is_transient, seconds=seconds, pause=first, growth=1.3, longest=longest)
        try:
            return await retry(self._delete)
        except (AuthError, ConfigError, RemovalFailed):
            raise
        except Exception as error:
            cause = printable(str(error) or type(error).__name__).rstrip(".")
            raise RemovalFailed(
                f"The removal of {self.kind} {printable(self.name, 200)} is not confirmed: "
                f"{cause}. It may still exist, so try again."
            ) from error

    async def remove_orphan(self) -> None:
        """Remove it once its owner has died. The watchdog calls this on its copy."""

        async def attempt() -> bool:
            with suppress(Exception):
                return await self._delete() or self.__state is not _State.IN_DOUBT
            return False

        self.timeout, seconds = _WATCHDOG_TIMEOUT, self.patience
        if not await poll(attempt, seconds=seconds, pause=0.25, growth=1.25, longest=seconds / 12):
            raise RemovalFailed(f"The watchdog could not remove {self.kind} {self.name}.")

    def __enter(self, state: _State) -> None:
        """If the watchdog cannot be told, the state stays as it was."""
        if type(self).__module__ in _MAIN_SCRIPT and self.__state is _State.UNOWNED:
            log.warning(
                "The watchdog cannot import %s, so %s would outlive a crash. "
                "Move that class from the main script into a module.",
                type(self).__name__,
                self.name,
            )
        before, self.__state, self.__owner_pid = self.__state, state, os.getpid()
        try:
            watchdog.watch(self.__key, pickle.dumps(self))
        except Exception:
            self.__state = before
            raise
        _backlog.pop(self.__key, None)  # An earlier one of this name would now remove this one.

    async def __delete_if_made(self) -> bool:
        self.__doubt_ends = self.__doubt_ends or time.monotonic() + _LATEST_CREATE
        look = partial(self.delete, timeout=min(self.timeout, _RETRY_TIME_IN_DOUBT))
        with suppress(RemovalFailed, AuthError):
            return bool(await poll(look, attempts=_LOOKS_WHEN_IN_DOUBT, pause=0.5, growth=3))
        return False

    def __queue(self) -> None:
        if self.__state is not _State.UNOWNED:
            _backlog[self.__key] = self

    @staticmethod
    def __queue_stranded() -> None:
        for resource in _background.take_from_closed_loops():
            resource.__queue()

    def __next_in_backlog(self) -> OwnedResource | None:
        near = (each for each in list(_backlog.values()) if each.__location == self.__location)
        return next((each for each in near if each.__next_try <= time.monotonic()), None)

    async def __try_again(self) -> None:
        _backlog.pop(self.__key, None)
        is_settled = self.__state is not _State.IN_DOUBT or time.monotonic() > self.__doubt_ends
        is_last = time.monotonic() >= self._may_come_back_until
        self.__next_try = time.monotonic() + _LATER_TRY_INTERVAL
        try:
            with suppress(Exception):  # Its failure has been reported already.
                was_there = await asyncio.wait_for(self._delete(), _LATER_TRY_TIMEOUT)
                if is_last and (was_there or is_settled):
                    self.disown()
        finally:
            self.__queue()
