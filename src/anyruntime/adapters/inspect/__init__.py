"""Inspect's sandbox type `anyruntime`. Inspect imports this through an entry point."""

from ._provider import AnyruntimeSandbox

__all__ = ["AnyruntimeSandbox"]
