"""Calling a user's function so that it can neither hold up a command nor fail it."""

from __future__ import annotations

import asyncio
import inspect
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from .errors import WrongType
from .requests import CommandRequest, OnOutput, Stream
from .results import Result
from .tasks import is_done_within, start_task

_log = logging.getLogger("anyruntime")

MAX_BACKLOG = 64 * 1024 * 1024
# Once its work has ended, each call of a callback may take this long, or less after an error.
PATIENCE, SHORT_PATIENCE = 5.0, 1.0

# These are the callbacks that the running code is in, or was started by.
_running: ContextVar[frozenset[Callback]] = ContextVar("anyruntime callbacks", default=frozenset())


class Callback:
    """Makes its calls in order. A plain function is called at once, and a coroutine is queued."""

    def __init__(self, function: Callable[..., object], name: str) -> None:
        if not callable(function):
            raise WrongType(f"{name} must be a function, not {type(function).__name__}.")
        self._function, self._name = function, name
        self._enclosing = _running.get()  # Output comes in the context of the sandbox's reader.
        self._queue: deque[tuple[Callable[[], tuple[Any, ...]], int]] = deque()
        self._backlog = self._calls = 0
        self._task: asyncio.Task[None] | None = None
        self._warned: set[str] = set()
        self._is_lagging = self.is_removed = False

    @property
    def is_caller(self) -> bool:
        """Whether the code that asks is the callback's own, or was started by it."""
        return self in _running.get()

    def call(self, arguments: Callable[[], tuple[Any, ...]], size: int) -> None:
        """`arguments` is asked when its turn has come. With no room, the call is dropped."""
        if self._task is None:
            if work := self._begin(arguments()):
                self._task = start_task(self._work_off(work))
                self._task.add_done_callback(lambda task: self._forget(task, work))
        elif self.reserve(size):
            self._queue.append((arguments, size))

    def reserve(self, size: int) -> bool:
        """Count this many bytes as waiting, if there is room. Any one call has room."""
        if self._backlog and self._backlog + size > MAX_BACKLOG:
            self._warn("is too slow, so it misses some calls")
            return False
        self._backlog += size
        return True

    def release(self, size: int) -> None:
        self._backlog -= size

    async def catch_up(self, patience: float) -> None:
        """Wait that long for the calls so far, unless it has been behind since the last wait."""
        if (task := self._task) and not (self.is_caller or self._is_lagging):
            self._is_lagging = not await is_done_within(patience, task)

    async def finish(self, patience: float) -> None:
        """Wait for the calls so far, for as long as each takes no longer than this."""
        if self.is_caller:
            return
        last = self._calls + len(self._queue)
        try:
            while (task := self._task) and self._calls <= last:
                before = self._calls
                if not await is_done_within(patience, task) and self._calls == before:
                    self._warn(f"did not return within {patience:g} s, and was cancelled")
                    self.cancel()
        except asyncio.CancelledError:
            self.cancel()
            raise

    def cancel(self) -> None:
        """It is not waited for, as it may ignore this."""
        if task := self._task:
            self._forget(task)
            task.cancel()

    def _forget(self, task: asyncio.Task[None] | None, first: object = None) -> None:
        if inspect.iscoroutine(first):  # A task that is cancelled at once never begins it.
            first.close()
        if task is self._task:
            self._task, self._backlog, self._is_lagging = None, 0, False
            self._queue.clear()

    def _begin(self, arguments: tuple[Any, ...]) -> Awaitable[object] | None:
        self._calls += 1
        if self.is_removed:
            return None
        token = _running.set(self._enclosing | {self})
        try:
            outcome = self._function(*arguments)
        except (KeyboardInterrupt, SystemExit) as error:
            # It ends the loop as usual, but must not unwind the code that is reading a sandbox.
            asyncio.get_running_loop().call_soon(_raise, error)
            return None
        except BaseException as error:
            self._warn_of(error)
            return None
        finally:
            _running.reset(token)
        return outcome if inspect.isawaitable(outcome) else None

    async def _work_off(self, work: Awaitable[object] | None) -> None:
        await asyncio.sleep(0)  # An eager task would begin before it is known as `_task`.
        task = asyncio.current_task()
        assert task
        _running.set(self._enclosing | {self})
        while task is self._task:
            try:
                if work:
                    await work
            except (KeyboardInterrupt, SystemExit, GeneratorExit):
                raise
            except BaseException as error:
                if isinstance(error, asyncio.CancelledError) and task.cancelling():
                    raise
                while task.cancelling():  # A TaskGroup that has failed may leave this count up.
                    task.uncancel()
                self._warn_of(error)
            if task is not self._task or not self._queue:
                self._forget(task)
                break
            arguments, size = self._queue.popleft()
            self.release(size)
            work = self._begin(arguments())

    def _warn_of(self, error: BaseException) -> None:
        """Its message could quote output, which the log must not hold, so its place is shown."""
        place = error.__traceback__
        while place and place.tb_next:
            place = place.tb_next
        where = f" at {place.tb_frame.f_code.co_filename}:{place.tb_lineno}" if place else ""
        self._warn(f"raised {type(error).__name__}{where}")

    def _warn(self, what: str) -> None:
        if what not in self._warned:
            self._warned.add(what)
            _log.warning("The %s callback %s.", self._name, what)


def _raise(error: BaseException) -> None:
    raise error


class LiveOutput:
    """Passes a command's output on. What comes while the callback is busy is joined by stream."""

    def __init__(self, on_output: OnOutput) -> None:
        self._callback = Callback(on_output, "on_output")
        self._waiting: dict[Stream, bytearray] = {}

    def _push(self, stream: Stream, data: bytes | memoryview) -> None:
        if not data or not self._callback.reserve(len(data)):
            return
        if stream in self._waiting:
            self._waiting[stream] += data
            return

        def take() -> tuple[Stream, bytes]:
            self._callback.release(len(chunk := self._waiting.pop(stream)))
            return stream, bytes(chunk)

        self._waiting[stream] = bytearray(data)
        self._callback.call(take, 0)

    async def during(
        self, run: Callable[[CommandRequest], Awaitable[Result]], request: CommandRequest
    ) -> Result:
        """Run the command, and return once the callback has had all of its output."""
        try:
            result = await run(replace(request, _on_output=self._push))
        except Exception:  # After a sandbox's end, the callback's is the only copy of the output.
            await self._callback.finish(SHORT_PATIENCE)
            raise
        except BaseException:
            self._callback.cancel()
            raise
        await self._callback.finish(PATIENCE)
        return result
