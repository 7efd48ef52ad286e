"""One Runtime for agent and RL harnesses, with the same behaviour on every backend."""

import logging as _logging
from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from ._core.capabilities import Capability
from ._core.endpoint import Endpoint
from ._core.errors import (
    AuthError,
    BackendUnavailable,
    CommandFailed,
    CommandTimeout,
    ConfigError,
    FileTooLarge,
    InstallFailed,
    PaymentRequired,
    PoolTimeout,
    RemovalFailed,
    SandboxError,
    SandboxFull,
    SandboxGone,
    SandboxUnreachable,
    ServerFailed,
    SessionEnded,
    StartFailed,
    UnknownUser,
    Unsupported,
)
from ._core.event_types import CommandEvent, Event, FileEvent, LifecycleEvent
from ._core.factory import backend_class, create, register_backend
from ._core.files import FileInfo
from ._core.process import Job, Process
from ._core.registry import backend_names
from ._core.results import Result
from ._core.runtime import Runtime
from ._core.session import Session
from ._core.snapshots import Snapshot
from ._core.terminal import Terminal
from ._core.usage import Usage

__all__ = [
    "AuthError",
    "BackendUnavailable",
    "BubblewrapConfig",
    "BubblewrapRuntime",
    "Capability",
    "ChannelRuntime",
    "CommandEvent",
    "CommandFailed",
    "CommandTimeout",
    "Compose",
    "ConfigError",
    "DockerConfig",
    "DockerRuntime",
    "Endpoint",
    "Event",
    "FileEvent",
    "FileInfo",
    "FileTooLarge",
    "InstallFailed",
    "Job",
    "KubernetesConfig",
    "KubernetesRuntime",
    "LifecycleEvent",
    "Mount",
    "Network",
    "PaymentRequired",
    "PodmanConfig",
    "PodmanRuntime",
    "Pool",
    "PoolLimit",
    "PoolTimeout",
    "PrimeConfig",
    "PrimeRuntime",
    "PrimeVolume",
    "Process",
    "RemovalFailed",
    "Result",
    "Runtime",
    "RuntimeConfig",
    "SandboxError",
    "SandboxFull",
    "SandboxGone",
    "SandboxInfo",
    "SandboxUnreachable",
    "ServerFailed",
    "Session",
    "SessionEnded",
    "Snapshot",
    "StartFailed",
    "SubprocessConfig",
    "SubprocessRuntime",
    "Terminal",
    "UnknownUser",
    "Unsupported",
    "Usage",
    "backend_class",
    "backend_names",
    "connect",
    "create",
    "gc",
    "list_sandboxes",
    "list_snapshots",
    "register_backend",
    "remove_sandbox",
]

if _TYPE_CHECKING:
    from . import mcp as mcp
    from . import scripts as scripts
    from . import sync as sync
    from . import testing as testing
    from ._channel.runtime import ChannelRuntime
    from ._core.config import Compose, Mount, Network, RuntimeConfig
    from ._core.inventory import connect, gc, list_sandboxes, list_snapshots, remove_sandbox
    from ._core.owner import SandboxInfo
    from .backends.bubblewrap import BubblewrapConfig, BubblewrapRuntime
    from .backends.docker import DockerConfig, DockerRuntime
    from .backends.kubernetes import KubernetesConfig, KubernetesRuntime
    from .backends.podman import PodmanConfig, PodmanRuntime
    from .backends.prime import PrimeConfig, PrimeRuntime, PrimeVolume
    from .backends.subprocess import SubprocessConfig, SubprocessRuntime
    from .pool import Pool, PoolLimit
else:
    # Loaded on first use, as pydantic takes longer to import than all of the above.
    _LAZY = {
        "._channel.runtime": ("ChannelRuntime",),
        "._core.config": ("Compose", "Mount", "Network", "RuntimeConfig"),
        "._core.inventory": ("connect", "gc", "list_sandboxes", "list_snapshots", "remove_sandbox"),
        "._core.owner": ("SandboxInfo",),
        ".backends.bubblewrap": ("BubblewrapConfig", "BubblewrapRuntime"),
        ".backends.docker": ("DockerConfig", "DockerRuntime"),
        ".backends.kubernetes": ("KubernetesConfig", "KubernetesRuntime"),
        ".backends.podman": ("PodmanConfig", "PodmanRuntime"),
        ".backends.prime": ("PrimeConfig", "PrimeRuntime", "PrimeVolume"),
        ".backends.subprocess": ("SubprocessConfig", "SubprocessRuntime"),
        ".pool": ("Pool", "PoolLimit"),
    }

    def __getattr__(name: str) -> object:
        if name in ("mcp", "scripts", "sync", "testing"):
            return _import_module(f".{name}", __name__)
        for module, names in _LAZY.items():
            if name in names:
                return getattr(_import_module(module, __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


_logging.getLogger(__name__).addHandler(_logging.NullHandler())
