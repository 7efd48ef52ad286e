"""Which of the harness's variables its commands see."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from fnmatch import fnmatchcase

_ALLOWED = ("LANG", "LANGUAGE", "LC_*", "LOGNAME", "TERM", "TZ", "USER")


def host_environment(inherit: Iterable[str], home: str, tmp: str) -> dict[str, str]:
    patterns = (*_ALLOWED, *inherit)
    inherited = {
        name: value
        for name, value in os.environ.items()
        if any(fnmatchcase(name, pattern) for pattern in patterns)
    }
    return {"PATH": _path_without_virtualenvs(), "HOME": home, "TMPDIR": tmp, **inherited}


def _path_without_virtualenvs() -> str:
    prefixes = [os.environ.get("VIRTUAL_ENV"), sys.prefix if sys.prefix != sys.base_prefix else ""]
    hidden = {os.path.realpath(os.path.join(prefix, "bin")) for prefix in prefixes if prefix}
    kept = [
        folder
        for folder in os.get_exec_path()
        if os.path.isabs(folder) and os.path.realpath(folder) not in hidden
    ]
    return os.pathsep.join(kept) or os.defpath
