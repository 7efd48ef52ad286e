"""The part of a backend that needs no running sandbox."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .capabilities import Capability
from .errors import Unsupported
from .snapshots import Snapshot
from .usage import Usage

if TYPE_CHECKING:
    from .config import RuntimeConfig
    from .owner import SandboxInfo


class Provider:
    """A backend's engine, cluster or account. Name a subclass as a runtime's `provider_class`.

    Every method is optional. A provider is never closed, so each call releases what it opens.
    """

    def __init__(self, config: RuntimeConfig) -> None:
        self.config = config

    async def check_available(self) -> None:
        """Raise BackendUnavailable, with the fix, if no start can work. Provision nothing."""

    async def check_tools(self, capability: Capability) -> None:
        """Raise BackendUnavailable if this machine lacks a program that the capability takes."""

    async def list_sandboxes(self) -> list[SandboxInfo]:
        """Return every sandbox that has the labels of `owner_labels`, whoever owns it."""
        return []

    async def still_lingers(self, sandbox: SandboxInfo) -> bool:
        """For `gc`, of one whose starter is dead. Override it if a VM outlives its guest."""
        return sandbox.lingers

    async def remove_sandbox(self, sandbox: SandboxInfo) -> None:
        """Remove one that was listed. It is no error if it has gone since."""
        raise Unsupported(f"The {self.config.type} backend cannot remove {sandbox.id} by id.")

    async def _usage_of(self, sandbox: SandboxInfo) -> Usage:
        """For `runtime top`: what one that was listed uses, as far as that shows from outside."""
        return Usage()

    async def list_snapshots(self) -> list[Snapshot]:
        """Return every snapshot that anyruntime has taken here."""
        return []

    async def remove_snapshot(self, snapshot_id: str) -> None:
        """Do nothing if there is none such, and raise ConfigError for what is not ours."""
        raise Unsupported(f"The {self.config.type} backend cannot delete a snapshot.")
