"""The checks. None is destructive, since `runtime probe` runs them all on the user's machine."""

from .._check import Check
from . import (
    commands,
    entries,
    files,
    flags,
    killing,
    leaks,
    lifecycle,
    network,
    output,
    reconnecting,
    sessions,
    terminals,
    urls,
)

_MODULES = (
    commands,
    output,
    killing,
    files,
    entries,
    lifecycle,
    leaks,
    reconnecting,
    sessions,
    terminals,
    urls,
    flags,
)
_DEFINED = [value for module in _MODULES for value in vars(module).values()]
CHECKS: tuple[Check, ...] = tuple(
    v for v in (*_DEFINED, *flags.REFUSALS, *vars(network).values()) if isinstance(v, Check)
)
