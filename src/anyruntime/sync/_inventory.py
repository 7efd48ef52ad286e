"""The blocking forms of the functions that list and remove sandboxes."""

from __future__ import annotations

from typing import Any

from .._core import inventory
from .._core.factory import Spec
from .._core.owner import SandboxInfo
from ._background_loop import call
from ._handles import Snapshot


def list_sandboxes(spec: Spec, **options: Any) -> list[SandboxInfo]:
    """The blocking form of `anyruntime.list_sandboxes`."""
    return call(inventory.list_sandboxes(spec, **options))


def list_snapshots(spec: Spec, **options: Any) -> list[Snapshot]:
    """The blocking form of `anyruntime.list_snapshots`."""
    return [*map(Snapshot, call(inventory.list_snapshots(spec, **options)))]


def remove_sandbox(spec: Spec, sandbox: SandboxInfo, **options: Any) -> None:
    """The blocking form of `anyruntime.remove_sandbox`."""
    call(inventory.remove_sandbox(spec, sandbox, **options))


def gc(spec: Spec, *, dry_run: bool = False, **options: Any) -> list[SandboxInfo]:
    """The blocking form of `anyruntime.gc`."""
    return call(inventory.gc(spec, dry_run=dry_run, **options))
