"""Run each sandbox in a container, on the engine that the `docker` command would use."""

from ._runtime import DockerConfig, DockerRuntime

__all__ = ["DockerConfig", "DockerRuntime"]
