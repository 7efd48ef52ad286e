"""What a forked child must not share with the harness.

Sandboxes end when the harness's descriptors close, so the child must not hold them.
"""

from __future__ import annotations

import os
import selectors
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from importlib import import_module
from typing import Any

_guarded: dict[int, tuple[int, int]] = {}
_inherited: list[object] = []
_busy_threads: list[int] = []
_sections = threading.Condition()


def _identity(fd: int) -> tuple[int, int]:
    status = os.fstat(fd)
    return status.st_dev, status.st_ino


def keep_from_forks(fd: int) -> Callable[[], object]:
    """Give a forked child /dev/null in its place, and return a function that undoes this.

    Call that before closing anything but a socket or an unnamed pipe. Others may share its inode.
    """
    _guarded[fd] = _identity(fd)
    return partial(_guarded.pop, fd, None)


@contextmanager
def between_forks() -> Iterator[None]:
    """Make a fork in any other thread wait for the end of the block."""
    with _sections:
        _busy_threads.append(threading.get_ident())
    try:
        yield
    finally:
        with _sections:
            with suppress(ValueError):  # This is a child, which was forked in the block.
                _busy_threads.remove(threading.get_ident())
            _sections.notify_all()


@cache
def import_between_forks(name: str, package: str | None = None) -> Any:
    """Import a module while any fork waits. A child could never import one that was half done."""
    with between_forks():
        return import_module(name, package)


def _hold_sections() -> None:
    """The wait is bounded, as an import may need a lock that another library's fork hook holds."""
    _sections.acquire()
    _sections.wait_for(lambda: {*_busy_threads} <= {threading.get_ident()}, timeout=5)


def detach_from_parent(owner: object, loop: Any) -> None:
    """For a child that leaves a block, and whose asyncio.run() is about to close `loop`.

    The two processes share its epoll, so the parent would no longer hear of what the child closes.
    `owner` is kept for good, as its finalizers would report the parent's processes as leaked.
    """
    _inherited.append(owner)
    with suppress(AttributeError):  # It is not asyncio's own kind of loop.
        close_self_pipe = loop._close_self_pipe
        loop._selector = selectors.DefaultSelector()
        close_self_pipe()
        loop._make_self_pipe()


def _disarm_in_child() -> None:
    _busy_threads.clear()
    # A thread that the child lacks may hold the lock. `threading` resets its own in this way.
    _sections._at_fork_reinit()  # type: ignore[attr-defined]
    for fd, identity in _guarded.items():
        with suppress(OSError):  # It has been closed since.
            if _identity(fd) == identity:
                # Not closed, because the object that owns the number will close it again.
                null = os.open(os.devnull, os.O_RDWR)
                os.dup2(null, fd, inheritable=False)
                os.close(null)
    _guarded.clear()


os.register_at_fork(
    before=_hold_sections, after_in_parent=_sections.release, after_in_child=_disarm_in_child
)
