"""Limit one sandbox's CPU, memory and processes, on cgroup v1 or on a delegated v2."""

from __future__ import annotations

import errno
import os
import re
import signal
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._core.errors import ConfigError, MachineLacks
from . import cgroup_parents, descriptors
from .memory import is_used_up

_OPTIONS = {"cpu": "cpus", "memory": "memory_gb", "pids": "pids_limit"}
_PREFIX = "anyruntime-"
_CPU_PERIOD_MICROSECONDS = 100_000
# These are missing where the kernel does not account for swap.
_SWAP_FILES = ("memory.swap.max", "memory.memsw.limit_in_bytes")


@dataclass(frozen=True)
class Limits:
    """None stands for no limit. `pids` counts threads too."""

    cpus: float | None = None
    memory_bytes: int | None = None
    pids: int | None = None


def why_unavailable() -> str | None:
    """Return None if this process can set all three limits, or else the reason and a remedy."""
    return next(iter(cgroup_parents.find().obstacles.values()), None)


class Cgroup:
    """One sandbox's cgroup. It is a child of this process's own, whose limits therefore hold too.

    On v1 it has a folder for each limit, and on v2 one for all. Only `create` makes anything.
    """

    def __init__(self, name: str) -> None:
        parents = cgroup_parents.find()
        self._name = _folder_name(name)
        self._is_v2 = parents.is_v2
        self._parents: Mapping[str, Path] = parents.folders
        self._limited: tuple[str, ...] = ()

    def to_json(self) -> dict[str, Any]:
        """Return a value for `json.dumps`. It serves for removal even if taken before `create`."""
        return {
            "name": self._name,
            "v2": self._is_v2,
            "parents": {controller: str(path) for controller, path in self._parents.items()},
            "limited": list(self._limited),
        }

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> Cgroup:
        """Return the same cgroup as `to_json` described, whichever cgroup this process is in."""
        cgroup = cls.__new__(cls)
        cgroup._name = _folder_name(value["name"])
        cgroup._is_v2 = value["v2"]
        cgroup._parents = {controller: Path(path) for controller, path in value["parents"].items()}
        cgroup._limited = tuple(value["limited"])
        return cgroup

    @property
    def folders(self) -> list[Path]:
        """These are all the folders that `create` may make."""
        return list(dict.fromkeys(map(self._folder, self._parents)))

    def create(self, limits: Limits) -> None:
        """Make the folders that the limits need. On MachineLacks, none is left."""
        settings = _settings(limits, self._is_v2)
        for controller in settings:
            if controller not in self._parents:
                raise MachineLacks(
                    cgroup_parents.find().obstacles[controller], _OPTIONS[controller]
                )
        for controller, files in settings.items():
            try:
                self._limit(controller, files)
            except OSError as error:
                with suppress(OSError):
                    self.remove()
                raise self._refusal(controller, error) from error
        self._limited = tuple(settings)

    def procs_files(self) -> list[Path]:
        """Return the files to which a process with one thread writes 0 in order to join."""
        # Moving only the writing thread avoids a global lock, which can take milliseconds.
        name = "cgroup.procs" if self._is_v2 else "tasks"
        return list(dict.fromkeys(self._folder(controller) / name for controller in self._limited))

    def mounts(self) -> list[tuple[Path, str]]:
        """Return each folder, with the absolute path at which programs in a sandbox expect it."""
        places = {
            "/sys/fs/cgroup" if self._is_v2 else f"/sys/fs/cgroup/{controller}": controller
            for controller in self._limited
        }
        return [(self._folder(controller), place) for place, controller in places.items()]

    def oom_kills(self) -> int:
        """Return how many of its processes were killed for lack of memory. Ask before `remove`."""
        events = self._memory_counters("memory.events" if self._is_v2 else "memory.oom_control")
        return events.get("oom_kill", 0)

    def memory_is_full(self) -> bool:
        """Return whether its memory is used up, which can stall its processes for long."""
        usage, limit = ("current", "max") if self._is_v2 else ("usage_in_bytes", "limit_in_bytes")
        try:
            memory = {
                "usage": int(self._memory_file(f"memory.{usage}")),
                "limit": int(self._memory_file(f"memory.{limit}")),
            }
        except ValueError:  # It has no limit, or is gone.
            return False
        return is_used_up({**memory, "stats": self._memory_counters("memory.stat")})

    def remove(self) -> bool:
        """Kill its processes and remove it. Return whether there was one.

        This does not wait. While the processes are dying it raises OSError with EBUSY: call again.
        """
        found, busy = False, None
        for folder in self.folders:
            try:
                _kill_processes(folder)
                folder.rmdir()
                found = True
            except OSError as error:
                if error.errno == errno.EBUSY:
                    busy = error
                elif error.errno not in (errno.ENOENT, errno.ENODEV):  # Another has removed it.
                    raise
        if busy:
            raise busy
        return found

    def _folder(self, controller: str) -> Path:
        return self._parents[controller] / self._name

    def _limit(self, controller: str, files: Mapping[str, object]) -> None:
        folder = self._folder(controller)
        if self._is_v2:
            cgroup_parents.enable_controllers(folder.parent)
        folder.mkdir(exist_ok=True)
        for name, value in files.items():
            if name not in _SWAP_FILES or (folder / name).exists():
                (folder / name).write_text(str(value))

    def _refusal(self, controller: str, error: OSError) -> MachineLacks:
        option = _OPTIONS[controller]
        remedy = f"Leave it out, or name another cgroup in {cgroup_parents.PARENT_VARIABLE}."
        if error.errno in (errno.EINVAL, errno.ERANGE):
            remedy = "Choose a value in the kernel's range, and within this process's own limit."
        place = error.filename or self._folder(controller)
        return MachineLacks(f"Cannot set `{option}` at {place}: {error.strerror}. {remedy}", option)

    def _memory_file(self, name: str) -> str:
        with suppress(KeyError, OSError):
            return (self._folder("memory") / name).read_text()
        return ""

    def _memory_counters(self, name: str) -> dict[str, int]:
        lines = map(str.split, self._memory_file(name).splitlines())
        return {key: int(count) for key, count in lines}


def _folder_name(name: str) -> str:
    """The prefix keeps even a damaged record from naming another program's cgroup."""
    if not re.fullmatch(r"[\w.-]+", name):
        raise ConfigError(f"{name!r} cannot name a cgroup. Use letters, digits, '_', '.' and '-'.")
    return _PREFIX + name.removeprefix(_PREFIX)


def _settings(limits: Limits, is_v2: bool) -> dict[str, dict[str, object]]:
    """Return the files to write for each controller that is needed, in the order to write them."""
    settings: dict[str, dict[str, object]] = {}
    if limits.cpus is not None:
        period = _CPU_PERIOD_MICROSECONDS
        quota = round(limits.cpus * period)
        settings["cpu"] = (
            {"cpu.max": f"{quota} {period}"}
            if is_v2
            else {"cpu.cfs_period_us": period, "cpu.cfs_quota_us": quota}
        )
    if (size := limits.memory_bytes) is not None:
        # Either way there is no swap beyond the limit: v1 counts memory and swap together.
        settings["memory"] = (
            {"memory.max": size, "memory.swap.max": 0}
            if is_v2
            else {"memory.limit_in_bytes": size, "memory.memsw.limit_in_bytes": size}
        )
    if limits.pids is not None:
        settings["pids"] = {"pids.max": limits.pids}
    return settings


def _kill_processes(folder: Path) -> None:
    if (folder / "cgroup.kill").exists():  # Only v2 has it, since Linux 5.14.
        (folder / "cgroup.kill").write_text("1")
        return
    # A process outside our pid namespace is listed as 0.
    for pid in set(map(int, (folder / "cgroup.procs").read_text().split())) - {0}:
        with suppress(ProcessLookupError, FileNotFoundError):
            process = descriptors.pidfd_open(pid)
            try:
                # The pid may have gone to another process since it was listed.
                if os.fsencode(f"/{folder.name}\n") in Path(f"/proc/{pid}/cgroup").read_bytes():
                    descriptors.pidfd_send_signal(process, signal.SIGKILL)
            finally:
                os.close(process)
