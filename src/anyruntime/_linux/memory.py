"""Judge whether a cgroup has used up its memory."""

from collections.abc import Mapping
from typing import Any

# Each kill frees a little memory, so the use of a full container hovers below its limit.
_FULL = 0.9


def is_used_up(memory: Mapping[str, Any]) -> bool:
    """Judge memory statistics. Cached files fill any limit harmlessly, so they are left out."""
    kinds, limit = memory.get("stats") or {}, memory.get("limit")
    if not limit or "inactive_file" not in kinds:
        return False
    # On cgroup v1, only the totals include the groups below the container's own.
    lists = ("active_file", "inactive_file")
    cached = sum(kinds.get(f"total_{name}", kinds.get(name, 0)) for name in lists)
    return bool(memory.get("usage", 0) - cached >= _FULL * limit)
