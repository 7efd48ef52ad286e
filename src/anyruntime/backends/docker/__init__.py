"""One container per sandbox, on the engine that the `docker` command would use."""

from ._config import DockerConfig
from ._runtime import DockerRuntime

__all__ = ["DockerConfig", "DockerRuntime"]
