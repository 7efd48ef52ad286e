"""The work of `Runtime.fork`: starting copies of a running sandbox, all of them or none."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from .errors import ConfigError, Unsupported
from .lifecycle import Lifecycle
from .shared_snapshots import SharedSnapshot, stop_all
from .snapshots import Snapshot, rebuildable
from .tasks import as_tasks, gather_or_cancel, on_failure, uninterrupted

if TYPE_CHECKING:
    from .capabilities import Capability
    from .config import NetworkPolicy, RuntimeConfig

MAX_COPIES = 1024
# Each start has its own `start_timeout`, which a queue at the engine would use up.
_MOST_STARTING = 32
# The source decides these, as it does the options that build an image.
_FIXED_OPTIONS = ("type", "image", "snapshot", "compose", "platform")


class Forkable(Protocol):
    """The part of a runtime that a fork uses."""

    config: RuntimeConfig
    network_policy: NetworkPolicy
    _lifecycle: Lifecycle
    _required: frozenset[Capability]

    async def start(self) -> object: ...
    async def snapshot(self, *, keep: bool = True) -> Snapshot: ...
    def _check_required(self) -> None: ...
    def _inherit_defaults(self, source: Any, options: Mapping[str, object]) -> None: ...


R = TypeVar("R", bound=Forkable)


async def start_copies(
    source: R, n: int, required: frozenset[Capability], options: dict[str, Any]
) -> list[R]:
    """Return `n` started copies. Whatever can be refused is refused before the snapshot."""
    if type(n) is not int or not 0 < n <= MAX_COPIES:
        raise ConfigError(f"n must be a whole number from 1 to {MAX_COPIES}, not {n!r}.")
    fixed = {*_FIXED_OPTIONS, *source.config._options_for("build", "place")}
    if refused := sorted(fixed & options.keys()):
        raise ConfigError(
            f"fork() cannot take `{refused[0]}`, as a copy has the backend and the files of its "
            "source. Leave it out, or use create()."
        )
    if not rebuildable(type(source)):
        raise Unsupported(
            f"fork() cannot make a {type(source).__name__}, whose constructor needs more than a "
            "config. Give its other arguments defaults, or start each copy from a snapshot()."
        )
    copies = _Copies(source, required, options)
    copies.make()._inherit_defaults(source, options)  # It is never started, and only checks them.
    return await copies.start(n, await source.snapshot(keep=False))


class _Copies(Generic[R]):
    """The copies while they start. It keeps the snapshot for those that wait their turn."""

    def __init__(self, source: R, required: frozenset[Capability], options: dict[str, Any]) -> None:
        self._source, self._required, self._options = source, required, options
        self._lifecycles: list[Lifecycle] = []
        self._slots = asyncio.Semaphore(_MOST_STARTING)

    def make(self, **more: object) -> R:
        """Return an unstarted runtime of the source's own class, which need not be registered."""
        source = self._source
        inherited = {**source.config._given(), "network": source.network_policy}
        runtime_class: Callable[..., R] = type(source)
        copy = runtime_class(type(source.config)(**inherited | self._options | more))
        copy._required = source._required | self._required
        copy._check_required()
        return copy

    async def start(self, n: int, snapshot: Snapshot) -> list[R]:
        shared = SharedSnapshot(snapshot, self)

        async def undo() -> None:
            await self.stop()
            await shared.release(self)

        async with on_failure(lambda: uninterrupted(undo())):
            copies = [self.make(snapshot=snapshot.id, **snapshot._place) for _ in range(n)]
            self._lifecycles = [copy._lifecycle for copy in copies]
            await self._start_all(copies)
            for copy in copies:
                copy._lifecycle.check_running()  # It may have ended while the others started.
                copy._inherit_defaults(self._source, self._options)
            await shared.release(self)
        return copies

    async def _start_all(self, copies: list[R]) -> None:
        """The first failure ends the other starts without waiting for its own clean-up."""
        errors: asyncio.Queue[Exception] = asyncio.Queue()
        for copy in copies:
            copy._lifecycle.on_failed_start = errors.put_nowait

        async def raise_first_error() -> None:
            raise await errors.get()

        async def start() -> None:
            await gather_or_cancel(map(self._start_one, copies))

        async with as_tasks(raise_first_error(), start()) as tasks:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            next(task for task in tasks if task.done()).result()

    async def _start_one(self, copy: R) -> None:
        await self._slots.acquire()
        await copy.start()
        self._slots.release()  # A failure keeps its slot, so that no further start begins.

    async def stop(self, quietly: bool = True) -> None:
        await stop_all(self._lifecycles)
