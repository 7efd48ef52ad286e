"""Which of this machine's user and group ids stand for those of a sandbox."""

from __future__ import annotations

import os
import pwd
import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

# With these, a sandbox has the ids from 0 to 65536, which include `nobody`.
SUBORDINATE_IDS = 65536


@dataclass(frozen=True)
class IdMapping:
    """Root keeps the host's ids. Any other user is root in a user namespace of its own.

    There, the ids from 1 up are the user's subordinate ids, if it has any.
    """

    uid: int
    gid: int
    subordinate: tuple[int, int] | None = None
    """These are the first subordinate uid and the first subordinate gid."""

    @classmethod
    def current(cls, use_subordinate_ids: bool = True) -> IdMapping:
        uid, gid = os.geteuid(), os.getegid()
        if uid and use_subordinate_ids and shutil.which("newuidmap") and shutil.which("newgidmap"):
            first_uid, first_gid = (_first_subordinate(f"/etc/sub{k}", uid) for k in ("uid", "gid"))
            if first_uid and first_gid:
                return cls(uid, gid, (first_uid, first_gid))
        return cls(uid, gid)

    @property
    def is_root(self) -> bool:
        return self.uid == 0

    @property
    def has_other_users(self) -> bool:
        """Whether a sandbox's files and processes can belong to anyone but its root."""
        return self.is_root or self.subordinate is not None

    @property
    def key(self) -> str:
        """This names the mapping. Files that were made under one mean nothing under another."""
        return "-".join(map(str, (self.uid, self.gid, *(self.subordinate or ()))))

    def as_root(self, *options: str) -> list[str]:
        """Return the start of a command that runs as the sandbox's root, in the same process.

        It gets a mount namespace of its own. `options` are further ones of `unshare`.
        """
        words = [shutil.which("unshare") or "unshare", "--mount", *options]
        if not self.is_root:
            words += ["--user", "--map-root-user"]
        if self.subordinate:
            for kind, first in zip(("users", "groups"), self.subordinate, strict=True):
                words.append(f"--map-{kind}={first},1,{SUBORDINATE_IDS}")
        return [*words, "--"]


@cache
def _first_subordinate(path: str, uid: int) -> int | None:
    """Return the start of the user's first range that is large enough."""
    names = {str(uid)}
    with suppress(KeyError):
        names.add(pwd.getpwuid(uid).pw_name)
    with suppress(FileNotFoundError, PermissionError):
        for line in Path(path).read_text(errors="replace").splitlines():
            with suppress(ValueError):
                name, first, count = line.strip().split(":")
                if name in names and int(count) >= SUBORDINATE_IDS:
                    return int(first)
    return None
