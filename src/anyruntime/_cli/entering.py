"""Using a running sandbox from the command line, which must never destroy it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from .. import sync
from .._core.errors import ConfigError, SandboxError, SandboxGone
from . import options
from .output import progress, say
from .search import Search
from .stdio import exit_on_signals

UserOption = Annotated[
    str | None, typer.Option("--user", "-u", help="Act as this user, not the sandbox's default.")
]


def search_to_enter(spec: str | None, settings: list[str] | None) -> Search:
    """Refuse each setting that `connect` would ignore."""
    search = Search(spec, overrides := options.parse_overrides(None, settings))
    usable = {name for config in search.configs for name in config._options_for("access")}
    for option, _, _ in overrides:
        if option not in usable:
            raise ConfigError(
                f"A running sandbox keeps its own {option!r}. Here --set takes only "
                f"{', '.join(sorted(usable - {'type'}))}."
            )
    return search


@contextmanager
def entered(search: Search, name: str, require: Iterable[str] = ()) -> Iterator[sync.Runtime]:
    """The runtime's own `with` is not used, as that would stop a sandbox which we own."""
    with exit_on_signals():
        with progress(f"Entering {name}"):
            config, found = search.find(name)
            rt = sync.connect(config, found.name, require=require)
        try:
            yield rt
        finally:
            try:
                rt.detach()
            except SandboxGone:  # There is nothing left to let go of.
                pass
            except SandboxError as error:  # It must not hide the outcome of the work.
                say(f"warning: {error}", "yellow", to_stderr=True)
