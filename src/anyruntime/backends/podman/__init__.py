"""Run each sandbox in a container, through Podman's API socket."""

from ._runtime import PodmanConfig, PodmanRuntime

__all__ = ["PodmanConfig", "PodmanRuntime"]
