"""`runtime ls` and `runtime gc`."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Annotated, Any, TypeVar

import typer

from .._core import inventory
from .._core.errors import BackendUnavailable, RemovalFailed
from .._core.factory import Spec, backend_class
from .._core.owner import SandboxInfo
from .._core.registry import backend_names
from .._core.snapshots import Snapshot
from . import options
from .output import brief_age, print_json, print_table, say

_Found = TypeVar("_Found", SandboxInfo, Snapshot)

SpecArgument = Annotated[str | None, typer.Argument(metavar="[SPEC]", help=options.SPEC_HELP)]


def ls(
    spec: SpecArgument = None,
    settings: options.SetOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """List anyruntime's sandboxes, with their owners and ages."""
    sandboxes = collect(inventory.list_sandboxes, spec, settings)
    if as_json:
        print_json(sandboxes=[_as_json(sandbox) for sandbox in sandboxes])
    else:
        _print(sandboxes, "No sandboxes.")


def gc(
    spec: SpecArgument = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would go.")] = False,
    settings: options.SetOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Remove the sandboxes whose owner is known to be dead."""
    sandboxes = collect(partial(inventory.gc, dry_run=dry_run), spec, settings)
    if as_json:
        print_json(dry_run=dry_run, sandboxes=[_as_json(sandbox) for sandbox in sandboxes])
        return
    _print(sandboxes, "Nothing to remove.")
    if sandboxes:
        say(f"{'Would remove' if dry_run else 'Removed'} {len(sandboxes)}.")


def collect(
    action: Callable[[Spec], Coroutine[Any, Any, list[_Found]]],
    spec: str | None,
    settings: list[str] | None,
) -> list[_Found]:
    overrides = options.parse_overrides(None, settings)
    if spec:
        return asyncio.run(action(options.configure(spec, overrides)))
    configs = []
    for name in backend_names():
        try:
            if not backend_class(name).billed:
                configs.append(options.configure_where_possible(name, overrides))
        except BackendUnavailable as error:
            say(f"Skipped {name}. {error}", "yellow", to_stderr=True)
    options.check_all_taken(overrides, configs)
    found: dict[str, _Found] = {}
    for config in configs:
        try:
            # Two backends may share one engine.
            found = {s.id: s for s in asyncio.run(action(config))} | found
        except RemovalFailed:
            raise
        except BackendUnavailable as error:
            say(f"Skipped {config.type}. {error}", "yellow", to_stderr=True)
    return sorted(found.values(), key=lambda sandbox: sandbox.created)


def age_of(found: SandboxInfo | Snapshot) -> int:
    return max(0, round(time.time() - found.created))


def _as_json(sandbox: SandboxInfo) -> dict[str, object]:
    fields = ("type", "id", "name", "owner", "owner_state", "labels")
    return {name: getattr(sandbox, name) for name in fields} | {"age_seconds": age_of(sandbox)}


def _print(sandboxes: list[SandboxInfo], if_none: str) -> None:
    if not sandboxes:
        return say(if_none)
    rows = [
        [
            s.type,
            s.name,
            "-" if s.id == s.name else s.id[:12],
            s.owner or "?",
            s.owner_state,
            brief_age(age_of(s)),
        ]
        for s in sandboxes
    ]
    return print_table(["type", "name", "id", "owner", "owner is", "age"], rows)
