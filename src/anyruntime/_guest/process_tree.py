"""Finding every process that a command started.

A daemon leaves its parent, session and environment behind, but keeps its resource limits. So each
command is tagged with a unique value of RLIMIT_LOCKS, which Linux inherits and does not enforce.
Where that limit is missing, as on macOS and gVisor, the tag is an environment variable.
"""

from __future__ import annotations

import os
import resource
import time

from .accelerated import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Iterable

    # This maps a process id to the ids of its parent and its session.
    Table = dict[int, tuple[int, int]]

_TAG_VARIABLE = "ANYRUNTIME_COMMAND"
_RLIMIT_LOCKS = 10
_CLOCK_BOOTTIME = 7  # Some builds of Python lack the name.
_MAX_FREEZE_ROUNDS = 100
_WAIT_FOR_STOP = 1.0
_HAS_PROC = os.path.exists("/proc/self/stat")
# gVisor's kernel has this fixed date, whatever name its runtime is known by.
ON_GVISOR = "Sun Jan 10 15:06:54 PST 2016" in os.uname().version or "gvisor" in os.uname().release


def read_proc(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""


def stat_fields(pid: int) -> list[bytes]:
    """Return the fields of a process's `stat` file from the state on, or none if it has gone."""
    return read_proc(pid, "stat").rpartition(b")")[2].split()


def _ps(*options: str) -> Iterable[list[str]]:
    with os.popen(" ".join(("LC_ALL=C /bin/ps", *options))) as output:
        output.reconfigure(errors="surrogateescape")  # type: ignore[attr-defined]
        text = output.read()
    return [line.split(None, 1) for line in text.split("\n") if line]


def process_table() -> Table:
    table = {}
    if _HAS_PROC:
        for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
            fields = stat_fields(pid)
            if fields:
                table[pid] = (int(fields[1]), int(fields[3]))
        return table
    for child, parent in _ps("ax -o pid= -o ppid="):
        try:
            table[int(child)] = (int(parent), os.getsid(int(child)))
        except OSError:
            pass
    return table


def with_descendants(roots: Iterable[int], table: Table) -> list[int]:
    children: dict[int, list[int]] = {}
    for pid, (parent, _) in table.items():
        children.setdefault(parent, []).append(pid)
    found = list(roots)
    seen = set(found)
    for pid in found:
        fresh = [child for child in children.get(pid, ()) if child not in seen]
        seen.update(fresh)
        found.extend(fresh)
    return found


def children_of(pid: int) -> set[int] | None:
    """Return the first few hundred children of a process's main thread, or None if unknown."""
    try:
        fd = os.open(f"/proc/{pid}/task/{pid}/children", os.O_RDONLY)
    except OSError:
        return None
    try:
        return {*map(int, os.read(fd, 4096).split())}
    finally:
        os.close(fd)


def own_descendants(table: Table) -> list[int]:
    return with_descendants([os.getpid()], table)[1:]


def send(pid: int, number: int) -> None:
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        pass


def kill_all(find: Callable[[], list[int]]) -> None:
    """Stop all that `find` returns, then kill them, so that none forks or sees another die."""
    frozen: dict[int, None] = {}  # They are killed in the order in which they were found.
    for _ in range(_MAX_FREEZE_ROUNDS):
        fresh = [pid for pid in find() if pid not in frozen]
        if not fresh:
            break
        for pid in fresh:
            send(pid, signal.SIGSTOP)
        frozen.update(dict.fromkeys(fresh))
    for pid in frozen:
        send(pid, signal.SIGKILL)


def left_by_guest(base: int, commands: list[int]) -> list[int]:
    """Find an earlier guest, if it is merely frozen, and the processes of its `commands`."""
    table = process_table()
    limits = {pid: set(read_proc(pid, "limits").split()) for pid in table}
    tags = {b"%d" % (base + command) for command in commands}
    guests = [pid for pid in table if b"%d" % base in limits[pid]]
    return guests + with_descendants([pid for pid in table if tags & limits[pid]], table)


def _soft_limit(pid: int, name: bytes) -> int:
    """Return a process's soft limit, or -1 if there is no limit, or no such process."""
    soft = b"".join(read_proc(pid, "limits").partition(name)[2].split(None, 1)[:1])
    return int(soft) if soft.isdigit() else -1


def resident_limit(pid: int) -> int:
    return _soft_limit(pid, b"Max resident set")


def has_died(pid: int) -> bool:
    """Return whether a process has gone or can be reaped, which needs its last thread to end."""
    fields = stat_fields(pid)
    return not fields or (fields[0] in b"ZX" and int(fields[17]) <= 1)


def stop(pid: int) -> None:
    """Stop a process, and wait a moment for that to take effect, which needs a turn on a core."""
    send(pid, signal.SIGSTOP)
    give_up_at = time.monotonic() + _WAIT_FOR_STOP
    while stat_fields(pid)[:1] in ([b"R"], [b"S"], [b"D"]) and time.monotonic() < give_up_at:
        time.sleep(0.0005)


class ExistingProcesses:
    """Records which processes exist now. It is cheap enough to make before every script."""

    def __init__(self) -> None:
        self._uptime = time.clock_gettime(_CLOCK_BOOTTIME) if _HAS_PROC else 0
        try:
            self._names = set(os.listdir("/proc") if _HAS_PROC else map(str, process_table()))
        except OSError:  # We are out of descriptors, and the script is on its way regardless.
            self._names = set()

    def has(self, pid: int) -> bool:
        """Return whether the process existed then, and its id has not been reused since."""
        if self._names and str(pid) not in self._names:
            return False
        fields = stat_fields(pid) if _HAS_PROC else []
        return not fields or int(fields[19]) <= self._uptime * os.sysconf("SC_CLK_TCK") + 1


class ProcessTrees:
    """Tags each command as it starts, and finds its process tree by that tag."""

    def __init__(self) -> None:
        # It is random, so that no process of another sandbox on this host carries one of our tags.
        self.base = (1 << 62) | (int.from_bytes(os.urandom(4), "big") >> 2 << 32)
        self._tags_by_limit = _HAS_PROC and self._limit_can_carry_tags()

    def _limit_can_carry_tags(self) -> bool:
        try:
            resource.setrlimit(_RLIMIT_LOCKS, (self.base, resource.RLIM_INFINITY))
        except (OSError, ValueError):
            return False
        return b" %d " % self.base in read_proc(os.getpid(), "limits")

    def tag_next_child(self, command: int, env: dict[str, str]) -> None:
        if self._tags_by_limit:
            resource.setrlimit(_RLIMIT_LOCKS, (self.base + command, resource.RLIM_INFINITY))
        else:
            env[_TAG_VARIABLE] = f"{self.base}.{command}."

    def untag_self(self) -> None:
        """`su` gives its children the limits of PID 1, which must then be no command's tag."""
        self.tag_next_child(0, {})

    def members(self, commands: dict[int, int | None]) -> list[int]:
        """List the processes of `commands`, which maps each to its first process, if alive."""
        table, sessions = process_table(), set(commands.values())
        if self._tags_by_limit:
            own = own_descendants(table)
            tags = {pid: _soft_limit(pid, b"Max file locks") - self.base for pid in own}
        else:
            tags = self._tags_in_variable(table)
        roots = {pid for pid, tag in tags.items() if tag in commands}
        roots.update(pid for pid in table if table[pid][1] in sessions)
        return with_descendants(sorted(roots), table)

    def all_members(self) -> list[int]:
        table = process_table()
        roots = set(own_descendants(table))
        if not _HAS_PROC:  # Only Linux hands us the orphans.
            roots.update(self._tags_in_variable(table))
        return with_descendants(sorted(roots), table)

    def _tags_in_variable(self, table: Table) -> dict[int, int]:
        """Map each process whose environment names one of our commands to that command."""
        if _HAS_PROC:
            texts = {p: os.fsdecode(read_proc(p, "environ")) for p in own_descendants(table)}
        else:
            texts = {int(row[0]): row[-1] for row in _ps("axeww -o pid= -o command=")}
        prefix = f"{_TAG_VARIABLE}={self.base}."
        tags = {pid: text.partition(prefix)[2][:20].split(".")[0] for pid, text in texts.items()}
        return {pid: int(tag) for pid, tag in tags.items() if tag.isdecimal()}
