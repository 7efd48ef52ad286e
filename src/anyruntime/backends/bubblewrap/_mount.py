"""Runs before bwrap, as the sandbox's root: makes the config's mounts in the mounted image.

It works in a chroot, where no link of the image or of an earlier mount leads to the host. From
then on any file may be the image's, so it imports nothing, prints no traceback and exits at once.
"""

import ctypes
import json
import os
import struct
import sys

_libc = ctypes.CDLL(None, use_errno=True)
_READ_ONLY, _NO_SETUID, _NO_DEVICES, _NO_PROGRAMS = 1, 2, 4, 8
_BIND_WITH_SUBMOUNTS = 0x1000 | 0x4000
_TMPFS_FLAGS = {"ro": _READ_ONLY, "noexec": _NO_PROGRAMS, "noatime": 0x400, "strictatime": 1 << 24}
# The call has this number on every architecture.
_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE = 442, -100, 0x8000


def _checked(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _mount(source: str, target: str, kind: str, flags: int, options: str = "") -> None:
    names = map(os.fsencode, (source, target, kind))
    _checked(_libc.mount(*names, ctypes.c_ulong(flags), options.encode()))


def _mount_tmpfs(target: str, text: str) -> None:
    options = text.split(",")
    flags = sum({_TMPFS_FLAGS.get(option, 0) for option in options}) | _NO_SETUID | _NO_DEVICES
    os.makedirs(target, exist_ok=True)
    _mount("tmpfs", target, "tmpfs", flags, ",".join(o for o in options if "=" in o))


def _bind(parent: int, name: str, target: str, is_read_only: bool) -> None:
    """The source is outside the chroot, so it is named from its parent folder."""
    os.fchdir(parent)
    if os.path.isdir(name):
        os.makedirs(target, exist_ok=True)
    elif not os.path.exists(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.close(os.open(target, os.O_CREAT | os.O_WRONLY, 0o644))
    _mount(name, target, "", _BIND_WITH_SUBMOUNTS)
    if is_read_only:
        change = struct.pack("4Q", _READ_ONLY, 0, 0, 0)
        arguments = (_AT_FDCWD, os.fsencode(target), _AT_RECURSIVE, change, len(change))
        words = (ctypes.c_long(word) if isinstance(word, int) else word for word in arguments)
        _checked(_libc.syscall(ctypes.c_long(_MOUNT_SETATTR), *words))


def _open_parent(source: str) -> tuple[int, str]:
    parent, name = os.path.split(os.path.realpath(source, strict=True))
    return os.open(parent, os.O_PATH), name or "."


def main() -> None:
    plan, target = json.load(sys.stdin), ""
    os.umask(0o022)
    try:
        sources = {source: _open_parent(source) for _, source, _ in plan["mounts"] if source}
        sys.meta_path.clear()
        os.chroot(sys.argv[1])
        for target, source, options in plan["mounts"]:
            # A mount over one of these would give bwrap mount points that we have not made.
            if (real := os.path.realpath(target)) in ("/", "/etc") and real != target:
                raise OSError(0, f"it leads to {real}")
            if source:
                _bind(*sources[source], real, is_read_only=options == "ro")
            else:
                _mount_tmpfs(real, options)
        if target := plan["workdir"]:
            os.makedirs(target, exist_ok=True)
    except BaseException as error:
        path = getattr(error, "filename", None) or target
        cause = getattr(error, "strerror", None) or "it is nested too deeply"
        os.write(2, os.fsencode(f"mounts: {path[:300]}: {cause}\n"))
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    main()
