"""A pool keeps sandboxes warm. Each one is used once and then destroyed."""

from ._pool import Pool

__all__ = ["Pool"]
