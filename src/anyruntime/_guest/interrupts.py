"""Calls that end a session's script and keep its shell."""

from __future__ import annotations

import os
import stat

from . import lineage
from .accelerated import signal
from .call import Call
from .users import CannotSwitch, Identity

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .framing import Message

# A script must not be able to use up our descriptors.
_MAX_HELD_PIPES = 64


class Interrupt(Call):
    """Signals a session's shell, and kills what its latest script started."""

    def begin(self, request: Message) -> None:
        sandbox, command = self.sandbox, request["command"]
        shell = sandbox.leaders.get(command)

        def of_the_script() -> list[int]:
            others = [pid for pid in sandbox.lineage.members(command, shell) if pid != shell]
            # After each search, as a shell that is not frozen may have opened a pipe during it.
            if shell and request["hold_pipes"]:
                held = _hold_pipes(shell)
                sandbox.release_pipes(command)
                sandbox.held_pipes[command] = held
            return lineage.without_earlier(others, request["spared_below"])

        if shell:
            lineage.freeze(shell)
            try:
                lineage.send(shell, getattr(signal, "SIG" + request["signal"]))
                lineage.kill_all(of_the_script)
            finally:
                lineage.send(shell, signal.SIGCONT)
        self.finish({})


class EndInterrupt(Call):
    """Says that the shell has dropped its script."""

    def begin(self, request: Message) -> None:
        self.sandbox.release_pipes(request["command"])
        self.finish({})


def _hold_pipes(shell: int) -> list[int]:
    """Become a writer of each pipe that the shell reads, so that a kill does not end the pipe.

    Bash takes the end of the pipe in `rm -r "$(slow)"` for the end of the word, and runs `rm`
    before any trap. While the pipe is open it can only wait, and there a signal does stop it.
    """
    held: list[int] = []
    folder = f"/proc/{shell}/fd"
    try:
        owner = os.stat(folder)
        with Identity(owner.st_uid, owner.st_gid, [], {}):
            for path in (f"{folder}/{fd}" for fd in os.listdir(folder)):
                is_read = os.lstat(path).st_mode & stat.S_IRUSR
                if is_read and os.readlink(path).startswith("pipe:"):
                    held.append(os.open(path, os.O_WRONLY | os.O_NONBLOCK))
                if len(held) == _MAX_HELD_PIPES:
                    break
    except (OSError, CannotSwitch):  # The shell has gone, or there is no /proc.
        pass
    return held
