"""Sandboxes on Prime Intellect's platform."""

from ._config import PrimeConfig, PrimeVolume
from ._runtime import PrimeRuntime

__all__ = ["PrimeConfig", "PrimeRuntime", "PrimeVolume"]
