"""The same API without `await`. It works from any thread, and inside a running event loop."""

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

__all__ = [
    "Endpoint",
    "Job",
    "Pool",
    "Process",
    "Runtime",
    "Session",
    "Snapshot",
    "connect",
    "create",
    "gc",
    "list_sandboxes",
    "list_snapshots",
    "remove_sandbox",
]
