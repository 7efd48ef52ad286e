"""From SPEC, --image and --set to configs."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from .._core.config import Model, RuntimeConfig
from .._core.errors import ConfigError, UnsupportedOption, suggestion
from .._core.factory import backend_class, create, resolve_config
from .._core.profiles import folded, option_name
from .._core.toml import parse_toml

SPEC_HELP = "A backend's name, or the path of a TOML profile."

SpecArgument = Annotated[str, typer.Argument(metavar="SPEC", help=SPEC_HELP)]
ImageOption = Annotated[str | None, typer.Option("--image", help="The image to start.")]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override an option, as in env.NAME=value."),
]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Only show what would go.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]

Overrides = list[tuple[str, str | None, Any]]


def parse_overrides(image: str | None, settings: list[str] | None) -> Overrides:
    """Each is an option, the entry in it if there is one, and a value."""
    overrides: Overrides = [] if image is None else [("image", None, image)]
    for setting in settings or ():
        key, equals, text = setting.partition("=")
        option, dot, entry = key.partition(".")
        if not equals or not option.strip():
            raise ConfigError(f"--set takes KEY=VALUE, such as --set cpus=2, and not {key!r}.")
        is_toml = not dot and text.lstrip().startswith(("[", "{", '"'))
        try:
            value = parse_toml(f"value = {text}")["value"] if is_toml else text
        except ValueError:
            raise ConfigError(
                f"The value of --set {key} is not valid TOML. "
                'Write a list as ["a", "b"] and a table as {a = "b"}.'
            ) from None
        overrides.append((option_name(option), entry.strip() if dot else None, value))
    return overrides


def configure(spec: str, overrides: Overrides) -> RuntimeConfig:
    base = resolve_config(spec, {})
    options: dict[str, Any] = {}
    for option, entry, value in overrides:
        given = {option: value if entry is None else {entry: value}}
        value = folded(given, type(base))[option]
        if entry is not None:
            table = options.get(option, getattr(base, option, None))
            value = {**(dict(table) if isinstance(table, dict | Model) else {}), **value}
        options[option] = value
    return create(resolve_config(base, options)).config


def configure_where_possible(backend: str, overrides: Overrides) -> RuntimeConfig:
    """For a backend that the user did not name: leave out what it does not take."""
    known = backend_class(backend).config_class.model_fields
    overrides = [override for override in overrides if override[0] in known]
    while True:
        try:
            return configure(backend, overrides)
        except UnsupportedOption as refusal:
            rest = [override for override in overrides if override[0] != refusal.option]
            if rest == overrides:
                raise
            overrides = rest


def check_all_taken(overrides: Overrides, configs: list[RuntimeConfig]) -> None:
    known = sorted({option for config in configs for option in type(config).model_fields})
    for option, _, _ in overrides:
        if not any(option in config.model_fields_set for config in configs):
            hint = "Name one to see why." if option in known else suggestion(option, known)
            raise ConfigError(f"No backend takes the option {option!r}. {hint}")
