"""A sandbox's folder in the store, through which any process can find it, end it and remove it."""

from __future__ import annotations

import asyncio
import errno
import fcntl
import json
import os
import re
import signal
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..._linux.cgroups import Cgroup
from ..._store.layers import names_in
from ..._store.store import Store
from .. import NAME_LABEL, OwnedResource, ProcessLink, SandboxInfo
from ..utils import gather_all, until_readable

ETC_FILES = ("hostname", "hosts", "resolv.conf")
# The record holds the labels and the cgroup. It is renamed once nothing runs.
_RECORD, _ENDED_RECORD = "record.json", "ended.json"
# bwrap writes the sandbox's first pid here, and keeps the file locked until it has reaped that.
_STATUS = "status"


class SandboxFolder(OwnedResource):
    kind = "sandbox"

    def __init__(self, store: Store, name: str, timeout: float) -> None:
        super().__init__(name, timeout=timeout, location=store.root)
        self.store, self.path = store, store.sandboxes / name
        self.layers, self.upper = self.path / "layers", self.path / "upper"
        self.hostname = name.rpartition("-")[2]
        self.cgroup: Cgroup | None = None
        self.children: list[ProcessLink] = []
        """These processes of ours serve the sandbox, and are reaped when it is removed."""

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "children": []}

    def make(self, labels: Mapping[str, str], etc: Mapping[str, str]) -> None:
        """Own the folder and make it. `etc` holds the text of each of ETC_FILES."""
        self.own()
        self.store.prepare()
        self.path.mkdir(0o700)
        record = {"labels": labels, "cgroup": self.cgroup and self.cgroup.to_json()}
        (self.path / _RECORD).write_text(json.dumps(record))
        for name in ("root", "layers", "work", "upper"):
            (self.path / name).mkdir()
        self.upper.chmod(0o755)  # It becomes the sandbox's root folder, whatever our umask.
        for name, text in etc.items():
            (self.path / name).write_text(text, "utf-8")
            (self.path / name).chmod(0o644)

    def open_status(self) -> int:
        """Return a descriptor for bwrap's --json-status-fd. The caller closes its own copy."""
        fd = os.open(self.path / _STATUS, os.O_WRONLY | os.O_CREAT, 0o600)
        fcntl.flock(fd, fcntl.LOCK_EX)
        return fd

    async def kill(self, *, is_orphan: bool = False) -> None:
        """Return once all of the sandbox's processes are dead. Raises OSError if it is too soon.

        `is_orphan` says that its bwrap was killed, so that it may run although the lock is free.
        """
        try:
            status = (self.path / _STATUS).open()
        except FileNotFoundError:
            return
        with status:
            with suppress(BlockingIOError):
                fcntl.flock(status, fcntl.LOCK_SH | fcntl.LOCK_NB)
                if not is_orphan:
                    return
            try:
                first = json.loads(status.readline())
            except ValueError:
                raise BlockingIOError(errno.EBUSY, "it is still being set up") from None
        async with asyncio.timeout(self.timeout):
            await _kill_namespace(first["child-pid"], first["pid-namespace"])

    def mark_ended(self) -> None:
        """It is listed from now on only if its owner does not live to remove it."""
        with suppress(FileNotFoundError):
            (self.path / _RECORD).rename(self.path / _ENDED_RECORD)

    async def _delete(self) -> bool:
        await self.kill()
        await gather_all(child.end() for child in self.children)
        if not os.path.lexists(self.path):
            return False
        if cgroup := self.cgroup or _recorded_cgroup(self.path):
            cgroup.remove()
        for name in ("upper", "work"):
            with suppress(OSError):  # A start that found no descriptor left has nothing more.
                (self.path / name).rmdir()
            if os.path.lexists(self.path / name):
                await self.store.remove_tree(self.path / name)
        await self.store.release(self.layers)
        _remove_flat(self.path)
        return True

    def _is_transient(self, error: Exception) -> bool:
        return isinstance(error, OSError) and error.errno == errno.EBUSY


async def _kill_namespace(pid: int, namespace: int) -> None:
    """Kill a PID namespace's first process, which the kernel lets exit only after all others."""
    try:
        pidfd = os.pidfd_open(pid)
    except ProcessLookupError:
        return
    try:
        with suppress(FileNotFoundError, ProcessLookupError):  # It is on its way out.
            if os.stat(f"/proc/{pid}/ns/pid").st_ino != namespace:
                raise OSError(errno.EBUSY, "it runs in another PID namespace than this process")
            signal.pidfd_send_signal(pidfd, signal.SIGKILL)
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


def _recorded_cgroup(folder: Path) -> Cgroup | None:
    for name in (_RECORD, _ENDED_RECORD):
        with suppress(FileNotFoundError, ValueError):
            recorded = json.loads((folder / name).read_bytes())["cgroup"]
            return Cgroup.from_json(recorded) if recorded else None
    return None


def is_sandbox_name(name: str) -> bool:
    return bool(re.fullmatch(r"anyruntime-[a-z0-9-]+", name))


def list_folders(store: Store, backend: str) -> list[SandboxInfo]:
    found, folders = [], names_in(store.sandboxes)
    for name in (_RECORD, _ENDED_RECORD):
        for record in (store.sandboxes / folder / name for folder in folders):
            with suppress(
                FileNotFoundError, NotADirectoryError, ValueError
            ):  # It is just being made or removed.
                labels = json.loads(record.read_bytes())["labels"]
                info = SandboxInfo.from_labels(backend, labels, record.stat().st_mtime)
                is_shown = name == _RECORD or info.owner_state != "alive"
                found += [info] if is_shown and labels[NAME_LABEL] == record.parent.name else []
    return found
