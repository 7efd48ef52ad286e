"""Everything that a test could leave behind."""

import asyncio
import glob
import json
import os
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import docker

from anyruntime._core.owner import Owner
from anyruntime._core.watchdog import watchdog
from anyruntime._kit import resources
from anyruntime._linux.id_mapping import IdMapping
from anyruntime._store.store import Store


def process_table():
    """Each process's parent, state and command line."""
    command = ["ps", "-Aww", "-o", "pid=", "-o", "ppid=", "-o", "stat=", "-o", "args="]
    with subprocess.Popen(command, stdout=subprocess.PIPE, errors="replace") as ps:
        rows = [line.split(None, 3) for line in ps.stdout]
    return {int(pid): (int(ppid), *rest) for pid, ppid, *rest in rows if int(pid) != ps.pid}


def _has_no_children(pid):
    """As far as Linux says so, which is much quicker than ps."""
    with suppress(OSError):
        lists = list(Path(f"/proc/{pid}/task").glob("*/children"))
        children = (child for path in lists for child in path.read_text().split())
        commands = (Path(f"/proc/{child}/cmdline").read_bytes() for child in children)
        return bool(lists) and all(b"prime_standin" in command for command in commands)
    return False


def descendants(root):
    """Apart from Prime's stand-in, which lasts for all tests."""
    if _has_no_children(root):
        return {}
    table = {pid: row for pid, row in process_table().items() if "prime_standin" not in row[-1]}
    found = [root]
    for pid in found:
        found.extend(child for child, row in table.items() if row[0] == pid)
    return {pid: table[pid][-1][:200] for pid in found[1:]}


def still_running(pids):
    table = process_table()
    return [pid for pid in pids if pid in table and not table[pid][1].startswith("Z")]


def containers_of(engine, pid):
    return [name for kind, name in engine_resources(engine, pid) if kind == "container"]


def engine_resources(engine, pid):
    return [(kind, found.get("Id") or found["Name"]) for kind, found in _listed(engine, pid)]


def _listed(engine, pid):
    filters = {"label": "anyruntime.owner"}
    listed = {
        "container": engine.api.containers(all=True, filters=filters),
        "network": engine.api.networks(filters=filters),
        "volume": engine.api.volumes(filters=filters)["Volumes"] or [],
    }
    return [
        (kind, found)
        for kind in listed
        for found in listed[kind]
        if _is_owned_by(pid, found) and not _is_only_listed(engine, found)
    ]


def _is_owned_by(pid, found):
    """A harness in another PID namespace may have the same number.

    The label is empty in a snapshot's image, and so in another test's plain container of one.
    """
    owner = json.loads(found["Labels"]["anyruntime.owner"] or "{}")
    return owner.get("pid") == pid and owner["namespace"] == Owner.current().namespace


def _is_only_listed(engine, found):
    """The engine's list is the last place that a removed container leaves."""
    if found.get("State") in ("removing", "dead"):
        try:
            engine.api.inspect_container(found["Id"])
        except docker.errors.NotFound:
            return True
    return False


def scratch_folders(root):
    return [folder.name for folder in Path(root).glob("anyruntime-*") if not folder.is_socket()]


def socket_files(root):
    return [file for file in Path(root).glob("anyruntime-*") if file.is_socket()]


def stored_sandboxes(pid):
    """The folders that a harness has in the store of the bubblewrap backend, ended ones too."""
    found = []
    for record in map(Path, glob.glob(f"{Store(IdMapping.current()).sandboxes}/*/*.json")):
        with suppress(OSError, ValueError, KeyError):  # It is another worker's, and in flux.
            owner = json.loads(json.loads(record.read_text())["labels"]["anyruntime.owner"])
            found += [record.parent.name] * (owner["pid"] == pid)
    return found


def cgroups_of(name):
    return [folder for folder, _, _ in os.walk("/sys/fs/cgroup") if folder.endswith(name)]


def wait_for_watchdogs(root, before):
    """A killed harness's container may go before its watchdog has removed the socket's file."""
    give_up_at = time.monotonic() + 30
    while time.monotonic() < give_up_at:
        if {("socket", file.name) for file in socket_files(root)} <= before:
            return
        time.sleep(0.02)


def descriptors():
    # glibc's malloc opens this for a moment, on whichever thread first shrinks a heap of its own.
    read_by_malloc = [*map(os.stat, glob.glob("/proc/sys/vm/overcommit_memory"))]
    found = []
    for fd in map(int, os.listdir("/dev/fd")):
        try:
            status = os.fstat(fd)
        except OSError:  # The listing's own.
            continue
        if not any(os.path.samestat(status, other) for other in read_by_malloc):
            found.append((fd, status.st_ino))
    return found


def wait_for_removals():
    """Wait for what `stop()` has left to the background, on any event loop of this process."""
    resources._background.wait(timeout=120)


async def removals():
    """The same, in a coroutine."""
    if resources._background.running:
        await asyncio.to_thread(wait_for_removals)


@dataclass(frozen=True)
class EngineItem:
    """Its `details` tell a removal that we gave up from one that the engine has confirmed."""

    id: str
    details: str = field(compare=False)

    @classmethod
    def of(cls, found):
        name = found["Labels"].get("anyruntime.name")
        owned = "still owned" if is_watched(name) else "no longer owned"
        return cls(found.get("Id") or found["Name"], f"{name}, {found.get('State')}, {owned}")


def snapshot(scratch_root, engine):
    listed = _listed(engine, os.getpid()) if engine else []
    resources = [(kind, EngineItem.of(found)) for kind, found in listed]
    if engine:
        for adapter in engine.api.adapters.values():  # The witness's own connections.
            adapter.close()
    return {
        *resources,
        *(("process", *process) for process in descendants(os.getpid()).items()),
        *(("folder", folder) for folder in scratch_folders(scratch_root)),
        *(("socket", file.name) for file in socket_files(scratch_root)),
        *(("folder", name) for name in stored_sandboxes(os.getpid())),
        *(("descriptor", *descriptor) for descriptor in descriptors()),
    }


def is_watched(name):
    """Whether the watchdog would remove a resource of that name if this process ended now."""
    return any(key.endswith(f" {name}") for key in watchdog._orders)


def forget(name):
    """Give up a resource that stays owned for as long as this process runs."""
    for key in [key for key in watchdog._orders if key.endswith(f" {name}")]:
        resources._backlog.pop(key, None)
        watchdog.forget(key)
