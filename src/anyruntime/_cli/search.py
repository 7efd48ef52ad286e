"""Which backends a command asks, and finding a sandbox on them by its name or its id."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated

import typer

from .. import sync
from .._core.config import RuntimeConfig
from .._core.errors import BackendUnavailable, SandboxGone
from .._core.factory import backend_class
from .._core.inventory import named, no_such_sandbox
from .._core.owner import SandboxInfo
from .._core.registry import backend_names
from . import options

NAME_HELP = "A sandbox's name or id, as `runtime ls` shows it."

NameArgument = Annotated[str, typer.Argument(metavar="NAME", help=NAME_HELP)]
OnOption = Annotated[
    str | None,
    typer.Option(
        "--on",
        metavar="SPEC",
        help=f"{options.SPEC_HELP} By default, every backend that is not billed is searched.",
    ),
]


def unbilled_configs(
    overrides: options.Overrides, on_skip: Callable[[str, BackendUnavailable], None]
) -> list[RuntimeConfig]:
    """Return a config for each backend that may be asked without being named."""
    configs = []
    for name in backend_names():
        try:
            if not backend_class(name).billed:
                configs.append(options.configure_where_possible(name, overrides))
        except BackendUnavailable as error:
            on_skip(name, error)
    options.check_all_taken(overrides, configs)
    return configs


class Search:
    """It asks each backend at most once, and only until the sandbox is found."""

    def __init__(self, spec: str | None, overrides: options.Overrides) -> None:
        self._spec = spec
        self._skipped: list[str] = []
        self._listed: dict[str, list[SandboxInfo]] = {}
        self.configs = (
            [options.configure(spec, overrides)]
            if spec
            else unbilled_configs(overrides, lambda name, _: self._skipped.append(name))
        )

    def find(self, name_or_id: str) -> tuple[RuntimeConfig, SandboxInfo]:
        """Raises SandboxGone if no backend has it."""
        for config in self.configs:
            if found := named(self._list(config), name_or_id):
                return config, found
        raise self._not_found(name_or_id)

    def _list(self, config: RuntimeConfig) -> list[SandboxInfo]:
        if config.type not in self._listed:
            try:
                self._listed[config.type] = sync.list_sandboxes(config)
            except BackendUnavailable:
                if self._spec:
                    raise
                self._listed[config.type] = []
                self._skipped.append(config.type)
        return self._listed[config.type]

    def _not_found(self, name_or_id: str) -> SandboxGone:
        asked = [config.type for config in self.configs if config.type not in self._skipped]
        error = no_such_sandbox(name_or_id, " or ".join(asked))
        if not self._spec:
            skipped = ", ".join(self._skipped)
            others = f"a billed backend, or one that is unavailable ({skipped})"
            where = others if skipped else "a billed backend"
            error.args = (f"{error} If it is on {where}, name that with --on.",)
        return error
