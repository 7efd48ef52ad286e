"""The types that a backend's config is declared with, and what reads their values."""

from .._core.config import (
    DEFAULT_IMAGE,
    GIB,
    Amount,
    Compose,
    Duration,
    HostPath,
    Image,
    Listed,
    Lowered,
    Model,
    NetworkPolicy,
    OptionalDuration,
    RuntimeConfig,
    SandboxPath,
    Text,
)
from .._core.container_options import (
    HOST_GATEWAY,
    ExtraHosts,
    Platform,
    Tmpfs,
    Ulimits,
    parse_tmpfs_options,
)
from .._core.overlay import overlaid
from .._core.policy import Rule

__all__ = [
    "DEFAULT_IMAGE",
    "GIB",
    "HOST_GATEWAY",
    "Amount",
    "Compose",
    "Duration",
    "ExtraHosts",
    "HostPath",
    "Image",
    "Listed",
    "Lowered",
    "Model",
    "NetworkPolicy",
    "OptionalDuration",
    "Platform",
    "Rule",
    "RuntimeConfig",
    "SandboxPath",
    "Text",
    "Tmpfs",
    "Ulimits",
    "overlaid",
    "parse_tmpfs_options",
]
