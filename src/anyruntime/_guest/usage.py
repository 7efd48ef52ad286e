"""What the sandbox uses: from its cgroup if it has one of its own, or else from its processes."""

from __future__ import annotations

import os

from . import process_tree
from .framing import Message

_CGROUPS = "/sys/fs/cgroup"


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def counter(text: bytes, name: bytes = b"") -> int | None:
    """Return the number on the line that begins with `name`, or else the only one."""
    words = (b"\n" + text).partition(b"\n%b " % name)[2].split(None, 1) if name else text.split()
    return int(words[0]) if words and words[0].isdigit() else None


class Cgroup:
    """The guest's cgroup, on v1 or v2. It is read only if the backend says that it `is_own`."""

    def __init__(self, is_own: bool) -> None:
        # gVisor only imitates these files.
        text = _read("/proc/self/cgroup") if is_own and not process_tree.ON_GVISOR else b""
        rows = (line.split(":", 2) for line in os.fsdecode(text).splitlines())
        self._paths = {name: row[-1] for row in rows for name in row[1].split(",")}

    def _folder(self, controller: str) -> str | None:
        """A container sees its own cgroup where the machine sees the root."""
        name = controller if controller in self._paths else ""
        if name not in self._paths:
            return None
        for folder in (f"{_CGROUPS}/{name}{self._paths[name]}", f"{_CGROUPS}/{name}"):
            if os.path.exists(f"{folder}/cgroup.procs"):
                return folder
        return None

    def _is_machine(self, controller: str, folder: str) -> bool:
        """Whether this is the root, as in a VM. It has no counters of its own on v2."""
        if controller in self._paths:
            return os.path.exists(f"{folder}/release_agent")
        return not os.path.exists(f"{folder}/cgroup.type")

    def _read(self, controller: str, on_v1: str, on_v2: str) -> bytes:
        folder = self._folder(controller)
        if not folder or self._is_machine(controller, folder):
            return b""
        return _read(f"{folder}/{on_v1 if controller in self._paths else on_v2}")

    def kill_counter(self) -> str | None:
        """Return the file with a line `oom_kill N` that counts kills in this sandbox alone."""
        folder = self._folder("memory")
        if folder and self._is_machine("memory", folder):
            return "/proc/vmstat" if self._paths.get("memory", self._paths.get("")) == "/" else None
        return (
            folder and f"{folder}/memory.{'oom_control' if 'memory' in self._paths else 'events'}"
        )

    def usage(self) -> Message:
        """Return those of the figures that it has."""
        cpu = self._read("cpuacct", "cpuacct.usage", "cpu.stat")
        spent, unit = (
            (counter(cpu), 1e9) if cpu[:1].isdigit() else (counter(cpu, b"usage_usec"), 1e6)
        )
        memory = counter(self._read("memory", "memory.usage_in_bytes", "memory.current"))
        details = self._read("memory", "memory.stat", "memory.stat")
        idle = counter(details, b"total_inactive_file") or counter(details, b"inactive_file") or 0
        peak = self._read("memory", "memory.max_usage_in_bytes", "memory.peak")
        # A process outside our namespace is listed as 0.
        pids = {*map(int, self._read("memory", "cgroup.procs", "cgroup.procs").split())}
        figures = {
            "cpu_seconds": spent and spent / unit,
            "memory_bytes": memory and max(0, memory - idle),
            "peak_memory_bytes": counter(peak),
            "processes": len(pids - {0, 1, os.getpid()}) if pids else None,
        }
        return {name: value for name, value in figures.items() if value is not None}


def usage_of_processes() -> Message:
    """Add up the guest and its descendants. With no /proc, nothing is known."""
    own = process_tree.stat_fields(os.getpid())
    if not own:
        return {}
    pids = process_tree.own_descendants(process_tree.process_table())
    return add_up([own, *filter(None, map(process_tree.stat_fields, pids))])


def add_up(rows: list[list[bytes]]) -> Message:
    """Take the `stat_fields` of a guest and then of its descendants.

    A process that has ended counts in its parent's time.
    """
    ticks = sum(int(ticks) for fields in rows for ticks in fields[11:15])
    return {
        "cpu_seconds": ticks / os.sysconf("SC_CLK_TCK"),
        "memory_bytes": sum(int(fields[21]) for fields in rows) * os.sysconf("SC_PAGE_SIZE"),
        "processes": sum(fields[0] not in b"ZX" for fields in rows[1:]),
    }
