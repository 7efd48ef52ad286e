"""The blocking form of `anyruntime.mcp`, and of the client that takes the streams of `stdio`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, Final, Self

from .. import mcp as _mcp
from .._core.errors import WrongType
from .._core.forks import import_between_forks
from ..mcp import Installed
from ._functions import blocking_block, blocking_function, entered, unwrapped
from ._runtime import Runtime
from ._wrapper import Wrapper, call

__all__ = ["ClientSession", "Installed", "Server", "install", "serve", "stdio"]


class Server(Wrapper[_mcp.Server]):
    """The blocking form of `anyruntime.mcp.Server`."""

    def __init__(self, inner: _mcp.Server) -> None:
        super().__init__(inner)
        self.port: Final = inner.port
        self.url: Final = inner.url

    def url_for(self, rt: Runtime) -> str:
        """Return its URL for any sandbox, even one with no network. It lasts until it stops."""
        return call(self._inner.url_for(unwrapped(rt)))


class _ReadStream(Wrapper[Any]):
    def receive(self) -> Any:
        """Wait for the server's next `SessionMessage`. Raises the error that has ended it."""
        return call(import_between_forks("anyruntime.mcp._transport").receive(self._inner))

    def __iter__(self) -> Iterator[Any]:
        return iter(self.receive, None)


class _WriteStream(Wrapper[Any]):
    def send(self, message: Any) -> None:
        """Send a `SessionMessage` to the server."""
        call(self._inner.send(message))


class ClientSession(Wrapper[Any]):
    """The blocking form of `mcp.ClientSession`, with its options and all of its methods.

    It takes the two streams of `stdio`. Callbacks among the options stay async.
    """

    def __init__(self, read: _ReadStream, write: _WriteStream, *args: Any, **options: Any) -> None:
        if not (isinstance(read, _ReadStream) and isinstance(write, _WriteStream)):
            raise WrongType("Pass the two streams that anyruntime.sync.mcp.stdio() yields.")

        async def make() -> Any:  # What it makes may belong to the running loop.
            return session_class(read._inner, write._inner, *args, **options)

        session_class = import_between_forks("mcp").ClientSession
        super().__init__(call(make()))
        self._stack = ExitStack()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        member = getattr(self._inner, name)
        if not inspect.iscoroutinefunction(inspect.unwrap(member)):
            return member
        return functools.wraps(member)(lambda *args, **kwargs: call(member(*args, **kwargs)))

    def __enter__(self) -> Self:
        self._stack.enter_context(entered(self._inner))
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stack.close()  # It is not shown the block's error, which it would put in a group.


def _streams(pair: tuple[Any, Any]) -> tuple[_ReadStream, _WriteStream]:
    return _ReadStream(pair[0]), _WriteStream(pair[1])


install = blocking_function(_mcp.install, __name__)
serve = blocking_block(Server, _mcp.serve, __name__)
stdio = blocking_block(_streams, _mcp.stdio, __name__)
