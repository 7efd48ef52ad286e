"""Who started a sandbox, and whether they are known to be dead."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal

from .errors import lacks_descriptors

NAME_LABEL = "anyruntime.name"
OWNER_LABEL = "anyruntime.owner"
PROJECT_LABEL = "anyruntime.project"
# A sandbox with this label may outlive its owner, and ends itself if no other claims it.
LINGER_LABEL = "anyruntime.linger"
# This holds the secret that lets a harness connect. No listing shows it.
KEY_LABEL = "anyruntime.key"

OwnerState = Literal["alive", "dead", "unknown"]

# The kernel gives the first PID namespace this number on every boot.
_ROOT_PID_NAMESPACE = "pid:[4026531836]"


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read().strip()
    except OSError as error:
        if lacks_descriptors(error):  # A blank would name an owner whom `gc` never finds dead.
            raise
        return ""


def _stat(pid: int) -> list[str]:
    return _read(f"/proc/{pid}/stat").rpartition(")")[2].split()


@dataclass(frozen=True, kw_only=True)
class Owner:
    """A harness process. A pid alone could be reused, or belong to another host or container."""

    host: str
    pid: int
    machine: str
    boot: str
    namespace: str
    started: str

    @classmethod
    def current(cls) -> Owner:
        return cls.of_process(os.getpid())

    @classmethod
    def of_process(cls, pid: int) -> Owner:
        """Describe a living process of this machine and PID namespace."""
        machine = _read("/etc/machine-id")
        stat = _stat(pid)
        return cls(
            host=os.uname().nodename,
            pid=pid,
            # The id itself is meant to stay on the machine.
            machine=machine and hashlib.sha256(f"anyruntime {machine}".encode()).hexdigest()[:16],
            boot=_read("/proc/sys/kernel/random/boot_id"),
            namespace=os.readlink("/proc/self/ns/pid") if stat else "",
            started=stat[19] if stat else "",
        )

    @classmethod
    def from_label(cls, label: str) -> Owner | None:
        try:
            stored = json.loads(label)
            owner = cls(**{name: stored[name] for name in cls.__dataclass_fields__})
        except (ValueError, TypeError, KeyError, RecursionError):
            return None
        valid = type(owner.pid) is int and 0 < owner.pid < 2**31 and isinstance(owner.host, str)
        return owner if valid else None

    def label(self) -> str:
        return json.dumps(vars(self), separators=(",", ":"))

    def state(self) -> OwnerState:
        here = Owner.current()
        if (self.host, self.machine, self.namespace) != (here.host, here.machine, here.namespace):
            return "unknown"
        if self.boot != here.boot:
            rebooted = self.machine and self.namespace == _ROOT_PID_NAMESPACE
            return "dead" if rebooted else "unknown"
        try:
            os.kill(self.pid, 0)
        except ProcessLookupError:
            return "dead"
        except PermissionError:
            pass
        stat = _stat(self.pid)
        is_zombie = stat[:1] == ["Z"] and stat[17] == "1"
        return "dead" if is_zombie or (stat and stat[19] != self.started) else "alive"


_other_owners: dict[str, Owner] = {}


def owner_labels(name: str) -> dict[str, str]:
    """The labels that mark a sandbox as ours, and as this process's."""
    owner = _other_owners.get(name) or Owner.current()
    return {NAME_LABEL: name, OWNER_LABEL: owner.label()}


@contextmanager
def labelled_as_owned_by(pid: int, name: str) -> Iterator[None]:
    """Label the sandbox of this name as another process's, so that a check can try `gc` on it."""
    _other_owners[name] = Owner.of_process(pid)
    try:
        yield
    finally:
        del _other_owners[name]


@dataclass(frozen=True, kw_only=True)
class SandboxInfo:
    """A sandbox that exists now, found by its labels."""

    type: str
    id: str
    name: str
    created: float
    """Seconds since the epoch."""
    labels: Mapping[str, str] = field(repr=False, hash=False)
    is_running: bool = field(default=True, compare=False)
    """False if the backend knows that it has not started yet, or has ended."""
    _key = ""  # It is no field, so that `dataclasses.asdict` leaves the secret out.

    @classmethod
    def from_labels(
        cls,
        type: str,
        labels: Mapping[str, str],
        created: float | str,
        id: str = "",
        *,
        is_running: bool = True,
    ) -> SandboxInfo:
        """Its name is in `labels`, and is its id by default. `created` may be an ISO 8601 time."""
        name = labels[NAME_LABEL]
        at = timestamp_of(datetime.fromisoformat(created)) if isinstance(created, str) else created
        key = (labels := dict(labels)).pop(KEY_LABEL, "")
        info = cls(
            type=type, id=id or name, name=name, created=at, labels=labels, is_running=is_running
        )
        object.__setattr__(info, "_key", key)
        return info

    @property
    def lingers(self) -> bool:
        """Whether it runs with `linger` or `keep_on_error`, so that it may outlive `owner`."""
        return self.is_running and bool(self.labels.get(LINGER_LABEL))

    @property
    def _owner(self) -> Owner | None:
        return Owner.from_label(self.labels.get(OWNER_LABEL, ""))

    @property
    def owner(self) -> str | None:
        """The harness that started it, as pid@host."""
        owner = self._owner
        return f"{owner.pid}@{owner.host}" if owner else None

    @property
    def owner_state(self) -> OwnerState:
        """Unknown for an owner on another host or in another container."""
        owner = self._owner
        return owner.state() if owner else "unknown"


def timestamp_of(moment: datetime) -> float:
    """Return the seconds since the epoch. A service's time that names no zone is in UTC."""
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
