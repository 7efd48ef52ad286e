"""The same API without `await`. It works from any thread, and inside a running event loop."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from ..pool import PoolLimit
from ._pool import Pool
from ._runtime import (
    Endpoint,
    Job,
    Process,
    Runtime,
    Session,
    Snapshot,
    connect,
    create,
    gc,
    list_sandboxes,
    list_snapshots,
    remove_sandbox,
)
from ._terminal import Terminal

__all__ = [
    "Endpoint",
    "Job",
    "Pool",
    "PoolLimit",
    "Process",
    "Runtime",
    "Session",
    "Snapshot",
    "Terminal",
    "connect",
    "create",
    "gc",
    "list_sandboxes",
    "list_snapshots",
    "remove_sandbox",
]

if _TYPE_CHECKING:
    from . import mcp as mcp
    from . import scripts as scripts
else:
    # Loaded on first use, as they bring in the installer.
    def __getattr__(name: str) -> object:
        if name in ("mcp", "scripts"):
            return _import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
