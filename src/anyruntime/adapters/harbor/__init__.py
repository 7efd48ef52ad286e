"""Harbor's environments on anyruntime: `--env anyruntime.adapters.harbor:Environment`."""

from ._environment import Environment

__all__ = ["Environment"]
