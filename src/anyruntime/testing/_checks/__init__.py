"""The checks. None is destructive, since `runtime probe` runs them all on the user's machine."""

from .._check import Check
from . import commands, files, flags, killing, leaks, lifecycle, network, sessions

_MODULES = (commands, killing, files, lifecycle, leaks, sessions, flags, network)
CHECKS: tuple[Check, ...] = tuple(
    value for module in _MODULES for value in vars(module).values() if isinstance(value, Check)
)
