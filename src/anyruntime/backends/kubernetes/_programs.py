"""The small Python programs of a pod."""

from __future__ import annotations

import base64
import zlib
from functools import cache

from .. import GuestPython

# PID 1. It lives as long as the guest holds a socket to it, and the pod as long as it does.
_KEEPER = """
import _signal, _socket, select
_signal.signal(_signal.SIGINT, _signal.SIG_DFL)
_signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)
try:
    exec({hiding!a})
except (ImportError, SyntaxError):  # The guest will find that it cannot run on this Python.
    pass
door = _socket.socket(_socket.AF_UNIX)
door.bind({address!r})
door.listen(1)
if select.select([door], [], [], {patience})[0]:
    guest = door._accept()[0]
    door.close()
    select.select([guest], [], [])
"""

# Before the guest's loader. Only from inside can an image's user and folder be seen.
# Stderr is held open, as containerd closes the stdin of an exec when either output ends.
_PRELUDE = """
import _socket, os, time
os.dup(2)
keeper = _socket.socket(_socket.AF_UNIX)
while keeper.connect_ex({address!r}):
    time.sleep(0.01)
os.write(1, b"%d %d %b\\0" % (os.getuid(), os.getgid(), os.getcwdb()))
"""


def keeper(sandbox: str, patience: float) -> str:
    hiding = GuestPython.hiding_program()
    return _KEEPER.format(address=f"\0{sandbox}", patience=patience, hiding=hiding)


def with_prelude(sandbox: str, loader: str) -> str:
    return _PRELUDE.format(address=f"\0{sandbox}") + loader


@cache
def copier() -> str:
    """Compressed, as the cluster stores it with each pod."""
    packed = base64.b64encode(zlib.compress(GuestPython.copy_program().encode(), 9))
    return f"import binascii, zlib; exec(zlib.decompress(binascii.a2b_base64({packed!r})))"
