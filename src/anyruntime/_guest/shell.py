"""The shell of a session, and ending its script without harm to it or to its earlier jobs."""

from __future__ import annotations

import os
import stat

from . import process_tree
from .accelerated import signal
from .framing import EXIT_ALLOWANCE, Message
from .loop import READABLE, Callback, Loop
from .users import CannotSwitch, Identity

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

_PIPE_SIZE = 64 * 1024
_LONGEST_NOTE = 128
# A script must not be able to use up our descriptors.
_MAX_HELD_PIPES = 64
_MAX_SWEEPS = 10


class Shell:
    """The shell of a session.

    It writes a note when a script begins and when it ends. The notes have a pipe of their own,
    since the shell's output may be waiting for the harness.
    """

    def __init__(
        self, loop: Loop, trees: process_tree.ProcessTrees, notes_fd: int, keeps_notes: bool
    ) -> None:
        """With `keeps_notes`, the harness gets the last of them when the shell exits."""
        self._loop, self._trees, self._fd = loop, trees, notes_fd
        self._notes = b""
        self._kept = bytearray() if keeps_notes else None
        self.is_busy = self.is_childless = self.was_killed = False
        self.interrupter: Interrupter | None = None
        self.has_timed_out = False
        self._on_notes: Callable[[bytes], None] = lambda _: None
        self.drop_deadline: Callback = lambda: None
        os.set_blocking(notes_fd, False)
        loop.watch(notes_fd, READABLE, self.read_notes)

    def expect(
        self, pid: int, request: Message, on_notes: Callable[[bytes], None], drop_deadline: Callback
    ) -> None:
        """Prepare for the next script. The two functions belong to whoever keeps its deadline."""
        self._leave_script()
        self.interrupter = Interrupter(self._trees, pid, request)
        self._on_notes, self.drop_deadline = on_notes, drop_deadline
        self.has_timed_out, self.is_busy, self.is_childless = False, True, False

    def read_notes(self) -> None:
        try:
            data = os.read(self._fd, _PIPE_SIZE)
        except BlockingIOError:
            return
        if not data:
            self._loop.unwatch(self._fd)
        self._notes = self._notes[-_LONGEST_NOTE:] + data
        if self._kept is not None:
            self._kept += data
            del self._kept[:-EXIT_ALLOWANCE]
        self._on_notes(self._notes)

    def note_exit(self, was_killed: bool) -> bytes:
        """Return the notes that were kept."""
        self.was_killed = was_killed
        self.read_notes()
        return bytes(self._kept or b"")

    def close(self) -> None:
        self._leave_script()
        self._loop.unwatch(self._fd)
        os.close(self._fd)

    def _leave_script(self) -> None:
        self.drop_deadline()
        if self.interrupter:
            self.interrupter.release_pipes()


class Interrupter:
    """Kills what one script started. Make it just before the script begins."""

    def __init__(self, trees: process_tree.ProcessTrees, shell: int, request: Message) -> None:
        self._trees, self._shell, self._request = trees, shell, request
        self._before = process_tree.ExistingProcesses()
        self._held_pipes: list[int] = []
        self._killed: set[int] = set()

    def interrupt(self) -> None:
        """Signal the shell, and kill what the script started."""
        shell = self._shell
        if process_tree.ON_GVISOR:
            # They are listed first, as the signal may make the shell start a subshell for its trap.
            victims = self.victims()
            self._signal()
            _kill_on_gvisor(victims, shell)
            return
        # Bash could otherwise collect a victim in `wait`, and take the signal before it has noted
        # that. The job would stay in its list for ever.
        try:
            process_tree.stop(shell)
            self._signal()
            process_tree.kill_all(self.victims)
        finally:
            process_tree.send(shell, signal.SIGCONT)

    def warn(self) -> None:
        """Send SIGINT to what the script started. The shell waits until `interrupt` is called."""
        if process_tree.ON_GVISOR:  # A stopped shell could get SIGHUP there.
            victims = self.victims()
            self._signal()
        else:
            process_tree.stop(self._shell)
            victims = self.victims()
        for pid in victims:
            process_tree.send(pid, signal.SIGINT)

    def sweep(self) -> bool:
        """Kill what the script started before it was dropped, and say whether there was any.

        A shell finishes the command that it has begun, and on gVisor the script was not frozen.
        """
        swept: set[int] = set()
        for _ in range(_MAX_SWEEPS):
            victims = [pid for pid in self.victims() if pid not in swept and _group_of(pid)]
            if not victims:
                break
            if process_tree.ON_GVISOR:
                _kill_on_gvisor(victims, self._shell)
            else:
                process_tree.kill_all(self.victims)
            swept.update(victims)
        return bool(swept)

    def have_all_died(self) -> bool:
        self._killed = {pid for pid in self._killed if not process_tree.has_died(pid)}
        return not self._killed

    def release_pipes(self) -> None:
        while self._held_pipes:
            os.close(self._held_pipes.pop())

    def _signal(self) -> None:
        if self._request["hold_pipes"]:
            held = _hold_pipes(self._shell)
            self.release_pipes()
            self._held_pipes = held
        process_tree.send(self._shell, getattr(signal, "SIG" + self._request["signal"]))

    def victims(self) -> list[int]:
        members = self._trees.members({self._request["command"]: self._shell})
        table = process_tree.process_table()
        others = [pid for pid in members if pid != self._shell and pid in table]
        family = {self._shell, *others}
        earlier = [
            pid
            for pid in others
            if self._before.has(pid)
            or (table[pid][0] not in family and self._is_from_earlier_job(pid, table[pid][1]))
        ]
        spared = set(process_tree.with_descendants(earlier, table))
        victims = [pid for pid in others if pid not in spared]
        self._killed.update(victims)
        return victims

    def _is_from_earlier_job(self, orphan: int, session: int) -> bool:
        """An earlier job may start a daemon meanwhile, which inherits something that shows it."""
        leaders = (pid for pid in (_group_of(orphan), session) if pid and pid != self._shell)
        if any(map(self._before.has, leaders)):
            return True
        return process_tree.resident_limit(orphan) in range(*self._request["earlier_limits"])


def _kill_on_gvisor(victims: list[int], shell: int) -> None:
    """Kill the victims, parents first. Freeze only those outside the shell's process group.

    gVisor sends SIGHUP to that group if one member leaves it while another is stopped, which
    would end the shell and its earlier jobs.
    """
    groups = {pid: _group_of(pid) for pid in victims}
    outside = [pid for pid in victims if groups[pid] not in (shell, None)]
    # Outsiders stop first. A group's leader waits its turn, as a parent like `su` sees it stop.
    for pid in sorted(victims, key=lambda pid: groups[pid] in (shell, pid)):
        process_tree.send(pid, signal.SIGKILL if groups[pid] == shell else signal.SIGSTOP)
    if outside:
        process_tree.kill_all(
            lambda: process_tree.with_descendants(outside, process_tree.process_table())
        )


def _group_of(pid: int) -> int | None:
    """Return the process group, or None if the process has gone."""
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
