"""Noticing that a client has left.

A client that was killed and one that has only finished sending both send FIN. The kernel's table
of sockets tells them apart: the first one's socket belongs to no process.
"""

from __future__ import annotations

import os
from _socket import socket

from .loop import Callback, Loop

_INTERVAL = 0.5
# The table can skip a row while it changes, so one check proves nothing.
_CHECKS = 3
# What a client sent before it left gets half a minute to move on.
_CHECKS_WITH_UNREAD_DATA = 60


def _owned_sockets() -> dict[int, tuple[bytes, bytes]]:
    """Map each open socket's inode to its two ends. An IPv6 address ends in its IPv4 address."""
    ends = {}
    for path in ("/proc/net/tcp", "/proc/net/tcp6"):
        try:
            with open(path, "rb") as table:
                for row in map(bytes.split, table):
                    if len(row) > 9 and row[9].isdigit() and int(row[9]):
                        ends[int(row[9])] = (row[1][-13:], row[2][-13:])
        except OSError:
            pass
    return ends


def _is_reset(connection: socket) -> bool:
    try:
        connection.getpeername()
    except OSError:
        return True
    return False


class DisconnectWatcher:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._watched: dict[object, tuple[socket, int, Callback]] = {}
        self._absences: dict[object, int] = {}

    def watch(self, owner: object, connection: socket, has_unread: bool, then: Callback) -> None:
        """Call `then` once the far end of the connection is closed, until `owner` is forgotten."""
        if not self._watched:
            self._loop.set_timer(self, _INTERVAL, self._check)
        self._watched[owner] = connection, _CHECKS_WITH_UNREAD_DATA if has_unread else _CHECKS, then

    def forget(self, owner: object) -> None:
        self._watched.pop(owner, None)
        self._absences.pop(owner, None)

    def _check(self) -> None:
        if not self._watched:
            return
        self._loop.set_timer(self, _INTERVAL, self._check)
        ends = _owned_sockets()
        owned = set(ends.values())
        for owner, (connection, checks, then) in list(self._watched.items()):
            # A system that does not list our own end says nothing about the other.
            ours = ends.get(os.fstat(connection.fileno()).st_ino)
            is_absent = ours[::-1] not in owned if ours else _is_reset(connection)
            self._absences[owner] = self._absences.get(owner, 0) + 1 if is_absent else 0
            if self._absences[owner] >= checks:
                then()
