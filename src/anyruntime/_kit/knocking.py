"""Getting through a guest's door, by way of a small program in the sandbox if need be."""

from __future__ import annotations

import json
from typing import Any

from .._channel.boot import guest_sources, last_words, loader_input
from .._channel.link import Link
from .._core.errors import SandboxUnreachable, gone
from .._guest import framing

_LONGEST_ANSWER = 1024
_NO_GUEST = {"has_guest": False}

# It copies bytes between its stdio and the door, and exits as soon as either has ended.
_COPIER = """
import _socket, select
rename_process()
hide_from_commands()
door = _socket.socket(_socket.AF_UNIX)
if door.connect_ex({as_user!a} if os.getuid() else {as_root!a}):
    os.write(1, {no_guest!a})
    os._exit(0)
door, inward, outward = door.detach(), {line!a}, b""
for fd in (door, 0, 1):
    os.set_blocking(fd, False)
try:
    while True:
        readers = [0] * (not inward) + [door] * (not outward)
        writers = [door] * bool(inward) + [1] * bool(outward)
        readable, writable, _ = select.select(readers, writers, [])
        if 1 in writable:
            outward = outward[os.write(1, outward) :]
        if door in readable:
            outward = memoryview(os.read(door, {piece})) or os._exit(0)
        if door in writable:
            try:
                inward = inward[os.write(door, inward) :]
            except ConnectionError:  # The guest's last words are still to be passed on.
                inward = b""
        if 0 in readable:
            inward = memoryview(os.read(0, {piece})) or os._exit(0)
finally:
    os._exit(0)
"""


async def knock(
    link: Link, name: str, key: str, message: dict[str, Any], *, is_at_door: bool
) -> tuple[dict[str, Any], bytes]:
    """Return the guest's answer, and what followed it. Raises SandboxGone if there is no guest.

    The link's far end runs LOADER, unless it is the door itself.
    """
    line = f"{key} {json.dumps(message)}\n".encode()
    link.write(line if is_at_door else _copier(name, line))
    received = b""
    while b"\n" not in received[:_LONGEST_ANSWER]:
        if len(received) > _LONGEST_ANSWER or not (data := await link.read()):
            raise _no_answer(name, last_words(link))
        received += data
    first, _, rest = received.partition(b"\n")
    try:
        answer = framing.parse_message(first)
    except framing.ProtocolError:  # An engine says on stdout that it cannot run a program.
        raise _no_answer(name, repr(first[:300].decode(errors="replace").strip())) from None
    if answer == _NO_GUEST:
        raise gone(name, "lost", "its guest does not listen")
    return answer, rest


def _copier(name: str, line: bytes) -> bytes:
    program = _COPIER.format(
        as_user=framing.door_address(1, name),
        as_root=framing.door_address(0, name),
        no_guest=json.dumps(_NO_GUEST).encode() + b"\n",
        line=line,
        piece=framing.LARGEST_READ,
    )
    return loader_input(guest_sources()["guest.kernel"] + program)


def _no_answer(name: str, cause: str) -> SandboxUnreachable:
    return SandboxUnreachable(
        f"The guest of sandbox {name} could not be reached: {cause}. That takes the Python that "
        "the sandbox started with, which no user but root may be able to change."
    )
