"""What the next shell of a session takes over from one that has ended. Free of I/O."""

from __future__ import annotations

import re
from dataclasses import dataclass

# A shell writes marks with these words around its variables and its folder. Only the last MiB of
# what it writes is kept, so the folder comes second.
PARTS = ("exports", "folder", "saved")
LIST_EXPORTS = b"export -p"


@dataclass(frozen=True)
class State:
    folder: bytes = b""
    exports: bytes | None = None
    """These are commands, as `export -p` prints them. None leaves a new shell its own variables."""


def last_state(token: str, notes: bytes, earlier: State) -> State:
    """Return the last state that a shell wrote. What is not there whole stays as in `earlier`."""
    exports, folder, end = (f"{token}0 {word}\n".encode() for word in PARTS)
    rest, has_folder, place = notes.rpartition(end)[0].rpartition(folder)
    _, has_exports, variables = rest.rpartition(exports)
    if not has_folder:
        return earlier
    return State(place.removesuffix(b"\n"), variables if has_exports else earlier.exports)


def restoring(state: State, own_exports: bytes, first_folder: str) -> bytes:
    """Return a script that gives a new shell, which exports `own_exports`, that state alone."""
    folders = filter(None, (state.folder, first_folder.encode(errors="surrogateescape")))
    lines = [b" || ".join(b"cd '%b'" % folder.replace(b"'", rb"'\''") for folder in folders)]
    if state.exports is not None:
        # The text of a value may look like a further name, which does no harm.
        names = re.findall(rb"^(?:export|declare -\w+) ([A-Za-z_]\w*)", own_exports, re.MULTILINE)
        lines += [
            # The tag tells a guest on gVisor which shell a process belongs to.
            b"__anyruntime_folder=$PWD __anyruntime_tag=${ANYRUNTIME_COMMAND-}",
            *(b"command unset " + name for name in names),
            state.exports,
            b'[ -z "$__anyruntime_tag" ] || export ANYRUNTIME_COMMAND="$__anyruntime_tag"',
            b"PWD=$__anyruntime_folder",
        ]
    return b"\n".join([*lines, b":"])
