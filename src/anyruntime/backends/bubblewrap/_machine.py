"""Find the programs that a sandbox takes, and say what a machine lacks when one cannot start."""

from __future__ import annotations

import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from ..errors import BackendUnavailable, SandboxError, StartFailed, printable

_PACKAGES = {"bwrap": "bubblewrap", "unshare": "util-linux", "mount": "mount (or util-linux)"}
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
_found: dict[str, str] = {}


def program(name: str) -> str:
    """Return a program's path, or raise BackendUnavailable with the package to install."""
    if name not in _found:
        if sys.platform != "linux":
            raise BackendUnavailable("The bubblewrap backend needs Linux. Use Docker here.")
        if not (path := shutil.which(name)):
            raise BackendUnavailable(
                f"The bubblewrap backend needs `{name}`. Install the package {_PACKAGES[name]}."
            )
        _found[name] = str(Path(path).absolute())
    return _found[name]


def launch_failure(said: str, store: Path) -> SandboxError | None:
    """Explain what the launcher wrote to stderr. None means that it got as far as the Python."""
    first = said.strip().partition("\n")[0]
    is_launchers = re.match(r"(unshare|new[ug]idmap|mounts?|bwrap|launcher): ", first)
    if not is_launchers or first.startswith("bwrap: execvp "):
        return None
    cause = printable(first, 500).rstrip(".")
    if first.startswith("mounts:"):
        return StartFailed(f"The sandbox could not get its {cause}. Check `mounts` and `tmpfs`.")
    return BackendUnavailable(f"No sandbox can be made here ({cause}). {_remedy(first, store)}")


def _remedy(said: str, store: Path) -> str:
    if re.search(r"new[ug]idmap|--map-(users|groups)", said):
        return (
            "Subordinate ids take util-linux 2.38 or newer, and a newuidmap that may run as root. "
            "Mend that, or set subordinate_ids=False."
        )
    if "Unknown option" in said:
        return "Install bubblewrap 0.7 or newer."
    for name, forbidding, remedy in _SETTINGS:
        with suppress(OSError):
            if _SYSCTL.joinpath(*name.split(".")).read_text().strip() == forbidding:
                return f"It takes user namespaces. {remedy.format(name)}"
    if said.startswith("mount: ../root"):
        return (
            f"It takes Linux 5.12 or newer, and an overlay on {store}. If that is on NFS or on a "
            "container's own root, set `store` to a folder on a local disk or a volume."
        )
    if "No space left" in said:
        return "This user has as many namespaces as /proc/sys/user allows. Raise those limits."
    if re.search("not permitted|[Pp]ermission", said):
        return f"It takes user namespaces, and a /proc with nothing masked. {_IN_A_CONTAINER}"
    return "Check this process's limits (`ulimit -a`), and the space that the store has."
