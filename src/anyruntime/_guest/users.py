"""Who a call acts as.

Accounts come from /etc/passwd and /etc/group, as they do for Docker. The C library's lookup
would load the image's plug-ins, which a Python from another image cannot do.
"""

from __future__ import annotations

import os

from . import kernel
from .regular import open_regular

_MAX_TABLE_BYTES = 16 * 1024 * 1024
_MAX_ID = 2**31 - 1


class NoSuchUser(Exception):
    pass


class UnmappedId(NoSuchUser):
    """The user namespace has no such uid or gid, as happens on a rootless engine."""


class CannotSwitch(Exception):
    pass


class Identity:
    """An account. Inside `with`, the guest has its rights and children inherit them for good."""

    def __init__(self, uid: int, gid: int, groups: list[int], env: dict[str, str]) -> None:
        self.uid, self.gid, self.groups, self.env = uid, gid, groups, env
        self._own_uid, self._own_gid = os.getuid(), os.getgid()
        self._own_groups = os.getgroups()
        self._switches = (uid, gid) != (self._own_uid, self._own_gid)

    def __enter__(self) -> None:
        if not self._switches:
            return
        try:
            os.setgroups(self.groups)
        except OSError:
            raise CannotSwitch from None
        try:
            # The saved ids stay ours, as the way back; exec overwrites them.
            os.setresgid(self.gid, self.gid, -1)
            os.setresuid(self.uid, self.uid, -1)
        except OSError:
            self.__exit__()
            raise CannotSwitch from None

    def __exit__(self, *exc_info: object) -> None:
        if self._switches:
            os.setresuid(self._own_uid, self._own_uid, -1)
            os.setresgid(self._own_gid, self._own_gid, -1)
            os.setgroups(self._own_groups)
            kernel.hide_from_commands()  # A change of user resets it.


class _Table:
    """A colon-separated account file, read again whenever a command has changed it."""

    def __init__(self, path: str, columns: int) -> None:
        self._path, self._columns = path, columns
        self._version: tuple[int, ...] = ()
        self._rows: list[list[str]] = []

    def rows(self) -> list[list[str]]:
        try:
            status = os.stat(self._path)
            version = (status.st_ino, status.st_size, status.st_ctime_ns)
            if version != self._version:
                with open(open_regular(self._path, os.O_RDONLY), "rb") as file:
                    text = os.fsdecode(file.read(min(status.st_size, _MAX_TABLE_BYTES)))
                self._rows = parse_table(text, self._columns)
                self._version = version
        except (FileNotFoundError, IsADirectoryError, PermissionError):
            return []
        return self._rows


def parse_table(text: str, columns: int) -> list[list[str]]:
    rows = (line.strip().split(":") for line in text.split("\n"))
    return [row for row in rows if len(row) >= columns and _is_id(row[2])]


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= 10 and int(text) <= _MAX_ID


def _mapped_ids(kind: str) -> list[range]:
    """Return the values of "uid" or "gid" that this user namespace has."""
    try:
        with open(f"/proc/self/{kind}_map", "rb") as file:
            rows = [[*map(int, line.split())] for line in file]
    except OSError:
        rows = []
    return [range(first, first + count) for first, _, count in rows] or [range(_MAX_ID + 1)]


def _all_within(ids: list[int], ranges: list[range]) -> bool:
    return all(any(number in span for span in ranges) for number in ids)


def _find(rows: list[list[str]], name_or_id: str) -> list[str] | None:
    column = 2 if _is_id(name_or_id) else 0
    return next((row for row in rows if row[column] == name_or_id), None)


class Accounts:
    def __init__(self, image_user: str | None, etc: str = "/etc") -> None:
        self._image_user = image_user
        self._passwd = _Table(etc + "/passwd", columns=6)
        self._group = _Table(etc + "/group", columns=4)
        self._own = Identity(os.getuid(), os.getgid(), [], {})
        self._uids, self._gids = _mapped_ids("uid"), _mapped_ids("gid")
        # Most calls act as the same user as the one before.
        self._last_question: object = None
        self._last_answer = self._own

    def resolve(self, spec: str | None) -> Identity:
        """Look up `user` or `user:group`, each a name or a number. None is the guest's own."""
        if spec is None:
            return self._own
        question = spec, self._passwd.rows(), self._group.rows()
        if question == self._last_question:
            return self._last_answer
        found = look_up(*question, is_images=spec == self._image_user)
        is_mapped = _all_within([found.uid], self._uids) and _all_within(found.groups, self._gids)
        if not is_mapped and (found.uid, found.gid) != (self._own.uid, self._own.gid):
            raise UnmappedId
        self._last_question, self._last_answer = question, found
        return found


def look_up(
    spec: str, passwd: list[list[str]], group_rows: list[list[str]], is_images: bool
) -> Identity:
    user, _, group = spec.partition(":")
    account = _find(passwd, user)
    if account and _is_id(account[3]):
        name, uid, gid = account[0], int(account[2]), int(account[3])
        env = {"HOME": account[5] or "/", "USER": name, "LOGNAME": name}
        groups = [int(row[2]) for row in group_rows if name in row[3].split(",")]
    elif user == "root" or _is_id(user):
        uid = 0 if user == "root" else int(user)
        # Images rely on Docker's group 0 for a bare uid. Nobody else gets it by accident.
        gid = 0 if is_images else uid
        env, groups = {"HOME": "/"}, []
    else:
        raise NoSuchUser
    if group:
        gid, groups = _group_id(group, group_rows), []
    return Identity(uid, gid, sorted({gid, *groups}), env)


def _group_id(group: str, rows: list[list[str]]) -> int:
    if _is_id(group):
        return int(group)
    row = _find(rows, group)
    if row is None:
        raise NoSuchUser
    return int(row[2])
