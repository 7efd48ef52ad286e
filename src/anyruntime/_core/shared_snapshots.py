"""A snapshot that is deleted once the last sandbox which started from it has been removed.

It holds the lifecycles of its sandboxes and never the user's objects, so that a runtime which is
dropped is still collected.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Hashable, Iterable
from typing import Protocol

from .errors import SandboxError
from .events import log
from .retries import retrying
from .snapshots import Snapshot
from .tasks import in_background

# A service may count a sandbox as a user of its snapshot for a moment after its removal.
_ATTEMPTS, _FIRST_PAUSE, _RETRY_TIME = 4, 0.25, 2.0

_shared: dict[Hashable, SharedSnapshot] = {}
os.register_at_fork(after_in_child=_shared.clear)


class Stoppable(Protocol):
    async def stop(self, quietly: bool = False) -> None: ...


async def stop_all(sandboxes: Iterable[Stoppable]) -> None:
    """Stop them side by side. Each failure is logged, and none is raised."""
    await asyncio.gather(*(each.stop(quietly=True) for each in sandboxes), return_exceptions=True)


def _key(backend: str, snapshot_id: str | None) -> Hashable:
    return asyncio.get_running_loop(), backend, snapshot_id


def hold_if_shared(backend: str, snapshot_id: str | None, user: Stoppable) -> SharedSnapshot | None:
    """Keep a shared snapshot for a sandbox that starts from it, whoever has made that sandbox."""
    if shared := _shared.get(_key(backend, snapshot_id)):
        shared._users.add(user)
    return shared


class SharedSnapshot:
    def __init__(self, snapshot: Snapshot, first_user: Stoppable) -> None:
        self._snapshot: Snapshot | None = snapshot
        self._users = {first_user}
        self._deleting, self._deleted = asyncio.Lock(), asyncio.Event()
        _shared[key := _key(snapshot.type, snapshot.id)] = self
        watching = in_background(self._watch_for_loop_end(os.getpid()))
        watching.add_done_callback(lambda _: _shared.pop(key, None))

    async def release(self, user: Stoppable) -> None:
        """Delete the snapshot if this was its last user. A failure is logged. Safe to repeat."""
        self._users.discard(user)
        if not self._users:
            await self._delete()

    async def _delete(self) -> None:
        retry = retrying(SandboxError, attempts=_ATTEMPTS, seconds=_RETRY_TIME, pause=_FIRST_PAUSE)
        async with self._deleting:
            if (snapshot := self._snapshot) is None:
                return
            try:
                await retry(snapshot.delete)
            except Exception as error:
                log.warning(
                    "The snapshot %s of a fork could not be deleted: %s", snapshot.id, error
                )
            else:
                self._snapshot = None  # It refers to its source, and so to each earlier generation.
                self._deleted.set()

    async def _watch_for_loop_end(self, pid: int) -> None:
        """Clean up when the event loop ends, as its process may go on for days."""
        try:
            await self._deleted.wait()
        except asyncio.CancelledError:
            if os.getpid() == pid:  # After os.fork(), the sandboxes are the parent's.
                await stop_all(self._users)
                await stop_all(self._users)  # The loop has also cancelled the stops under way.
                await self._delete()
            raise
