"""A sandbox's folder in the store, through which any process can find it, end it and remove it."""

from __future__ import annotations

import asyncio
import errno
import fcntl
import json
import os
import re
import signal
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import Any, Protocol

from ..._linux import descriptors
from ..._linux.cgroups import Cgroup
from ..._store.layers import names_in
from ..._store.store import Store
from .. import NAME_LABEL, OwnedResource, SandboxInfo
from ..utils import gather_all, in_thread, until_readable

ETC_FILES = ("hostname", "hosts", "resolv.conf")
# The record holds the labels and the cgroup. It is renamed once nothing runs.
_RECORD, _ENDED_RECORD = "record.json", "ended.json"
# bwrap writes the sandbox's first pid here, and keeps the file locked until it has reaped that.
_STATUS = "status"
_LAUNCHER = "launcher"
# The guest listens on this socket, to which no path in the sandbox leads.
_DOOR = "door"
# The guest needs the descriptors below this one for itself.
_FIRST_FREE_FD = 10
_ELSEWHERE = "it runs in another PID namespace than this process"
# A record that is still unreadable after this many seconds was cut short, as by a power cut.
_TIME_TO_WRITE = 60.0


class _Child(Protocol):
    def close(self) -> None: ...
    async def end(self) -> None: ...


class SandboxFolder(OwnedResource):
    kind = "sandbox"

    def __init__(self, store: Store, name: str, timeout: float) -> None:
        super().__init__(name, timeout=timeout, location=store.root)
        self.store = store
        self.hostname = name.rpartition("-")[2]
        self.cgroup: Cgroup | None = None
        self.children: list[_Child] = []
        """These processes of ours serve the sandbox, and are reaped when it is removed."""

    @property
    def path(self) -> Path:
        return self.store.sandboxes / self.name

    @property
    def layers(self) -> Path:
        return self.path / "layers"

    @property
    def upper(self) -> Path:
        return self.path / "upper"

    @property
    def ready_pipe(self) -> Path:
        """The network's program writes to this once it is ready."""
        return self.path / "ready"

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "children": []}

    def make(self, labels: Mapping[str, str], files: Mapping[str, str]) -> None:
        """Make the folder, once it is owned. `files` holds the texts of ETC_FILES and others."""
        self.store.prepare()
        self.path.mkdir(0o700)
        record = {"labels": labels, "cgroup": self.cgroup and self.cgroup.to_json()}
        (self.path / _RECORD).write_text(json.dumps(record))
        for name in ("root", "layers", "work", "upper"):
            (self.path / name).mkdir()
        self.upper.chmod(0o755)  # It becomes the sandbox's root folder, whatever our umask.
        for name, text in files.items():
            (self.path / name).write_text(text, "utf-8")
            (self.path / name).chmod(0o644)
        os.mknod(self.path / _STATUS)
        os.mkfifo(self.ready_pipe)

    def open_status(self) -> int:
        """Return a descriptor for bwrap's --json-status-fd. The caller closes its own copy."""
        fd = os.open(self.path / _STATUS, os.O_WRONLY)
        fcntl.flock(fd, fcntl.LOCK_EX)
        return fd

    @contextmanager
    def _door_path(self) -> Iterator[str]:
        """The real path may be too long for a socket."""
        fd = os.open(self.path, os.O_PATH)
        try:
            yield f"/proc/self/fd/{fd}/{_DOOR}"
        finally:
            os.close(fd)

    def open_door(self) -> int:
        """Return a listening socket for the guest to inherit. The caller closes its own copy."""
        with socket.socket(socket.AF_UNIX) as door, self._door_path() as path:
            door.bind(path)
            door.listen()
            return fcntl.fcntl(door, fcntl.F_DUPFD_CLOEXEC, _FIRST_FREE_FD)

    def dial_door(self) -> socket.socket:
        """Raises OSError if no guest listens."""
        caller = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            with self._door_path() as path:
                caller.connect(path)
        except OSError:
            caller.close()
            raise
        return caller

    async def _is_running(self) -> bool:
        return _is_locked(self.path)

    def note_launcher(self, pid: int) -> None:
        """Record the leader of the process group in which the sandbox is until it is set up."""
        (self.path / _LAUNCHER).write_text(json.dumps([pid, _pid_namespace("self")]))

    def status(self) -> dict[str, int]:
        """Return what bwrap has said: the pid and the namespaces, and last the exit code."""
        said: dict[str, int] = {}
        with suppress(FileNotFoundError, ValueError):
            for line in (self.path / _STATUS).read_bytes().splitlines():
                said |= json.loads(line)
        return said

    async def kill(self, *, is_orphan: bool = False) -> None:
        """Return once all of the sandbox's processes are dead. Raises OSError if it cannot yet.

        `is_orphan` says that its bwrap has just died, so that it may run although the lock is free.
        """
        if not (is_orphan or _is_locked(self.path)):
            return
        launcher = self._launcher_pid()
        if not self.status():
            if launcher is None:
                raise OSError(errno.EBUSY, "it is just being launched")
            with suppress(ProcessLookupError):
                os.killpg(launcher, signal.SIGKILL)
        if status := self.status():  # It may have got this far before that kill.
            async with asyncio.timeout(self.timeout):
                await _kill_namespace(status["child-pid"], status["pid-namespace"])

    def _launcher_pid(self) -> int | None:
        """Raises OSError if the recorded pids mean nothing here, so would pass for dead ones."""
        try:
            pid, namespace = json.loads((self.path / _LAUNCHER).read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        if namespace != _pid_namespace("self"):
            raise OSError(errno.EBUSY, _ELSEWHERE)
        return int(pid)

    def mark_ended(self) -> None:
        """It is listed from now on only if its owner does not live to remove it."""
        with suppress(FileNotFoundError):
            (self.path / _RECORD).rename(self.path / _ENDED_RECORD)

    async def _delete(self) -> bool:
        await self.kill()
        await gather_all(child.end() for child in self.children)
        if not os.path.lexists(self.path):
            return False
        if cgroup := self.cgroup or recorded_cgroup(self.path):
            await in_thread(cgroup.remove)  # A removal may wait long for a lock in the kernel.
        for name in ("upper", "work"):
            await self.store.remove_tree(self.path / name)
        await self.store.release(self.layers)
        await in_thread(_remove_flat, self.path)
        return True

    def _is_transient(self, error: Exception) -> bool:
        """A folder is not empty if its owner has renamed the record since we listed it."""
        return isinstance(error, OSError) and error.errno in (errno.EBUSY, errno.ENOTEMPTY)


def _is_locked(folder: Path) -> bool:
    try:
        with (folder / _STATUS).open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, FileNotFoundError) as error:
        return isinstance(error, BlockingIOError)
    return False


def _pid_namespace(process: int | str) -> int:
    return os.stat(f"/proc/{process}/ns/pid").st_ino


async def _kill_namespace(pid: int, namespace: int) -> None:
    """Kill a PID namespace's first process, which the kernel lets exit only after all others."""
    try:
        pidfd = descriptors.pidfd_open(pid)
    except ProcessLookupError:
        return
    try:
        with suppress(FileNotFoundError, ProcessLookupError):  # It is on its way out.
            try:
                if _pid_namespace(pid) != namespace:
                    raise OSError(errno.EBUSY, _ELSEWHERE)
            except PermissionError:  # Linux also says so if it is reaped during the lookup.
                descriptors.pidfd_send_signal(pidfd, 0)
                raise
            descriptors.pidfd_send_signal(pidfd, signal.SIGKILL)
        await until_readable(pidfd)
    finally:
        os.close(pidfd)


def _remove_flat(folder: Path) -> None:
    """Remove a folder of files and empty folders. The record goes last, so `gc` finds any rest."""
    for name in sorted(names_in(folder), key=lambda name: name in (_RECORD, _ENDED_RECORD)):
        with suppress(FileNotFoundError):  # Another process may be removing it too.
            (os.rmdir if (folder / name).is_dir() else os.unlink)(folder / name)
    with suppress(FileNotFoundError):
        folder.rmdir()


def recorded_cgroup(folder: Path) -> Cgroup | None:
    for name in (_RECORD, _ENDED_RECORD):
        with suppress(FileNotFoundError, ValueError):
            recorded = json.loads((folder / name).read_bytes())["cgroup"]
            return Cgroup.from_json(recorded) if recorded else None
    return None


def is_sandbox_name(name: str) -> bool:
    return bool(re.fullmatch(r"anyruntime-[a-z0-9-]+", name))


def list_folders(store: Store, backend: str) -> list[SandboxInfo]:
    records = product(names_in(store.sandboxes), (_RECORD, _ENDED_RECORD))
    found = (_describe(store.sandboxes / folder / name, backend) for folder, name in records)
    return [info for info in found if info]


def _describe(record: Path, backend: str) -> SandboxInfo | None:
    try:
        made, text = record.stat().st_mtime, record.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        labels = json.loads(text)["labels"]
    except ValueError:
        if time.time() < made + _TIME_TO_WRITE:
            return None
        labels = {}
    labels[NAME_LABEL] = record.parent.name
    info = SandboxInfo.from_labels(backend, labels, made, is_running=_is_locked(record.parent))
    return info if record.name == _RECORD or info.owner_state != "alive" else None
