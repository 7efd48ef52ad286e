"""The commands that are running: collecting their exit codes, and ending them.

Finding a command's processes takes a look at every process. So the commands that are to end in one
turn of the loop share one search, and the cost of ending many grows only with their number.
"""

from __future__ import annotations

import os

from . import process_tree
from .accelerated import signal
from .loop import Loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

    # It is called once the signals are sent, with the error if they could not all be.
    OnSent = Callable[[OSError | None], None]


class Children:
    def __init__(self, loop: Loop, trees: process_tree.ProcessTrees) -> None:
        self._loop, self._trees = loop, trees
        # This maps the stream of each running command to its leader, which is its first process.
        self.leaders: dict[int, int] = {}
        # This maps each leader to the function that takes its exit code.
        self.on_exit: dict[int, Callable[[int], None]] = {}
        self.may_have_orphans = False
        # These are the running commands that we have killed ourselves.
        self.killed: set[int] = set()
        # These map the stream of a command to its leader, or to None if that had exited.
        self._to_kill: dict[int, int | None] = {}
        self._to_signal: dict[int, dict[int, int | None]] = {}
        self._waiting: list[OnSent] = []
        self._is_scheduled = False

    def reap(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                self.may_have_orphans = False
                return
            if pid == 0:
                self.may_have_orphans = True
                return
            if pid in self.on_exit:
                signalled = os.WIFSIGNALED(status)
                code = 128 + os.WTERMSIG(status) if signalled else os.WEXITSTATUS(status)
                self.on_exit.pop(pid)(code)

    def kill(self, command: int, on_sent: OnSent | None = None) -> None:
        """Kill all that the command started, and then call `on_sent`."""
        leader = self._to_kill[command] = self.leaders.get(command)
        if leader:
            self.killed.add(command)
            if process_tree.ON_GVISOR:
                self._report_as_killed(leader)
            # Most of a command is in its leader's group, which stops and then dies at one stroke.
            process_tree.send(-leader, signal.SIGSTOP)
        self._schedule(on_sent)

    def send(self, command: int, number: int, on_sent: OnSent | None = None) -> None:
        """Send a signal to all that the command started, and then call `on_sent`."""
        self._to_signal.setdefault(number, {})[command] = self.leaders.get(command)
        self._schedule(on_sent)

    def _schedule(self, on_sent: OnSent | None) -> None:
        if on_sent:
            self._waiting.append(on_sent)
        if not self._is_scheduled:  # A new timer would wait behind all that are overdue.
            self._is_scheduled = True
            self._loop.set_timer(self, 0, self._run)

    def _run(self) -> None:
        self._is_scheduled = False
        members = self._trees.members
        to_kill, to_signal, waiting = self._to_kill, self._to_signal, self._waiting
        self._to_kill, self._to_signal, self._waiting = {}, {}, []
        groups = [-leader for leader in to_kill.values() if leader]
        failure = None
        try:
            for number, commands in to_signal.items():
                for pid in members(commands):
                    process_tree.send(pid, number)
            if to_kill:
                process_tree.kill_all(lambda: groups + members(to_kill))
        except OSError as error:  # We are out of descriptors, and the deaths will free some.
            for group in groups:
                process_tree.send(group, signal.SIGKILL)
            failure = error
        for on_sent in waiting:
            on_sent(failure)

    def _report_as_killed(self, leader: int) -> None:
        """Make the leader's code that of SIGKILL, however it ends from now on.

        gVisor sends SIGHUP to a group that loses a member while it freezes, which may end it first.
        """
        self.reap()  # One that has already exited keeps its own code.
        exited = self.on_exit.get(leader)
        if exited:
            self.on_exit[leader] = lambda _: exited(128 + signal.SIGKILL)
