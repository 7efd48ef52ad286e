"""Build the command that turns a folder of layers into a sandbox. This starts nothing."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from pathlib import Path, PurePosixPath

from ..._linux.id_mapping import IdMapping
from .. import GuestPython
from ..options import GIB, parse_tmpfs_options
from ._config import SHM, BubblewrapConfig
from ._folder import ETC_FILES, SandboxFolder
from ._machine import program

# These are Docker's defaults but for NET_RAW, which the Docker backend drops too, and MKNOD, as
# no cgroup guards the devices here.
_CAPABILITIES = (
    *("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID", "SETFCAP"),
    *("SETPCAP", "NET_BIND_SERVICE", "SYS_CHROOT", "AUDIT_WRITE"),
)
# bwrap makes those ambient, so a command of any user would keep them. As the host's root, it also
# leaves the others in the bounding set. Option 47 of prctl is PR_CAP_AMBIENT, whose 1 asks, and
# option 24 is PR_CAPBSET_DROP. capset takes its version, then the effective, permitted and
# inheritable sets, and no capability is ambient unless it is inheritable. The harness's groups go
# too, where they may.
_DROP_PRIVILEGES = """
import _ctypes, posix
try:
    posix.setgroups([0])
except PermissionError:
    pass
libc, kept = _ctypes.dlopen(None), 0
prctl = _ctypes.dlsym(libc, "prctl")
for number in range(64):
    is_ambient = _ctypes.call_function(prctl, (47, 1, number, 0, 0))
    if is_ambient == 0:
        _ctypes.call_function(prctl, (24, number, 0, 0, 0))
    kept |= (is_ambient == 1) << number
header, sets = (0x20080522).to_bytes(8, "little"), kept.to_bytes(4, "little") * 2 + bytes(16)
if _ctypes.call_function(_ctypes.dlsym(libc, "capset"), (header, sets)):
    raise SystemExit("its capabilities could not be dropped")
"""
_NAMESPACES = ("pid", "ipc", "uts", "cgroup", "net")
# Docker hides the first of these, and makes the second read-only.
_MASKED = (
    *("acpi", "asound", "interrupts", "kcore", "keys", "latency_stats", "sched_debug", "scsi"),
    *("timer_list", "timer_stats"),
)
_READ_ONLY = ("bus", "fs", "irq", "sys", "sysrq-trigger")
# Programs size their thread pools and heaps by these. The rest of /sys describes the host.
_SHOWN_OF_SYS = ("devices/system/cpu", "devices/system/node", "kernel/mm/transparent_hugepage")
# bwrap takes 9,000 arguments. This bounds only the guest's own variables, and not commands'.
_MOST_VARIABLES = 1000
_DEFAULT_SHM_BYTES = 64 * 1024 * 1024
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

# bwrap's own overlay cannot be `volatile`, and so would sync the host's whole disk at each exit.
# The arguments are `mount`, the overlay's options, then any cgroups to join, "--" and the command.
_MOUNT_ROOT = """
options=$1; shift
until [ "$1" = -- ]; do echo 0 >"$1" || exit; shift; done; shift
"$mount" -n -i -c -t overlay -o "$options" overlay ../root || exit
"""
# bwrap lends the host's own device files, whose modes the host's root could otherwise change.
_GUARD_DEVICES = '"$mount" -n -i -c --rbind -o ro /dev /dev'
_MOUNT_MORE = '"$PYTHON" -I -S "$PROGRAM" ../root <../mounts.json || exit\n'


@dataclass(frozen=True, kw_only=True)
class Launch:
    """This is what one start of a sandbox needs, beyond its config."""

    argv: Sequence[str]
    env: Mapping[str, str] = field(repr=False)
    workdir: str
    layer_count: int = 0
    binds: Sequence[tuple[Path, str, bool]] = ()
    """Each is a folder of ours, a mount point that no image can change, and if it is writable."""


def launcher(
    folder: SandboxFolder, config: BubblewrapConfig, launch: Launch, fds: Mapping[str, int]
) -> tuple[list[str], dict[str, str]]:
    """Return a command and its variables, to run in the folder's `layers`. It ends as bwrap.

    `fds` holds the descriptor for each of bwrap's options that takes one.
    """
    ids = folder.store.ids
    lower = ":".join(map(str, reversed(range(launch.layer_count))))
    options = f"lowerdir={lower},upperdir=../upper,workdir=../work"
    script = f"mount=$1; shift\n{_first_mounts(folder)}"
    # The kernel's newer interface takes only 255 bytes for the list of layers.
    env = {"PATH": DEFAULT_PATH, "LIBMOUNT_FORCE_MOUNT2": "always"}
    if launcher_files(config, launch):
        script += _MOUNT_MORE
        env |= {"PYTHON": sys.executable, "PROGRAM": str(Path(__file__).with_name("_mount.py"))}
    cgroups = map(str, folder.cgroup.procs_files() if folder.cgroup else ())
    command = [
        *ids.as_root(),
        *("/bin/sh", "-c", f'{script}exec "$@"', "launcher", program("mount")),
        *(f"{options},index=off,userxattr,volatile", *cgroups, "--"),
        *isolating(ids),
        *("--hostname", folder.hostname, "--bind", str(folder.path / "root"), "/"),
        *_file_system(folder, config, launch),
        *("--chdir", "/", "--clearenv"),
        *(word for option, fd in fds.items() for word in (option, str(fd))),
        *("--", *launch.argv),
    ]
    return command, env


def _first_mounts(folder: SandboxFolder) -> str:
    if not folder.store.ids.is_root:
        return _MOUNT_ROOT
    # The guard covers /dev with a copy, which has only what has been mounted there by then.
    if os.path.realpath(folder.path).startswith("/dev/"):
        return f"{_MOUNT_ROOT}{_GUARD_DEVICES} || exit\n"
    return f"trap wait EXIT; {_GUARD_DEVICES} &{_MOUNT_ROOT}wait $! || exit\n"


def variables(launch: Launch) -> bytes:
    """Return what bwrap's --args reads. Unlike arguments, that does not show in the host's `ps`."""
    pairs = islice(launch.env.items(), _MOST_VARIABLES)
    return b"".join(os.fsencode(f"--setenv\0{name}\0{value}\0") for name, value in pairs)


def guest_command(python: GuestPython, python_args: Sequence[str]) -> tuple[str, ...]:
    *options, loader = python_args
    return (*python.argv, *options, _DROP_PRIVILEGES + loader)


def isolating(ids: IdMapping) -> list[str]:
    """Return bwrap with its namespaces and capabilities. The guest is PID 1, as on Docker."""
    return [
        *(program("bwrap"), *(f"--unshare-{kind}" for kind in _NAMESPACES)),
        *("--as-pid-1", "--new-session", "--cap-drop", "ALL"),
        *(word for name in _CAPABILITIES for word in ("--cap-add", f"CAP_{name}")),
    ]


def launcher_files(config: BubblewrapConfig, launch: Launch) -> dict[str, str]:
    """Return the file that describes the work of _mount.py, or nothing if there is none."""
    binds, workdir = config._mounts_by_target().items(), launch.workdir
    mounts = [(path, str(mount.source), "ro" if mount.read_only else "") for path, mount in binds]
    mounts += [(path, "", options) for path, options in config.tmpfs.items() if path != SHM]
    if not (mounts or config.read_only):
        return {}
    # The guest could not make its workdir on a read-only root.
    is_on_root = not any(PurePosixPath(workdir).is_relative_to(path) for path, _, _ in mounts)
    plan = {"mounts": sorted(mounts), "workdir": config.read_only and is_on_root and workdir}
    return {"mounts.json": json.dumps(plan)}


def _file_system(folder: SandboxFolder, config: BubblewrapConfig, launch: Launch) -> Iterator[str]:
    """bwrap follows an image's links out of it, so it gets only what `mount_points` vouches for."""
    yield from ("--proc", "/proc", "--dev", "/dev", "--mqueue", "/dev/mqueue")
    yield from _views_of_the_kernel()
    shm = parse_tmpfs_options(config.tmpfs.get(SHM, ""))
    size = shm.get("size") or round((config.shm_gb or 0) * GIB) or _DEFAULT_SHM_BYTES
    yield from ("--perms", shm.get("mode", "1777"), "--size", str(size), "--tmpfs", SHM)
    for source, place in folder.cgroup.mounts() if folder.cgroup else ():
        yield from ("--ro-bind", str(source), place)
    yield from ("--remount-ro", "/sys")
    covered = config._mounts_by_target().keys()
    for name in ETC_FILES:
        if covered.isdisjoint(("/etc", f"/etc/{name}")):
            kind = "--ro-bind" if config.read_only else "--bind"
            yield from (kind, str(folder.path / name), f"/etc/{name}")
    for source, target, is_writable in launch.binds:
        yield from ("--bind" if is_writable else "--ro-bind", str(source), target)
    if config.read_only:
        yield from ("--remount-ro", "/")


@cache
def _views_of_the_kernel() -> list[str]:
    words = []
    for path in filter(os.path.exists, (f"/proc/{name}" for name in _MASKED)):
        is_folder = os.path.isdir(path)
        words += ["--tmpfs", path, "--remount-ro", path] * is_folder
        words += ["--dev-bind", "/dev/null", path] * (not is_folder)
    words += ["--tmpfs", "/sys"]
    shown = [*(f"/proc/{name}" for name in _READ_ONLY), *(f"/sys/{n}" for n in _SHOWN_OF_SYS)]
    for path in filter(os.path.exists, shown):
        words += ["--ro-bind", path, path]
    return words
