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
    from .sandbox import Sandbox

# A script must not be able to use up our descriptors.
_MAX_HELD_PIPES = 64


class Interrupt(Call):
    """Signals a session's shell, and kills what its latest script started."""

    def begin(self, request: Message) -> None:
        sandbox, command = self.sandbox, request["command"]
        shell = sandbox.leaders.get(command)
        if shell:
            if not lineage.ON_GVISOR:
                lineage.send(shell, signal.SIGSTOP)
            try:
                # Before the signal, as a shell that runs on starts a subshell for its trap.
                victims = lineage.freeze_all(lambda: _of_the_script(sandbox, request), shell)
                if request["hold_pipes"]:
                    held = _hold_pipes(shell)
                    sandbox.release_pipes(command)
                    sandbox.held_pipes[command] = held
                lineage.send(shell, getattr(signal, "SIG" + request["signal"]))
                lineage.kill(victims)
            finally:
                lineage.send(shell, signal.SIGCONT)
        self.finish({})


class EndInterrupt(Call):
    """Says that the shell has dropped its script."""

    def begin(self, request: Message) -> None:
        sandbox, command = self.sandbox, request["command"]
        shell = sandbox.leaders.get(command)
        if shell and lineage.ON_GVISOR:  # The script was not frozen, and may have started more.
            lineage.kill_all(lambda: _of_the_script(sandbox, request), shell)
        sandbox.release_pipes(command)
        self.finish({})


def _of_the_script(sandbox: Sandbox, request: Message) -> list[int]:
    command = request["command"]
    shell = sandbox.leaders[command]
    others = [pid for pid in sandbox.lineage.members(command, shell) if pid != shell]
    return lineage.without_earlier(others, request["spared_below"])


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
