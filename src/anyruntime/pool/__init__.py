"""A pool keeps sandboxes warm. Each one is used once and then destroyed."""

from ._limit import PoolLimit
from ._pool import Pool

__all__ = ["Pool", "PoolLimit"]
