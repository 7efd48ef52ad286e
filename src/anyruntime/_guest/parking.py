"""What a harness with no stream tells the guest, through short programs in the sandbox.

Their command lines show in /proc, so they carry no key. The door lets only the guest's own user
in, who gains nothing by these.
"""

from __future__ import annotations

import os

from .harness import Harness


def take_word(harnesses: dict[int, Harness], line: bytes, fd: int) -> None:
    """Act on "WORD HARNESS RECEIVED SENT", and close `fd`. A byte on it means yes."""
    try:
        word, *counts = line.split()
        number, received, sent = map(int, counts)
        harness = harnesses.get(number)
        # If either end lacks bytes, the harness must come back.
        is_level = bool(harness and (harness.wire.sent, harness.wire.received) == (received, sent))
        if harness and word == b"watch" and is_level:
            harness.wake()
            harness.watcher, harness.seen = os.dup(fd), received
        elif harness and word == b"gone":
            harness.dismiss()
        elif harness and word == b"beat":
            harness.note_heard()
        if word in (b"ask", b"gone") or (word == b"beat" and is_level):
            os.write(fd, b"y")
    except (OSError, ValueError):
        pass
    finally:
        os.close(fd)
