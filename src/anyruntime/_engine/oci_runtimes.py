"""Explain the exits and errors of the OCI runtimes runc, crun and gVisor."""

from __future__ import annotations

import re

# Unless the engine has seen it first, the kernel calls an unmapped id an invalid argument.
_UNMAPPED_ID = re.compile(
    r"to unmapped |doesn't map [UG]ID"
    r"|\b(set(res)?[ug]id|setgroups|setup user: chown)\b[^:]*: invalid argument",
    re.IGNORECASE,
)
# gVisor is a Go program, and Go exits with this when it cannot start a thread.
_GO_PANIC = 2
# gVisor takes some dozens of threads before the first command runs.
_FEW_PIDS = 100


def shares_kernel(runtime: str | None) -> bool:
    """Return whether the runtime's containers are known to run on the host's kernel."""
    return runtime in ("runc", "crun")


def exit_cause(code: int, runtime: str | None, pids_limit: int | None) -> str:
    cause = f"its container exited with code {code}"
    if code == _GO_PANIC and (pids_limit or 0) > 0 and not shares_kernel(runtime):
        cause += (
            f", as gVisor does on reaching `pids_limit` ({pids_limit}). gVisor's own threads count "
            "towards that limit, so raise it"
        )
    return cause


def start_hint(runtime: str | None, pids_limit: int | None) -> str | None:
    """Say what else may have failed a start, as gVisor's own errors point elsewhere."""
    if pids_limit and pids_limit < _FEW_PIDS and not shares_kernel(runtime):
        return (
            f"If {runtime} is gVisor, first raise `pids_limit` ({pids_limit}) to {_FEW_PIDS} or "
            "more, as its own threads count towards that limit."
        )
    return None


def blames_id_mapping(message: str) -> bool:
    """Return whether a start failed as the container's user is not mapped in its namespace."""
    return bool(_UNMAPPED_ID.search(message))
