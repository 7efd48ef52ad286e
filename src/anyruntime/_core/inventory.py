"""Finding our sandboxes and snapshots, and removing sandboxes that nobody owns."""

from __future__ import annotations

from typing import Any

from .errors import WrongType
from .factory import Spec, create
from .owner import SandboxInfo
from .snapshots import Snapshot


async def list_sandboxes(spec: Spec, **options: Any) -> list[SandboxInfo]:
    """Every anyruntime sandbox on a backend, oldest first."""
    return sorted(await create(spec, **options)._list(), key=lambda sandbox: sandbox.created)


async def list_snapshots(spec: Spec, **options: Any) -> list[Snapshot]:
    """Every anyruntime snapshot on a backend, oldest first."""
    return sorted(await create(spec, **options)._list_snapshots(), key=lambda found: found.created)


async def remove_sandbox(spec: Spec, sandbox: SandboxInfo, **options: Any) -> None:
    """Remove one that `list_sandboxes` found. If its owner lives, the owner's calls fail."""
    if not isinstance(sandbox, SandboxInfo):
        raise WrongType(
            f"sandbox cannot be {type(sandbox).__name__}. Pass one from list_sandboxes()."
        )
    await create(spec, **options)._remove(sandbox)


async def gc(spec: Spec, *, dry_run: bool = False, **options: Any) -> list[SandboxInfo]:
    """Remove and return the sandboxes whose owner is known to be dead. Snapshots are kept."""
    runtime = create(spec, **options)
    orphans = [sandbox for sandbox in await runtime._list() if sandbox.owner_state == "dead"]
    failure = None
    for sandbox in [] if dry_run else orphans:
        try:
            await runtime._remove(sandbox)
        except Exception as error:  # One that is stuck must not shield the rest.
            failure = failure or error
    if failure:
        raise failure
    return orphans
