"""Run each sandbox from an image, in namespaces, with no daemon and no root."""

from ._config import BubblewrapConfig
from ._runtime import BubblewrapRuntime

__all__ = ["BubblewrapConfig", "BubblewrapRuntime"]
