"""`runtime cache`."""

from __future__ import annotations

import time
from typing import Annotated

import typer

from .. import _cache as store
from .._cache import Entry
from .._core.arguments import parse_duration
from .._core.errors import ConfigError
from . import options
from .output import brief_age, megabytes, print_json, print_table, say

cache = typer.Typer(rich_markup_mode=None)


@cache.callback(invoke_without_command=True)
def show(context: typer.Context, as_json: options.JsonOption = False) -> None:
    """Show or prune the cache of MCP servers and scripts."""
    if context.invoked_subcommand is None:
        _report(store.entries(), as_json, "Holds")


@cache.command()
def prune(
    older_than: Annotated[
        str, typer.Option(metavar="DURATION", help="Remove what has gone unused this long.")
    ] = "30d",
    everything: Annotated[
        bool, typer.Option("--all", help="Remove everything, stored resolutions too.")
    ] = False,
    dry_run: options.DryRunOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """Remove what can be built again. Pins are kept, so that it is built the same."""
    if (age := parse_duration(older_than, "--older-than")) is None:
        raise ConfigError("--older-than must be a duration such as 30d.")

    def is_unwanted(entry: Entry) -> bool:
        return everything or (entry.kind != "pins" and time.time() - entry.last_used >= age)

    if dry_run:
        _report([*filter(is_unwanted, store.entries())], as_json, "Would remove")
    else:
        _report(store.prune(is_unwanted), as_json, "Removed")


def _report(entries: list[Entry], as_json: bool, verb: str) -> None:
    rows = [(entry, max(0, round(time.time() - entry.last_used))) for entry in entries]
    if as_json:
        listed = [
            {
                "kind": e.kind,
                "key": e.path.name,
                "label": e.label,
                "bytes": e.size,
                "unused_seconds": age,
            }
            for e, age in rows
        ]
        return print_json(path=str(store.root()), format=store.FORMAT, entries=listed)
    if rows:
        table = [[e.kind, e.label, megabytes(e.size), brief_age(age)] for e, age in rows]
        print_table(["kind", "of", "size", "unused for"], table)
    total = megabytes(sum(entry.size for entry in entries))
    return say(f"{verb} {len(entries)} entries, {total}, in {store.root()}")
