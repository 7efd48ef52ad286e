"""A task's limits: reading them, and going on without those that cannot be enforced."""

from __future__ import annotations

import re
from functools import cache
from logging import Logger
from typing import Any

import anyruntime as ar

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?([kmg]?)b?", re.IGNORECASE)
_PER_GB = {"": 2**30, "k": 2**20, "m": 2**10, "g": 1}


def parse_gigabytes(text: str) -> float | None:
    """Convert a size as Docker writes it, such as "512m". Return None if it is not one."""
    size = _SIZE.fullmatch(text)
    return float(size[1]) / _PER_GB[size[2].lower()] if size else None


def without_unenforceable(
    backend: ar.Runtime, options: dict[str, Any], log: Logger, advice: str
) -> dict[str, Any]:
    """Leave out the CPU and memory limits if this machine denies them to `backend`, and warn once.

    A backend that never has limits still refuses them. `log` is the framework's, as its runner
    shows no other.
    """
    if ar.Capability.RESOURCE_LIMITS not in type(backend).capabilities - backend.capabilities:
        return options
    kept = dict(options)
    for option, name in (("cpus", "CPU"), ("memory_gb", "memory")):
        if kept.pop(option, None):
            reason = backend._lacks(ar.Capability.RESOURCE_LIMITS, "It")
            _warn_once(log, f"Tasks run without their {name} limit. {reason} {advice}")
    return kept


@cache
def _warn_once(log: Logger, message: str) -> None:
    log.warning("%s", message)
