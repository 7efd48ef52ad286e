"""What a sandbox uses."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Usage:
    """What one sandbox uses, as it reports that itself. A figure that is unknown is None."""

    cpu_seconds: float | None = None
    """The processor time that it has taken since its start."""
    memory_bytes: int | None = None
    """The memory that it has now, without the idle files in the kernel's cache."""
    peak_memory_bytes: int | None = None
    """The most memory that it has had at once, with those files."""
    processes: int | None = None
    """How many processes run in it, besides our own."""
