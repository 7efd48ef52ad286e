"""Learn from this machine's kernel that every process of a container has died.

The first process of a PID namespace is reported dead only after all the others. The engine says so
much later, once it has taken the container's network and mounts apart.
"""

from __future__ import annotations

import os
from functools import partial

from .._core.tasks import until_readable, within


def find_init(member: int, engines_pid: int) -> int | None:
    """Return our id for the container's first process, if it has a PID namespace of its own.

    `member` is any of its processes. The engine may be in a PID namespace too, so `engines_pid`
    need not be ours. The outermost match counts, as a container can nest namespaces to forge one.
    """
    found = None
    try:
        while member:
            with open(f"/proc/{member}/status", "rb") as file:
                # A process chooses its name, but the kernel escapes any line feed in it.
                status = {key: rest for key, _, rest in (row.partition(b":") for row in file)}
            ids = [*map(int, status[b"NSpid"].split())]
            if len(ids) == 1:
                return found
            if ids[-2:] == [engines_pid, 1]:
                found = member
            member = int(status[b"PPid"])
    except (OSError, KeyError):
        return None
    return found


async def dies_within(seconds: float, pid: int) -> bool:
    """Return whether the process is known to be dead. If its id was used again, it may not be."""
    try:
        from .._linux.descriptors import pidfd_open  # It imports ctypes, which a start is spared.

        fd = pidfd_open(pid)
    except (ImportError, OSError) as error:  # Python may lack ctypes, or the kernel this call.
        return isinstance(error, ProcessLookupError)
    try:
        return await within(seconds, partial(until_readable, fd))
    finally:
        os.close(fd)
