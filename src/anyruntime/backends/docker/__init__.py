"""Run each sandbox in a container, on the engine that the `docker` command would use."""

from ._config import DockerConfig
from ._runtime import DockerRuntime

__all__ = ["DockerConfig", "DockerRuntime"]
