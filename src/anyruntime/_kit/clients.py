"""Importing a service's SDK on first use, and sharing one of its clients among sandboxes."""

from __future__ import annotations

import asyncio
import sys
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from importlib import import_module
from types import ModuleType
from typing import Any, Generic, Self, TypeVar
from weakref import WeakValueDictionary

from .._core.errors import BackendUnavailable, printable
from .._core.forks import import_between_forks
from .._core.tasks import on_failure, uninterrupted
from .._core.threads import in_thread

K = TypeVar("K", bound=Hashable)

_HTTPX_COMMAND_LINE = "httpx._main"
_clients: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()


async def import_sdk(module: str, *, name: str, advice: str) -> None:
    """Import a slow module off the event loop. `name` and `advice` are for BackendUnavailable."""
    try:
        await in_thread(import_between_forks, module)
    except ImportError as error:
        cause = printable(str(error), 500).rstrip(".")
        raise BackendUnavailable(f"{name} cannot be imported: {cause}. {advice}.") from None


def import_httpx() -> None:
    """Import httpx, but leave its command line until someone calls `httpx.main`.

    That loads click, rich and pygments, which take twice as long as all the rest of httpx.
    """

    def main(*args: object, **options: object) -> object:
        withdraw()  # A child that was forked during the import still has the stand-in.
        return import_module(_HTTPX_COMMAND_LINE).main(*args, **options)

    def withdraw() -> None:
        if sys.modules.get(_HTTPX_COMMAND_LINE) is stand_in:
            sys.modules.pop(_HTTPX_COMMAND_LINE, None)

    if "httpx" not in sys.modules:
        vars(stand_in := ModuleType(_HTTPX_COMMAND_LINE))["main"] = main
        sys.modules[_HTTPX_COMMAND_LINE] = stand_in
        try:
            import_between_forks("httpx")
        finally:
            withdraw()


class SharedClient(ABC, Generic[K]):
    """One client for each event loop and key, such as credentials. Its last user closes it."""

    def __init__(self, key: K) -> None:
        self.key = key
        self.__entry, self.__users = (type(self), asyncio.get_running_loop(), key), 0
        self.__opening = asyncio.create_task(self._open())

    @abstractmethod
    async def _open(self) -> None:
        """Make the client. If this raises, `_close` is not called."""

    @abstractmethod
    async def _close(self) -> None:
        """Free what `_open` made."""

    @classmethod
    async def acquire(cls, key: K) -> Self:
        """Return the open client for this key. The caller must `release` it once."""
        client: Self | None = _clients.get((cls, asyncio.get_running_loop(), key))
        # A loop that ends cancels an opening, and the removals that it waits for need a new one.
        if client is None or client.__opening.cancelling():
            client = cls(key)
            _clients[client.__entry] = client
        client.__users += 1
        async with on_failure(client.release):
            await uninterrupted(client.__opening)
        return client

    async def release(self) -> None:
        """Close the client if it has no other user, even if cancelled meanwhile."""
        self.__users -= 1
        if not self.__users:
            self._stop_sharing()
            if not (self.__opening.cancelled() or self.__opening.exception()):
                await uninterrupted(self._close())

    @classmethod
    @asynccontextmanager
    async def using(cls, key: K) -> AsyncIterator[Self]:
        """Acquire the client for the length of a block."""
        client = await cls.acquire(key)
        try:
            yield client
        finally:
            await client.release()

    def _stop_sharing(self) -> None:
        """Make the next `acquire` open a new client."""
        if _clients.get(self.__entry) is self:
            del _clients[self.__entry]
