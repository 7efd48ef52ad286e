"""Run each sandbox in a container, through Podman's API socket."""

from ._config import PodmanConfig
from ._runtime import PodmanRuntime

__all__ = ["PodmanConfig", "PodmanRuntime"]
