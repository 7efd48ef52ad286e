"""The options of the bubblewrap backend. Stored pickles name this module, so it must stay."""

from __future__ import annotations

import posixpath
from pathlib import PurePosixPath
from typing import Annotated, ClassVar, Self

from pydantic import model_validator

from ..._store.options import StoredImageName
from .. import Capability, GuestPython
from ..errors import cannot_honour
from ..options import (
    DEFAULT_IMAGE,
    GIB,
    HOST_GATEWAY,
    ContainerOptions,
    Count,
    HostPath,
    Lowered,
    Mount,
    Roles,
    parse_tmpfs_options,
)

SHM = "/dev/shm"
# bwrap mounts it. It takes the first two of these, and the others are what it does anyway.
_SHM_OPTIONS = {"size", "mode", "rw", "exec", "nosuid", "nodev", "relatime"}
# These are mounted last, and would cover a mount of the user's.
_SYSTEM_FOLDERS = ("/dev", "/proc", "/sys", GuestPython.folder)
# With less, the guest fails in ways that do not name the cause.
_LEAST_MEMORY_GB, _LEAST_CPUS = 1 / 64, 0.01


class BubblewrapConfig(ContainerOptions):
    """These are the options of the bubblewrap backend."""

    supports_mounts: ClassVar[bool] = True
    _roles: ClassVar[Roles] = {
        "task": ("pids_limit",),
        "limit": ("pids_limit",),
        "place": ("store", "subordinate_ids"),
        "access": ("store", "subordinate_ids"),
    }

    type: Annotated[str, Lowered] = "bubblewrap"
    image: StoredImageName | None = None
    guest_image: StoredImageName = DEFAULT_IMAGE
    pids_limit: Count | None = None
    store: HostPath | None = None
    subordinate_ids: bool = True

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.memory_gb is not None and self.memory_gb < _LEAST_MEMORY_GB:
            raise ValueError(f"memory_gb must be at least {_LEAST_MEMORY_GB} (16 MiB)")
        if self.cpus is not None and self.cpus < _LEAST_CPUS:
            raise ValueError(f"cpus must be at least {_LEAST_CPUS}")
        if self.shm_gb and (round(self.shm_gb * GIB) < 1 or SHM in self.tmpfs):
            raise ValueError("shm_gb must be a byte or more, and tmpfs must leave out /dev/shm")
        targets = [*self._mounts_by_target(), *self.tmpfs]
        if len(set(targets)) < len(self.mounts) + len(self.tmpfs) or "/" in targets:
            raise ValueError("each of the mounts and tmpfs needs a target of its own, other than /")
        return self

    def _mounts_by_target(self) -> dict[str, Mount]:
        return {"/" + posixpath.normpath(m.target).lstrip("/"): m for m in self.mounts}

    def _needs(self) -> dict[str, Capability]:
        for option in ("disk_gb", "gpu"):
            if getattr(self, option) is not None:
                cause = "its resource_limits cover at most CPUs, memory and processes"
                raise cannot_honour(self.type, option, "Drop it, or use Docker", cause)
        if HOST_GATEWAY in self.extra_hosts.values():
            cause = f"it has no {HOST_GATEWAY!r}"
            raise cannot_honour(self.type, "extra_hosts", "Use reach_host()", cause)
        targets = {"mounts": {*self._mounts_by_target()}, "tmpfs": self.tmpfs.keys() - {SHM}}
        for option, paths in targets.items():
            for path in map(PurePosixPath, sorted(paths)):
                if any(map(path.is_relative_to, _SYSTEM_FOLDERS)):
                    cause = f"{path} is among the folders that it mounts itself"
                    raise cannot_honour(self.type, option, "Choose another target", cause)
        if unknown := sorted(parse_tmpfs_options(self.tmpfs.get(SHM, "")).keys() - _SHM_OPTIONS):
            cause = f"{SHM} cannot have {unknown[0]!r}"
            raise cannot_honour(self.type, "tmpfs", "Give that only a size and a mode", cause)
        for target, options in self.tmpfs.items():
            if unsafe := sorted(parse_tmpfs_options(options).keys() & {"suid", "dev"}):
                cause = f"{target} cannot have {unsafe[0]!r}"
                raise cannot_honour(self.type, "tmpfs", "Drop that", cause)
        needs = super()._needs()
        if any(map(_names_other_owner, self.tmpfs.values())):
            needs = {**needs, "tmpfs": Capability.USER_SWITCHING}
        return {**needs, "pids_limit": Capability.RESOURCE_LIMITS} if self.pids_limit else needs


def _names_other_owner(tmpfs_options: str) -> bool:
    return any(int(parse_tmpfs_options(tmpfs_options).get(key, 0)) for key in ("uid", "gid"))
