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
_MAX_SWEEPS = 10


class Interrupt(Call):
    """Signals a session's shell, and kills what its latest script started."""

    def begin(self, request: Message) -> None:
        sandbox = self.sandbox
        shell = sandbox.leaders.get(request["command"])
        if shell and lineage.ON_GVISOR:
            # Before the signal, as a shell that runs on starts a subshell for its trap.
            victims = _of_the_script(sandbox, request)
            self._signal(shell, request)
            _kill_on_gvisor(victims, shell)
        elif shell:
            lineage.send(shell, signal.SIGSTOP)
            try:
                self._signal(shell, request)
                lineage.kill_all(lambda: _of_the_script(sandbox, request))
            finally:
                lineage.send(shell, signal.SIGCONT)
        self.finish({})

    def _signal(self, shell: int, request: Message) -> None:
        if request["hold_pipes"]:
            held = _hold_pipes(shell)
            self.sandbox.release_pipes(request["command"])
            self.sandbox.held_pipes[request["command"]] = held
        lineage.send(shell, getattr(signal, "SIG" + request["signal"]))


class EndInterrupt(Call):
    """Says that the shell has dropped its script."""

    def begin(self, request: Message) -> None:
        sandbox, command = self.sandbox, request["command"]
        shell = sandbox.leaders.get(command)
        if shell and lineage.ON_GVISOR:  # The script was not frozen, and may have started more.
            killed: set[int] = set()
            for _ in range(_MAX_SWEEPS):
                found = _of_the_script(sandbox, request)
                victims = [pid for pid in found if pid not in killed and _group_of(pid)]
                if not victims:
                    break
                _kill_on_gvisor(victims, shell)
                killed.update(victims)
        sandbox.release_pipes(command)
        self.finish({})


def _of_the_script(sandbox: Sandbox, request: Message) -> list[int]:
    command = request["command"]
    shell = sandbox.leaders[command]
    others = [pid for pid in sandbox.lineage.members(command, shell) if pid != shell]
    return lineage.without_earlier(others, request["spared_below"])


def _kill_on_gvisor(victims: list[int], shell: int) -> None:
    """Kill the victims, parents first. Freeze only those outside the shell's process group.

    gVisor sends SIGHUP to that group if one member leaves it while another is stopped, which
    would end the shell and its earlier jobs.
    """
    groups = {pid: _group_of(pid) for pid in victims}
    outside = [pid for pid in victims if groups[pid] not in (shell, None)]
    # Outsiders stop first. A group's leader waits its turn, as a parent like `su` sees it stop.
    for pid in sorted(victims, key=lambda pid: groups[pid] in (shell, pid)):
        lineage.send(pid, signal.SIGKILL if groups[pid] == shell else signal.SIGSTOP)
    if outside:
        lineage.kill_all(lambda: lineage.with_descendants(outside, lineage.process_table()))


def _group_of(pid: int) -> int | None:
    """None for a process that has gone."""
    try:
        return os.getpgid(pid)
    except ProcessLookupError:
        return None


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
