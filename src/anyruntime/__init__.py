"""One Runtime for agent and RL harnesses, with the same behaviour on every backend."""

import logging as _logging
from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from ._core.capabilities import Capability as Capability
from ._core.endpoint import Endpoint as Endpoint
from ._core.errors import AuthError as AuthError
from ._core.errors import BackendUnavailable as BackendUnavailable
from ._core.errors import CommandFailed as CommandFailed
from ._core.errors import CommandTimeout as CommandTimeout
from ._core.errors import ConfigError as ConfigError
from ._core.errors import FileTooLarge as FileTooLarge
from ._core.errors import InstallFailed as InstallFailed
from ._core.errors import PaymentRequired as PaymentRequired
from ._core.errors import PoolTimeout as PoolTimeout
from ._core.errors import RemovalFailed as RemovalFailed
from ._core.errors import SandboxError as SandboxError
from ._core.errors import SandboxFull as SandboxFull
from ._core.errors import SandboxGone as SandboxGone
from ._core.errors import SandboxUnreachable as SandboxUnreachable
from ._core.errors import ServerFailed as ServerFailed
from ._core.errors import SessionEnded as SessionEnded
from ._core.errors import StartFailed as StartFailed
from ._core.errors import UnknownUser as UnknownUser
from ._core.errors import Unsupported as Unsupported
from ._core.factory import backend_class as backend_class
from ._core.factory import create as create
from ._core.factory import register_backend as register_backend
from ._core.process import Job as Job
from ._core.process import Process as Process
from ._core.registry import backend_names as backend_names
from ._core.results import Result as Result
from ._core.runtime import Runtime as Runtime
from ._core.session import Session as Session
from ._core.snapshots import Snapshot as Snapshot

if _TYPE_CHECKING:
    from . import mcp as mcp
    from . import scripts as scripts
    from . import sync as sync
    from . import testing as testing
    from ._channel.runtime import ChannelRuntime as ChannelRuntime
    from ._core.config import Compose as Compose
    from ._core.config import Mount as Mount
    from ._core.config import Network as Network
    from ._core.config import RuntimeConfig as RuntimeConfig
    from ._core.inventory import gc as gc
    from ._core.inventory import list_sandboxes as list_sandboxes
    from ._core.inventory import list_snapshots as list_snapshots
    from ._core.inventory import remove_sandbox as remove_sandbox
    from ._core.owner import SandboxInfo as SandboxInfo
    from .backends.docker import DockerConfig as DockerConfig
    from .backends.docker import DockerRuntime as DockerRuntime
    from .backends.kubernetes import KubernetesConfig as KubernetesConfig
    from .backends.kubernetes import KubernetesRuntime as KubernetesRuntime
    from .backends.podman import PodmanConfig as PodmanConfig
    from .backends.podman import PodmanRuntime as PodmanRuntime
    from .backends.prime import PrimeConfig as PrimeConfig
    from .backends.prime import PrimeRuntime as PrimeRuntime
    from .backends.prime import PrimeVolume as PrimeVolume
    from .backends.subprocess import SubprocessConfig as SubprocessConfig
    from .backends.subprocess import SubprocessRuntime as SubprocessRuntime
    from .pool import Pool as Pool
else:
    # Loaded on first use, as pydantic takes longer to import than all of the above.
    _LAZY = {
        "._channel.runtime": ("ChannelRuntime",),
        "._core.config": ("Compose", "Mount", "Network", "RuntimeConfig"),
        "._core.inventory": ("gc", "list_sandboxes", "list_snapshots", "remove_sandbox"),
        "._core.owner": ("SandboxInfo",),
        ".backends.docker": ("DockerConfig", "DockerRuntime"),
        ".backends.kubernetes": ("KubernetesConfig", "KubernetesRuntime"),
        ".backends.podman": ("PodmanConfig", "PodmanRuntime"),
        ".backends.prime": ("PrimeConfig", "PrimeRuntime", "PrimeVolume"),
        ".backends.subprocess": ("SubprocessConfig", "SubprocessRuntime"),
        ".pool": ("Pool",),
    }
    __all__ = sorted(sum(_LAZY.values(), tuple(name for name in dir() if name[0].isalpha())))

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
