"""Many calls over one link. The guest is not trusted: a frame that breaks a rule ends it all."""

from __future__ import annotations

import asyncio
import copy
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from .._core.errors import GoneReason, SandboxError, SandboxUnreachable, gone, printable
from .._core.tasks import until_done
from .._guest import framing
from .._guest.framing import ProtocolError
from .call import Call, Receiver, Sender
from .link import Link

# Silence is counted in ticks, so that a stalled event loop is not blamed on the guest.
_TICKS_PER_TIMEOUT = 8
_TICKS_BEFORE_PING = 2
_TICKS_BEFORE_NEW_STREAM = 4
DISMISSED = "its guest heard nothing from us for too long, and gave us up"


class Channel:
    def __init__(
        self,
        link: Link,
        *,
        name: str,
        response_timeout: float,
        explain_end: Callable[[], Awaitable[SandboxError]],
        on_end: Callable[[SandboxError, bool], None],
        memory_is_full: Callable[[], Awaitable[bool]] | None = None,
        first_stream: int = 1,
    ) -> None:
        """`on_end` learns why the channel ended, and whether the event loop is closing.

        `memory_is_full` is asked while the guest leaves a ping unanswered.
        """
        self.name, self.response_timeout = name, response_timeout
        self._link, self._explain_end, self._on_end = link, explain_end, on_end
        self._memory_is_full, self._saw_full_memory = memory_is_full, False
        self._memory_check: asyncio.Task[None] | None = None
        self._loop = asyncio.get_running_loop()
        self._last_stream = first_stream - 1
        self._calls: dict[int, Call] = {}
        # Each pair is the newest stream at the time of a cancellation, and the cancelled stream.
        self._cancelled: deque[tuple[int, int]] = deque()
        self._busy_streams: set[int] = set()
        self.abandoned: Sequence[int] = ()
        """The streams that were busy when the channel ended."""
        self._last_active = self._loop.time()
        self._sender, self._decoder = Sender(link), framing.Decoder(framing.MAX_GUEST_FRAME)
        self._failure: SandboxError | None = None
        self._tick_handle: asyncio.TimerHandle | None = None
        self._beat_handle: asyncio.TimerHandle | None = None
        self._silent_ticks = 0
        self._paused_until = float("-inf")
        self._reader = asyncio.create_task(self._read())

    @property
    def has_ended(self) -> bool:
        return not self._sender.is_open

    @property
    def is_busy(self) -> bool:
        return bool(self._busy_streams)

    @property
    def serves_sandbox(self) -> bool:
        """Whether a call is open that is no work of the harness's, such as a port or a ping."""
        return len(self._calls) > len(self._busy_streams)

    def last_active(self) -> float:
        """Return the loop's time of the last activity, as the guest counts `idle_timeout`."""
        return self._loop.time() if self._busy_streams else self._last_active

    def note_activity(self) -> None:
        self._last_active = self._loop.time()

    def open(
        self,
        request: dict[str, Any],
        receivers: Mapping[int, Receiver] = {},
        is_activity: bool = True,
    ) -> Call:
        """Begin a call. The request leaves with the first thing that the call sends or awaits."""
        if self._failure:
            raise copy.copy(self._failure)
        stream = self._last_stream = self._last_stream + 1
        self._sender.queue(framing.message_frame(stream, framing.OPEN, request))
        call = self._calls[stream] = Call(self._sender, stream, receivers, self._cancel)
        if is_activity:
            self._busy_streams.add(stream)
        if self._tick_handle is None:
            self._silent_ticks = 0
            self._schedule_tick()
        return call

    def _cancel(self, stream: int) -> None:
        """The guest works in order, so it must end this call before it answers a later one.

        One that did not could make us keep a buffer for each of any number of connections.
        """
        self._cancelled.append((self._last_stream, stream))
        self._sender.queue(framing.frame(stream, framing.CANCEL))
        self._sender.flush()

    def beat(self, interval: float) -> None:
        """Ping the guest at this interval from now on. Pings do not count as activity."""
        if not self._link._is_resuming:
            self.ping()
        self._beat_handle = self._loop.call_later(interval, self.beat, interval)

    def ping(self) -> None:
        """It also wakes a link that is parked."""
        if not self.has_ended:
            self.open({"op": "ping"}, is_activity=False)
            self._sender.flush()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The sandbox is frozen on purpose, so its silence in this block is no fault."""
        self._paused_until = float("inf")
        try:
            yield
        finally:
            self._paused_until = self._loop.time()

    async def wait_out_response_timeout(self) -> None:
        """Return once the guest has had a whole response timeout without being paused."""
        await asyncio.sleep(self.response_timeout)
        while (left := self._paused_until + self.response_timeout - self._loop.time()) > 0:
            await asyncio.sleep(min(left, self.response_timeout))

    def flush(self) -> None:
        self._sender.flush()

    def fail(self, error: SandboxError, loop_closing: bool = False) -> SandboxError:
        """End the channel and every call on it. Returns the error, to raise."""
        if self._failure is None:
            self._failure = error
            self._stop_listening()
            if asyncio.current_task() is not self._reader:
                self._reader.cancel()
            for call in self._calls.values():
                call.on_failure(error)
            self._calls.clear()
            if self._busy_streams:
                self.abandoned = sorted(self._busy_streams)
                self._busy_streams.clear()
                self.note_activity()
            self._on_end(error, loop_closing)
        return copy.copy(self._failure)

    def end(self, reason: GoneReason, cause: str = "") -> SandboxError:
        return self.fail(gone(self.name, reason, cause))

    def reject(self, violation: ProtocolError) -> SandboxError:
        return self.end("lost", f"its guest sent {violation}")

    def give_up(self, cause: str) -> SandboxError:
        if self._saw_full_memory and self._silent_ticks > _TICKS_BEFORE_PING:
            return self.end("out_of_memory", cause)
        return self.fail(unreachable(self.name, cause))

    async def close(self) -> None:
        self.end("stopped")
        await self.finished()

    async def finished(self) -> None:
        if not self._reader.done():
            await until_done(self._reader)
        if self._memory_check and not self._memory_check.done():
            await until_done(self._memory_check)
        await self._link._wait_closed()

    def _stop_listening(self) -> None:
        self._sender.is_open = False
        self._link.close()
        for handle in filter(None, (self._tick_handle, self._beat_handle)):
            handle.cancel()
        if self._memory_check:
            self._memory_check.cancel()

    async def _read(self) -> None:
        try:
            if self._sender.is_open:
                await self._link._feed_channel(self._receive)
            if self._failure is None:
                self._stop_listening()
                self.fail(await self._explain_end())
        except ProtocolError as violation:
            self.reject(violation)
        except Exception as error:
            self.give_up(f"reading from it raised {type(error).__name__}")
        except asyncio.CancelledError:
            if self._failure:  # A cancelled task would keep this frame, with the last data read.
                return
            self.fail(gone(self.name, "stopped", "its event loop ended"), loop_closing=True)
            raise

    def _receive(self, data: bytes) -> bool:
        self._silent_ticks = 0
        for frame in self._decoder.feed(data):
            if self._sender.is_open:
                self._dispatch(*frame)
        self._sender.flush()
        return self._sender.is_open

    def _dispatch(self, stream: int, kind: int, substream: int, payload: memoryview) -> None:
        while self._cancelled and self._cancelled[0][0] < stream:
            if self._cancelled.popleft()[1] in self._calls:
                raise ProtocolError("no end to a call that was cancelled")
        if call := self._calls.get(stream):
            call.on_frame(kind, substream, payload)
            if call.done:
                del self._calls[stream]
                if stream in self._busy_streams:
                    self._busy_streams.remove(stream)
                    self.note_activity()
        elif (stream, kind) == (0, framing.RECEIVED):
            self._link._confirm(int.from_bytes(payload[:8], "big"))
        elif (stream, kind) == (0, framing.GOODBYE):
            message = framing.parse_message(payload)
            if (reason := message.get("reason")) in ("lifetime", "idle", "stopped"):
                self.end(reason)
            elif reason == "host_gone":
                self._link._is_dismissed = True
                self.give_up(DISMISSED)
            else:
                self.end("lost", f"its guest crashed ({printable(str(message.get('detail')), 80)})")
        else:
            raise ProtocolError("a frame for a call that is not open")

    def _schedule_tick(self) -> None:
        delay = self.response_timeout / _TICKS_PER_TIMEOUT
        self._tick_handle = self._loop.call_later(delay, self._tick)

    def _tick(self) -> None:
        if not self._calls or not self._sender.is_open:
            self._tick_handle = None
            return
        is_excused = self._paused_until > self._loop.time() or self._link._is_resuming
        self._silent_ticks = 0 if is_excused else self._silent_ticks + 1
        if self._silent_ticks == _TICKS_BEFORE_NEW_STREAM:
            self._link._suspect_cut()
        is_checking = self._memory_check is not None and not self._memory_check.done()
        if self._silent_ticks == _TICKS_BEFORE_PING:
            self._saw_full_memory = False
            self.ping()
        elif self._silent_ticks > _TICKS_BEFORE_PING and not is_checking:
            if self._silent_ticks > _TICKS_PER_TIMEOUT:
                self.give_up(
                    f"it was silent for {self.response_timeout:g} s (`response_timeout`), as "
                    "happens when it is overloaded or its memory is used up"
                )
                return
            self._memory_check = self._loop.create_task(self._check_memory())
        self._schedule_tick()

    async def _check_memory(self) -> None:
        if self._memory_is_full and await self._memory_is_full():
            self._saw_full_memory = True


def unreachable(sandbox: str, cause: str) -> SandboxUnreachable:
    return SandboxUnreachable(
        f"Contact with sandbox {sandbox} was lost: {cause}. The outcome of the call is unknown, "
        "and it was not repeated. Create a new sandbox, and do not score this attempt."
    )
