"""`runtime snapshots`."""

from __future__ import annotations

import asyncio
from typing import Annotated

import typer

from .._core import inventory
from .._core.errors import SandboxError
from . import options
from .inventory import SpecArgument, age_of, collect
from .output import brief_age, print_json, print_table, say

snapshots = typer.Typer(
    help="List or remove snapshots.", rich_markup_mode=None, no_args_is_help=True
)


@snapshots.command()
def ls(
    spec: SpecArgument = None,
    settings: options.SetOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """List anyruntime's snapshots."""
    found = collect(inventory.list_snapshots, spec, settings)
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


@snapshots.command()
def rm(
    spec: Annotated[str, typer.Argument(metavar="SPEC", help=options.SPEC_HELP)],
    ids: Annotated[list[str], typer.Argument(metavar="ID...", help="As `ls` shows them.")],
    settings: options.SetOption = None,
) -> None:
    """Remove snapshots. One that cannot be removed does not hold up the rest."""
    known = {found.id: found for found in collect(inventory.list_snapshots, spec, settings)}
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
