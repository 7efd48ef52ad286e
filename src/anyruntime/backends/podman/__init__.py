"""The Docker backend, on Podman's API socket."""

from ._runtime import PodmanConfig, PodmanRuntime

__all__ = ["PodmanConfig", "PodmanRuntime"]
