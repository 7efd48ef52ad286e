"""The pool itself, which matches callers with spare sandboxes and starts what is missing."""

from __future__ import annotations

import asyncio
import contextvars
import itertools
import logging
import os
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, Self

from .._core.arguments import Seconds, check_switch, parse_duration
from .._core.config import RuntimeConfig
from .._core.errors import (
    AuthError,
    ConfigError,
    PoolTimeout,
    RemovalFailed,
    SandboxError,
    WrongType,
)
from .._core.factory import DEFAULT_SPEC, Spec, create
from .._core.forks import detach_from_parent
from .._core.runtime import Runtime
from .._core.tasks import cancel_all, to_the_end
from .._core.twins import DropWatch, twin_of
from ._factory import SandboxFactory, Setup, SetupFailed, is_transient
from ._limit import PoolLimit, check_count, check_limit
from ._scheduler import Counts, Report, Scheduler

_log = logging.getLogger("anyruntime.pool")

_NOT_EMPTIED = "The pool could not remove all that it made"

_CHECK_EVERY, _CHECK_BILLED_EVERY = 2.0, 30.0
# A spare's last check may take this long, however short the caller's timeout is.
_CHECK_GRACE = 1.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0
# After this many failures in a row, the error is raised to every waiting caller.
_OUTAGE = 3

# Callers draw from this, which puts those of different pools in order.
_tickets = itertools.count()


class _Slot:
    """A slot holds one sandbox's place in the pool, from before its start until its removal."""

    task: asyncio.Task[None]
    rt: Runtime

    def __init__(self) -> None:
        self.wake = asyncio.Event()
        self.is_used = self.is_evicted = False


class Pool:
    """Keeps `size` sandboxes ready. `spec`, `require` and `options` are as for `create`.

    `setup` runs once and is snapshotted where the backend can. Otherwise, or with `setup_each`,
    it runs in every sandbox. At most `max_live` sandboxes exist at once, and at most
    `max_starting` are starting or being set up. `limit` sets the same bounds on many pools at once.
    """

    def __init__(
        self,
        spec: Spec = DEFAULT_SPEC,
        *,
        size: int = 1,
        setup: Setup | None = None,
        setup_each: bool = False,
        max_live: int | None = None,
        max_starting: int | None = 8,
        limit: PoolLimit | None = None,
        require: Iterable[str] = (),
        **options: Any,
    ) -> None:
        self._size = check_count(size, "size", 0)
        self._max_live = check_limit(max_live, "max_live")
        self._max_starting = check_limit(max_starting, "max_starting")
        if size > self._max_live:
            raise ConfigError(f"size ({size}) is more than max_live ({max_live}). Lower it.")
        if setup is not None and not callable(setup):
            raise WrongType(
                f"setup cannot be {type(setup).__name__}. Pass a function that takes a Runtime."
            )
        check_switch(setup_each, "setup_each")
        if limit is not None and not isinstance(limit, PoolLimit):
            raise WrongType(
                f"limit cannot be {type(limit).__name__}. Pass a PoolLimit, or use max_live."
            )
        self._limit = limit
        template = create(spec, require=require, **options)
        self.config, self.capabilities = template.config, template.capabilities
        self._check_every = _CHECK_BILLED_EVERY if template.billed else _CHECK_EVERY
        self._factory = SandboxFactory(template, setup, setup_each)

        self._live: set[_Slot] = set()
        self._starting: set[_Slot] = set()
        self._spares: OrderedDict[_Slot, None] = OrderedDict()
        self._reserved: set[_Slot] = set()  # These are at their last check before a caller.
        self._in_use: set[_Slot] = set()
        self._preparing: _Slot | None = None
        self._scheduler: Scheduler | None = None
        self._callers: OrderedDict[asyncio.Future[_Slot], int] = OrderedDict()
        self._warm_waiters: set[asyncio.Future[None]] = set()
        self._polls = 0
        """The number of callers who have a timeout of 0."""
        self._failures = 0
        self._timer: asyncio.TimerHandle | None = None
        self._is_paused = self._is_closed = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._closing = asyncio.Lock()
        self._pid: int | None = None
        self._drop_watch: DropWatch | None = None
        self._twin = self

    def __repr__(self) -> str:
        return f"<Pool of {self.config.type}: {self.ready} ready, {self.live} live>"

    @property
    def ready(self) -> int:
        """The number of spare sandboxes that are ready to be acquired."""
        return len(self._spares)

    @property
    def live(self) -> int:
        """The number of sandboxes that are starting, spare, in use or being destroyed."""
        return len(self._live)

    async def start(self) -> Self:
        """Begin to fill the pool, and return at once."""
        if self._loop is None:
            self._scheduler = (self._limit or PoolLimit())._scheduler_here()
            self._loop, self._context = asyncio.get_running_loop(), contextvars.copy_context()
            # Tasks and timers get the twin, so that a pool which the user has dropped is collected.
            self._pid, self._twin = os.getpid(), twin_of(self)
        self._check_open()
        self._drop_watch = self._drop_watch or DropWatch(
            self,
            f"A pool of {self.config.type} was dropped while it was open, so it is being closed. "
            "Use a `with` block, or call close().",
            self._twin._close_quietly,
        )
        self._twin._balance()
        return self

    async def warm(self) -> None:
        """Wait until `size` spares are ready, or as many as `max_live` and `limit` have room for.

        It evicts no spare of another pool.
        """
        warm: asyncio.Future[None] = self._check_open().create_future()
        self._warm_waiters.add(warm)
        self._twin._resume()
        try:
            await warm
        finally:
            self._warm_waiters.discard(warm)
            self._twin._balance()

    @asynccontextmanager
    async def acquire(
        self, timeout: Seconds | None = None, *, labels: Mapping[str, str] | None = None
    ) -> AsyncIterator[Runtime]:
        """Yield a sandbox that nobody has used. It is destroyed, in the background, on exit.

        `labels` are added to those of its events, but not to those that the backend lists. With
        `keep_on_error`, a block that fails leaves it running. Raises PoolTimeout, or the error
        that keeps sandboxes from starting.
        """
        event_labels = {} if labels is None else _check_labels(labels)
        slot = await self._twin._take(parse_duration(timeout, "timeout"))
        slot.is_used, slot.rt._event_labels = True, event_labels
        try:
            yield slot.rt
        except Exception as error:
            if self.config.keep_on_error:  # The runtime leaves its sandbox, as after its own block.
                await slot.rt.__aexit__(type(error), error, error.__traceback__)
            raise
        finally:
            if not self._is_inherited():
                slot.wake.set()
                await asyncio.sleep(0)  # Its slot begins the stop, so that any further use fails.

    async def close(self) -> None:
        """Destroy every sandbox, in use or not, and the snapshot, even if cancelled meanwhile."""
        if self._is_inherited():
            detach_from_parent(self, self._loop)
            return
        if not self._is_closed and self._loop:
            self._check_open()
        if self._drop_watch:
            self._drop_watch.cancel()
        self._mark_closed()
        await to_the_end(self._empty, _NOT_EMPTIED)

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, exc_type: object, *_: object) -> None:
        await self._close_quietly((Exception,) if exc_type else (RemovalFailed, AuthError))

    async def _close_quietly(self, logged: tuple[type[Exception], ...] = (Exception,)) -> None:
        try:
            await self.close()
        except logged as error:
            _log.warning("%s: %s", _NOT_EMPTIED, error)

    # The callers' side.

    def _is_inherited(self) -> bool:
        """Whether this is a forked child, which must leave its parent's pool alone."""
        return self._pid not in (None, os.getpid())

    def _check_open(self) -> asyncio.AbstractEventLoop:
        if self._is_inherited():
            raise SandboxError(
                "The pool belongs to the process that started it, of which this one is a fork. "
                "Make another here."
            )
        if self._is_closed:
            raise _closed()
        if self._loop is None:
            raise SandboxError("The pool has not started. Enter it, or call start() first.")
        if self._loop is not asyncio.get_running_loop():
            raise SandboxError(
                "The pool belongs to the event loop that started it. Call it from there, or use "
                "anyruntime.sync.Pool, which works from any thread."
            )
        return self._loop

    async def _take(self, timeout: float | None) -> _Slot:
        loop = self._check_open()
        began = loop.time()
        limit = max(timeout, _CHECK_GRACE) if timeout is not None and self._spares else timeout
        turn: asyncio.Future[_Slot] = loop.create_future()
        self._callers[turn] = next(_tickets)
        self._polls += limit == 0
        self._resume()
        assert self._scheduler
        self._scheduler.note_use(self)
        try:
            await asyncio.wait([turn], timeout=limit)
        except asyncio.CancelledError:
            if turn.done() and not turn.exception():
                turn.result().wake.set()  # It was not used, so it becomes a spare again.
            raise
        finally:
            self._polls -= limit == 0
            if self._callers.pop(turn, None) is not None or limit == 0:
                self._balance()
        if not turn.done():
            raise PoolTimeout(f"No sandbox was ready in {timeout:g} s: {self._why_none_is_ready()}")
        slot = turn.result()
        self._check_open()
        _log.debug("Lent sandbox %s after %.3f s", slot.rt.name, loop.time() - began)
        return slot

    def _why_none_is_ready(self) -> str:
        own = f"{self.live} are live, of which {len(self._starting)} are starting."
        if not (limit := self._limit):
            return f"{own} Raise `timeout`, `size` or `max_live`."
        return (
            f"{own} The pools that share its {limit!r} have {limit.live} live, of which "
            f"{limit.starting} are starting. Raise `timeout`, or the limit that has been reached."
        )

    def _mark_closed(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        for slot in self._live:
            slot.task.cancel()
        self._pause(None)
        self._tell_waiters(_closed(), [*self._callers])
        self._twin._balance()

    async def _empty(self) -> None:
        async with self._closing:
            await cancel_all([slot.task for slot in self._live])
            await self._factory.close()

    def _tell_waiters(self, error: BaseException, turns: list[asyncio.Future[_Slot]]) -> None:
        for turn in turns:
            del self._callers[turn]
            turn.set_exception(error)
        for warm in self._warm_waiters:
            if not warm.done():
                warm.set_exception(error)

    # Matching spares to callers.

    def _balance(self) -> None:
        """Reserve spares for waiting callers, and start what is missing. Every change calls it."""
        if not self._scheduler or self._is_inherited():
            return
        while self._spares and len(self._reserved) < len(self._callers):
            slot, _ = self._spares.popitem(last=False)
            self._reserved.add(slot)
            slot.wake.set()
        if self._warm_waiters and self._is_warm():
            self._end_warming()
        self._scheduler.update(self)

    def _end_warming(self) -> None:
        while self._warm_waiters:
            if not (warm := self._warm_waiters.pop()).done():
                warm.set_result(None)

    def _starts_due(self) -> int:
        # After a failure, one start finds out whether the others are worth making.
        spares = min(self._size, self.ready + 1) if self._failures else self._size
        wanted = len(self._callers) + (0 if self._is_paused else spares)
        missing = wanted - self.ready - len(self._reserved) - len(self._starting)
        at_once = self._max_starting
        if not self._factory.is_prepared or self._preparing in self._starting:
            missing, at_once = int(bool(self._callers) or not self._is_paused), 1
        return int(min(missing, at_once - len(self._starting), self._max_live - self.live))

    def _is_warm(self) -> bool:
        room = self._max_live - len(self._in_use)
        return self._factory.is_prepared and self.ready >= min(self._size, room)

    def _pause(self, seconds: float | None) -> None:
        """Start no spares for that long, or until the next call. Callers are still served."""
        if self._timer:
            self._timer.cancel()
        self._is_paused, self._timer = True, None
        if seconds is not None and self._loop:
            self._timer = self._loop.call_later(seconds, self._resume)

    def _resume(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._is_paused, self._timer = False, None
        self._balance()

    def _fail(self, failure: Exception) -> None:
        error = failure.error if isinstance(failure, SetupFailed) else failure
        # The text of a user's own error could hold anything.
        cause = f"setup raised {type(error).__name__}" if error is not failure else error
        _log.warning("The pool could not make a sandbox: %s", cause)
        self._failures += 1
        is_outage = self._failures >= _OUTAGE or not self._factory.is_prepared
        without_spare = [*self._callers][len(self._reserved) :]
        self._tell_waiters(error, without_spare if is_outage else without_spare[:1])
        pause = min(_SHORTEST_PAUSE * 2 ** min(self._failures - 1, 16), _LONGEST_PAUSE)
        self._pause(pause if is_transient(failure) else None)

    # What the scheduler calls.

    def _report(self) -> Report:
        live, starting = self.live, len(self._starting)
        if self._is_closed:
            return Report(Counts(live=live, starting=starting, leaving=live), is_closed=True)
        coming = self.ready + len(self._reserved) + starting
        leaving = live - coming - len(self._in_use)
        unserved, due = max(0, len(self._callers) - coming), max(0, self._starts_due())
        counts = Counts(
            live=live,
            starting=starting,
            leaving=leaving,
            preparing=int(self._preparing in self._starting),
            unserved=int(min(unserved, self._max_live - live + leaving)),
            startable=min(unserved, due),
            evicting=min(max(0, unserved - self._polls), due),
        )
        return Report(
            counts,
            ticket=self._ticket_at(coming) if counts.startable else None,
            has_spare=bool(self._spares),
            wants_spare=due > unserved,
            is_warming=bool(self._warm_waiters),
        )

    def _ticket_at(self, place: int) -> int:
        """Count from the nearer end, as thousands may be waiting."""
        tickets, behind = self._callers.values(), len(self._callers) - 1 - place
        line = reversed(tickets) if behind < place else iter(tickets)
        return next(itertools.islice(line, min(place, behind), None))

    def _start_one(self) -> None:
        self._live.add(slot := _Slot())
        self._starting.add(slot)
        if not self._factory.is_prepared:
            self._preparing = slot
        slot.task = asyncio.create_task(self._serve(slot), context=self._context.copy())
        slot.task.add_done_callback(partial(self._free_slot, slot))

    def _evict_one(self) -> None:
        slot, _ = self._spares.popitem(last=False)
        _log.info("The spare %s is evicted, as another pool's caller needs its room", slot.rt.name)
        slot.is_evicted = True
        slot.task.cancel()

    def _warm_without_room(self) -> None:
        """End `warm`, unless a spare is still on its way."""
        if not self._starting or len(self._starting) + len(self._reserved) <= len(self._callers):
            self._end_warming()

    # One sandbox's life.

    async def _serve(self, slot: _Slot) -> None:
        try:
            made = await self._factory.make()
        except Exception as error:
            self._starting.remove(slot)
            self._fail(error)
            return self._balance()
        if made is None:
            self._failures = 0
            self._starting.remove(slot)
            return self._resume()
        slot.rt, max_wait = made
        try:
            self._starting.remove(slot)
            if self._failures:
                self._failures, self._is_paused = 0, False
            await self._offer(slot, max_wait)
        finally:
            self._withdraw(slot)
            if not slot.task.cancelling():
                self._balance()
            await self._factory.destroy(slot.rt)

    async def _offer(self, slot: _Slot, max_wait: float) -> None:
        """Return once the sandbox has been used, has died or has waited too long."""
        now = asyncio.get_running_loop().time
        made = now()
        _log.debug("Sandbox %s is ready", slot.rt.name)
        self._spares[slot] = None
        self._balance()
        # A reserved spare gets time for its check, or its caller could wait for ever.
        expires = made + (max(max_wait, _CHECK_GRACE) if slot in self._reserved else max_wait)
        while not slot.is_used:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(min(now() + self._check_every, expires)):
                    await slot.wake.wait()
            is_alive = await _answers(slot.rt)
            if not is_alive or now() >= expires:
                why = "has waited too long" if is_alive else "has died"
                _log.info("The spare %s %s, and is replaced", slot.rt.name, why)
                if (rest := made + _SHORTEST_PAUSE - now()) > 0 and not self._is_paused:
                    self._pause(rest)
                return
            if slot in self._reserved:
                expires = made + max_wait
                await self._hand_over(slot)

    async def _hand_over(self, slot: _Slot) -> None:
        self._reserved.remove(slot)
        slot.wake.clear()
        if self._callers:
            self._callers.popitem(last=False)[0].set_result(slot)
            self._in_use.add(slot)
            self._balance()
            await slot.wake.wait()
            self._in_use.remove(slot)
        if not slot.is_used:
            slot.wake.clear()
            self._spares[slot] = None
            self._spares.move_to_end(slot, last=False)
            self._balance()

    def _withdraw(self, slot: _Slot) -> None:
        self._starting.discard(slot)
        self._spares.pop(slot, None)
        self._reserved.discard(slot)
        self._in_use.discard(slot)

    def _free_slot(self, slot: _Slot, task: asyncio.Task[None]) -> None:
        self._withdraw(slot)
        self._live.remove(slot)
        if task.cancelled() and not slot.is_evicted:  # It was `close`, or the event loop's end.
            self._mark_closed()
        self._balance()


async def _answers(rt: Runtime) -> bool:
    try:
        return await rt.alive()
    except SandboxError:
        return False


def _closed() -> SandboxError:
    return SandboxError("The pool is closed. Make a new one to go on.")


def _check_labels(labels: Mapping[str, str]) -> dict[str, str]:
    try:
        return RuntimeConfig(type="any", labels=labels).labels
    except ConfigError as error:
        error.args = (str(error).replace("Invalid RuntimeConfig", "Invalid argument", 1),)
        raise
