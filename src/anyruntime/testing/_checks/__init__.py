"""The checks. None is destructive, since `runtime probe` runs them all on the user's machine."""

from .._check import Check
from . import (
    commands,
    deadlines,
    files,
    flags,
    killing,
    leaks,
    lifecycle,
    network,
    output,
    refusals,
    sessions,
    shells,
)

_MODULES = (
    commands,
    killing,
    output,
    files,
    lifecycle,
    leaks,
    sessions,
    deadlines,
    shells,
    flags,
    network,
    refusals,
)
CHECKS: tuple[Check, ...] = tuple(
    value for module in _MODULES for value in vars(module).values() if isinstance(value, Check)
)
