"""Say what to change on a machine that refuses to make a user namespace."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

_SYSCTL = Path("/proc/sys")
_SETTINGS = (
    (
        "kernel.apparmor_restrict_unprivileged_userns",
        "1",
        "AppArmor forbids them, as on Ubuntu 24.04. Run `sudo sysctl -w {}=0`, or give "
        "/usr/bin/unshare an AppArmor profile that has `userns,`.",
    ),
    ("kernel.unprivileged_userns_clone", "0", "Run `sudo sysctl -w {}=1`."),
    ("user.max_user_namespaces", "0", "Run `sudo sysctl -w {}=65536`."),
)
_IN_A_CONTAINER = (
    "In a container, run as a user other than root, and start it with `--security-opt "
    "seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined`."
)


def remedy_for(said: str) -> str:
    """`said` is the complaint of unshare, newuidmap or bwrap."""
    if re.search(r"new[ug]idmap|--map-(users|groups)", said):
        return (
            "Subordinate ids take util-linux 2.38 or newer, and a newuidmap that may run as root. "
            "Mend that, or set subordinate_ids=False."
        )
    for name, forbidding, remedy in _SETTINGS:
        with suppress(OSError):
            if _SYSCTL.joinpath(*name.split(".")).read_text().strip() == forbidding:
                return f"It takes user namespaces. {remedy.format(name)}"
    if "No space left" in said:
        return "This user has as many namespaces as /proc/sys/user allows. Raise those limits."
    if re.search("not permitted|[Pp]ermission", said):
        return f"It takes user namespaces, and a /proc with nothing masked. {_IN_A_CONTAINER}"
    return "Check this process's limits (`ulimit -a`), and the space that the store has."
