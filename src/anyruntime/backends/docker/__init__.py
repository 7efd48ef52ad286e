"""One container per sandbox, on the engine that the `docker` command would use."""

from ._runtime import DockerConfig, DockerRuntime

__all__ = ["DockerConfig", "DockerRuntime"]
