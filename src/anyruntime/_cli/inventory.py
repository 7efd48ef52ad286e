"""`runtime ls`, `runtime gc` and `runtime snapshots`."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Annotated, Any, TypeVar

import typer

from .._core import inventory
from .._core.config import LABEL_PREFIX
from .._core.errors import BackendUnavailable, ConfigError, RemovalFailed, SandboxError
from .._core.factory import Spec
from .._core.owner import SandboxInfo
from .._core.snapshots import Snapshot
from . import options
from .output import brief_age, print_json, print_table, say
from .search import unbilled_configs

_Found = TypeVar("_Found", SandboxInfo, Snapshot)

AnySpec = Annotated[str | None, typer.Argument(metavar="[SPEC]", help=options.SPEC_HELP)]
LabelOption = Annotated[
    list[str] | None,
    typer.Option("--label", metavar="KEY[=VALUE]", help="List only those that have this label."),
]

# Compose's labels are no more the user's than ours are.
_OWN_LABELS = (LABEL_PREFIX, "com.docker.compose.")

snapshots = typer.Typer(
    help="List or remove snapshots.", rich_markup_mode=None, no_args_is_help=True
)


def ls(
    spec: AnySpec = None,
    labels: LabelOption = None,
    settings: options.SetOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """List anyruntime's sandboxes, with their owners, ages and labels."""
    sandboxes = [*filter(label_filter(labels), _collect(inventory.list_sandboxes, spec, settings))]
    if as_json:
        print_json(sandboxes=[sandbox_json(sandbox) for sandbox in sandboxes])
    else:
        _print(sandboxes, "No sandboxes.")


def gc(
    spec: AnySpec = None,
    dry_run: options.DryRunOption = False,
    settings: options.SetOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Remove the sandboxes whose owner is known to be dead."""
    sandboxes = _collect(partial(inventory.gc, dry_run=dry_run), spec, settings)
    if as_json:
        print_json(dry_run=dry_run, sandboxes=[sandbox_json(sandbox) for sandbox in sandboxes])
        return
    _print(sandboxes, "Nothing to remove.")
    if sandboxes:
        say(f"{'Would remove' if dry_run else 'Removed'} {len(sandboxes)}.")


@snapshots.command("ls")
def list_snapshots(
    spec: AnySpec = None,
    settings: options.SetOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """List anyruntime's snapshots."""
    found = _collect(inventory.list_snapshots, spec, settings)
    if as_json:
        print_json(
            snapshots=[
                {"type": s.type, "id": s.id, "source": s.source, "age_seconds": age_of(s)}
                for s in found
            ]
        )
    elif found:
        rows = [[s.type, s.id, s.source, brief_age(age_of(s))] for s in found]
        print_table(["type", "id", "taken of", "age"], rows)
    else:
        say("No snapshots.")


@snapshots.command("rm")
def remove_snapshots(
    spec: options.SpecArgument,
    ids: Annotated[list[str], typer.Argument(metavar="ID...", help="As `ls` shows them.")],
    settings: options.SetOption = None,
) -> None:
    """Remove snapshots. One that cannot be removed does not hold up the rest."""
    known = {found.id: found for found in _collect(inventory.list_snapshots, spec, settings)}
    failed = False
    for wanted in dict.fromkeys(map(str.strip, ids)):
        try:
            if wanted not in known:
                raise SandboxError(f"There is no snapshot {wanted!r}. See `runtime snapshots ls`.")
            asyncio.run(known[wanted].delete())
            say(f"Removed {wanted}.")
        except SandboxError as error:
            say(f"error: {error}", "red", to_stderr=True)
            failed = True
    raise typer.Exit(int(failed))


def _collect(
    action: Callable[[Spec], Coroutine[Any, Any, list[_Found]]],
    spec: str | None,
    settings: list[str] | None,
) -> list[_Found]:
    overrides = options.parse_overrides(None, settings)
    if spec:
        return asyncio.run(action(options.configure(spec, overrides)))
    found: dict[str, _Found] = {}
    failure = None
    for config in unbilled_configs(overrides, say_skipped):
        try:
            # Two backends may share one engine.
            found = {s.id: s for s in asyncio.run(action(config))} | found
        except RemovalFailed as error:  # It must not shield the other backends' sandboxes.
            failure = failure or error
        except BackendUnavailable as error:
            say_skipped(config.type, error)
    if failure:
        raise failure
    return sorted(found.values(), key=lambda sandbox: sandbox.created)


def say_skipped(backend: str, error: Exception) -> None:
    say(f"Skipped {backend}. {error}", "yellow", to_stderr=True)


def label_filter(labels: list[str] | None) -> Callable[[SandboxInfo], bool]:
    """Return a test of whether a sandbox matches every `--label`."""
    wanted = [_parse_label(text) for text in labels or ()]
    return lambda found: all(
        key in found.labels and value in (None, found.labels[key]) for key, value in wanted
    )


def _parse_label(text: str) -> tuple[str, str | None]:
    """Return the key, and the value unless any will do."""
    key, equals, value = text.partition("=")
    if not key.strip():
        raise ConfigError(f"--label takes KEY or KEY=VALUE, such as run=7, and not {text!r}.")
    return key.strip(), value if equals else None


def users_labels(sandbox: SandboxInfo) -> str:
    labels = sorted(sandbox.labels.items())
    return ",".join(f"{key}={value}" for key, value in labels if not key.startswith(_OWN_LABELS))


def age_of(found: SandboxInfo | Snapshot) -> int:
    return max(0, round(time.time() - found.created))


def sandbox_json(sandbox: SandboxInfo) -> dict[str, object]:
    fields = ("type", "id", "name", "owner", "owner_state", "labels", "lingers")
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
            "yes" if s.lingers else "no",
            users_labels(s) or "-",
        ]
        for s in sandboxes
    ]
    return print_table(
        ["type", "name", "id", "owner", "owner is", "age", "lingers", "labels"], rows
    )
