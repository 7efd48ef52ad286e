"""Find the programs that a sandbox takes, and say what a machine lacks when one cannot start."""

from __future__ import annotations

import re
import shutil
import sys
from pathlib import Path

from ..._linux.user_namespaces import remedy_for
from ..errors import BackendUnavailable, SandboxError, StartFailed, printable

_PACKAGES = {"bwrap": "bubblewrap", "unshare": "util-linux", "mount": "mount (or util-linux)"}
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
    if "Unknown option" in said:
        return "Install bubblewrap 0.7 or newer."
    if said.startswith("mount: ../root"):
        return (
            f"It takes Linux 5.12 or newer, and an overlay on {store}. If that is on NFS or on a "
            "container's own root, set `store` to a folder on a local disk or a volume."
        )
    return remedy_for(said)
