"""Find the cgroups below which this process may make its own, and get them ready for that."""

from __future__ import annotations

import errno
import functools
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import tenacity

CONTROLLERS = ("cpu", "memory", "pids")
PARENT_VARIABLE = "ANYRUNTIME_CGROUP_PARENT"
# On v2, a cgroup cannot both hold processes and limit its children. Its processes move here.
_LEAF = "anyruntime.harness"
_PROC = Path("/proc/self")
_RUN = Path("/run")
_Mount = tuple[list[str], PurePosixPath, Path]
_V1_REMEDY = f"Run as root on a writable /sys/fs/cgroup, or name your cgroup in {PARENT_VARIABLE}."
_V2_REMEDY = (
    "Start the program with `systemd-run --user --scope -p Delegate=yes` (as root, without "
    f"`--user`), or name an empty cgroup that you own in {PARENT_VARIABLE}."
)


@dataclass(frozen=True)
class Parents:
    """Each controller has either a parent's folder, or an obstacle: a reason with its remedy."""

    is_v2: bool
    folders: dict[str, Path]
    obstacles: dict[str, str]


class _Unusable(Exception):
    """No cgroup can be made here. The message is a clause that says why."""


@functools.cache
def find() -> Parents:
    """Look once, and change nothing."""
    own: dict[str, str] = {}
    for line in _read(_PROC / "cgroup").splitlines():
        _, controllers, cgroup = line.split(":", 2)
        own |= dict.fromkeys(controllers.split(","), cgroup)  # The line of v2 names none.
    is_v2 = own.keys().isdisjoint(CONTROLLERS)
    named = os.environ.get(PARENT_VARIABLE, "").strip()
    mounts = list(_mounts())
    folders, obstacles = {}, {}
    for controller in CONTROLLERS:
        hierarchy = "" if is_v2 else controller
        try:
            if hierarchy not in own:
                raise _Unusable("the kernel does not offer that controller")
            current = PurePosixPath(own[hierarchy])
            path = current.parent if current.name == _LEAF else current
            if named:
                path = _named_cgroup(named, mounts)
            folder = _folder_of(path, hierarchy, mounts)
            _check_writable(folder)
            if is_v2:
                _check_v2(folder, path, current, controller)
            folders[controller] = folder
        except _Unusable as reason:
            remedy = _V2_REMEDY if is_v2 else _V1_REMEDY
            obstacles[controller] = f"A {controller} limit takes a cgroup, but {reason}. {remedy}"
    return Parents(is_v2, folders, obstacles)


@tenacity.retry(
    # A process that forks while it is being moved can leave a child behind.
    retry=tenacity.retry_if_exception(lambda error: getattr(error, "errno", 0) == errno.EBUSY),
    stop=tenacity.stop_after_attempt(20),
    wait=tenacity.wait_fixed(0.005),
    reraise=True,
)
def enable_controllers(parent: Path) -> None:
    """Let a parent on v2 limit its children. Several harnesses may do this at once."""
    wanted = set(_read(parent / "cgroup.controllers").split()).intersection(CONTROLLERS)
    if wanted.issubset(_read(parent / "cgroup.subtree_control").split()):
        return
    if processes := _processes_in_the_way(parent):
        if not _is_delegated(parent):
            raise PermissionError(errno.EPERM, "It holds processes, and is not delegated")
        (parent / _LEAF).mkdir(exist_ok=True)
        for pid in processes:
            with suppress(ProcessLookupError):
                (parent / _LEAF / "cgroup.procs").write_text(pid)
    (parent / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in sorted(wanted)))


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _mounts() -> Iterator[_Mount]:
    """Yield the controllers, top cgroup and folder of each cgroup mount, the latest first."""
    for line in reversed(_read(_PROC / "mountinfo").split("\n")):
        mount, _, source = line.partition(" - ")
        kind, *_, options = source.split(" ") if source else ("", "")
        if kind in ("cgroup", "cgroup2"):
            top, folder = (
                re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field)
                for field in mount.split(" ")[3:5]
            )
            yield options.split(",") if kind == "cgroup" else [""], PurePosixPath(top), Path(folder)


def _named_cgroup(name: str, mounts: list[_Mount]) -> PurePosixPath:
    """Accept a path as /proc/self/cgroup shows it, or the cgroup's folder."""
    path = PurePosixPath("/", name)
    for _, top, folder in mounts:
        if path.is_relative_to(folder):
            return top / path.relative_to(folder)
    return path


def _folder_of(path: PurePosixPath, hierarchy: str, mounts: list[_Mount]) -> Path:
    for controllers, top, folder in mounts:
        # A path has ".." in it if it lies outside our cgroup namespace.
        if hierarchy in controllers and path.is_relative_to(top) and ".." not in path.parts:
            return folder / path.relative_to(top)
    raise _Unusable(f"the cgroup {path} is not mounted here")


def _check_writable(folder: Path) -> None:
    if not os.path.exists(folder / "cgroup.procs"):
        raise _Unusable(f"there is none at {folder}")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise _Unusable(f"this user cannot write to {folder}")


def _check_v2(folder: Path, path: PurePosixPath, current: PurePosixPath, controller: str) -> None:
    if _processes_in_the_way(folder) and not _is_delegated(folder):
        raise _Unusable(f"{folder} holds processes and is not delegated")
    if controller not in _read(folder / "cgroup.controllers").split():
        raise _Unusable(f"that controller is not delegated to {folder}")
    # To move a process, one must be able to write to the common ancestor of both cgroups.
    for ancestor, above in zip((path, *path.parents), (folder, *folder.parents), strict=False):
        if current.is_relative_to(ancestor):
            if os.access(above / "cgroup.procs", os.W_OK):
                return
            break
    raise _Unusable(f"this user cannot move a process from the cgroup {current} to {path}")


def _processes_in_the_way(folder: Path) -> list[str]:
    # The machine's root cgroup may keep its processes. It alone has no type.
    return _read(folder / "cgroup.procs").split() if (folder / "cgroup.type").exists() else []


def _is_delegated(folder: Path) -> bool:
    """Return whether the cgroup's manager has left it to us, so that its processes may move."""
    for attribute in ("user.delegate", "trusted.delegate"):
        with suppress(OSError):
            if os.getxattr(folder, attribute) == b"1":
                return True
    # A user's own systemd sets no such mark, but `systemd-run` leaves a unit file.
    uid = os.geteuid()
    manager = _RUN / f"user/{uid}" if f"user@{uid}.service" in folder.parts else _RUN
    if "Delegate=yes" in _read(manager / "systemd/transient" / folder.name).splitlines():
        return True
    if not (folder.parent / "cgroup.procs").exists():
        # The top of what is mounted is a container's own, unless systemd runs in the container.
        return not (_RUN / "systemd/system").exists()
    # Anyone else delegates a cgroup by changing its owner.
    return uid != 0 and folder.stat().st_uid == uid != folder.parent.stat().st_uid
