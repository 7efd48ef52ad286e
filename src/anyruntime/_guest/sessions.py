"""The guest's part in a session: it keeps each script's deadline, and interrupts it."""

from __future__ import annotations

import time

from .call import Call
from .framing import Message
from .shell import Shell

# A process that waits on a disk may not die for long, and must not hold up the session.
_WAIT_FOR_DEATHS, _FIRST_LOOK, _LONGEST_PAUSE = 5.0, 0.001, 0.05


class Script(Call):
    """Announces a script. If there is a timeout, the call lasts until the script has ended."""

    def begin(self, request: Message) -> None:
        self._request, self._has_begun = request, False
        shell = self.sandbox.shells.get(request["command"])
        if shell:
            self._shell, pid = shell, self.sandbox.children.leaders[request["command"]]
            shell.expect(pid, request, self._take_notes, self._drop_deadline)
        if not shell or request["timeout"] is None:
            self._drop_deadline()

    def _drop_deadline(self) -> None:
        self.finish({"timed_out": False})

    def _take_notes(self, notes: bytes) -> None:
        if self.done or self._request["ended"].encode() in notes:
            self._drop_deadline()
        elif not self._has_begun and self._request["begun"].encode() in notes:
            self._has_begun = True
            timeout = self._request["timeout"]
            self.sandbox.loop.set_timer(self, timeout, lambda: self.attempt(self._time_out))

    def abandon(self) -> None:
        """The script keeps its deadline."""

    def release(self) -> None:
        self.sandbox.loop.clear_timer(self)

    def _time_out(self) -> None:
        self._shell.read_notes()  # The loop may have been too busy to read them.
        self.sandbox.children.reap()
        if not self.done and self._shell.interrupter:
            self._shell.interrupter.interrupt()
            self._shell.has_timed_out = True
            self.finish({"timed_out": True})


class Interrupt(Call):
    """Interrupts the latest script. It ends once the shell can know of all that was killed."""

    def begin(self, request: Message) -> None:
        shell = self.sandbox.shells.get(request["command"])
        if not shell or not shell.interrupter:
            self.finish({})
            return
        shell.drop_deadline()
        self._interrupter = shell.interrupter
        self._answer: Message = {}
        self._act(shell)
        self._give_up_at = time.monotonic() + _WAIT_FOR_DEATHS
        self._look(_FIRST_LOOK)

    def _act(self, shell: Shell) -> None:
        if not shell.has_timed_out:  # Otherwise the deadline has just interrupted it.
            self._interrupter.interrupt()
        shell.has_timed_out = False

    def _look(self, pause: float) -> None:
        if self._interrupter.have_all_died() or time.monotonic() > self._give_up_at:
            self.finish(self._answer)
            return
        longer = min(2 * pause, _LONGEST_PAUSE)
        self.sandbox.loop.set_timer(self, pause, lambda: self.attempt(self._look, longer))


class EndInterrupt(Interrupt):
    """Says that the shell has dropped its script."""

    def _act(self, shell: Shell) -> None:
        self._answer = {"has_killed": self._interrupter.sweep()}
        self._interrupter.release_pipes()
