"""`runtime rm`."""

from __future__ import annotations

from typing import Annotated

import typer

from .. import sync
from .._core.errors import SandboxError
from . import options
from .output import say
from .search import NAME_HELP, OnOption, Search


def rm(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help=NAME_HELP)],
    spec: OnOption = None,
    settings: options.SetOption = None,
) -> None:
    """Remove sandboxes, whoever owns them. One that fails does not hold up the rest."""
    search = Search(spec, options.parse_overrides(None, settings))
    removed, failed = set(), False
    for name in dict.fromkeys(names):
        try:
            config, found = search.find(name)
            if found not in removed:  # It may be given by both its name and its id.
                sync.remove_sandbox(config, found)
                removed.add(found)
                say(f"Removed {found.name}.")
        except (SandboxError, OSError) as error:
            say(f"error: {error}", "red", to_stderr=True)
            failed = True
    raise typer.Exit(int(failed))
