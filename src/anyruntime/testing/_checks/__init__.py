"""The checks. None is destructive, since `runtime probe` runs them all on the user's machine."""

from .._check import Check
from . import commands, files, flags, killing, lifecycle, network, output, refusals, shells

CHECKS: tuple[Check, ...] = tuple(
    value
    for module in (commands, killing, output, files, lifecycle, shells, flags, network, refusals)
    for value in vars(module).values()
    if isinstance(value, Check)
)
