"""The guest's part in a session: it keeps each script's deadline, and interrupts it."""

from __future__ import annotations

import time

from .call import Call
from .framing import Message
from .grace import Grace
from .memory_kills import KILLED
from .shell import Shell

# A process that waits on a disk may not die for long, and must not hold up the session.
_WAIT_FOR_DEATHS, _FIRST_LOOK, _LONGEST_PAUSE = 5.0, 0.001, 0.05


class Script(Call):
    """Announces a script. If the shell writes notes, the call lasts until the script has ended."""

    _grace: Grace | None = None

    def begin(self, request: Message) -> None:
        self._request, self._has_begun = request, False
        shell = self.sandbox.shells.get(request["command"])
        self._watch = self.sandbox.watch_memory() if shell else None
        if shell:
            self._shell, pid = shell, self.sandbox.children.leaders[request["command"]]
            shell.expect(pid, request, self._take_notes, self._drop_deadline)
        if not shell or not request["is_noted"]:
            self.finish({})

    def _drop_deadline(self) -> None:
        self._conclude(self._grace is not None, self._shell.was_killed)

    def _conclude(self, timed_out: bool, was_killed: bool) -> None:
        if not self.done:
            out_of_memory = self.sandbox.memory_kills.verdict(self._watch, was_killed)
            self.finish({"timed_out": timed_out, "out_of_memory": out_of_memory})

    def _take_notes(self, notes: bytes) -> None:
        if self.done or self._grace:
            return
        code, has_ended, _ = notes.partition(self._request["ended"].encode())[2].partition(b"\n")
        if has_ended:
            self._shell.is_busy = False
            self._conclude(False, code == b"%d" % KILLED)
        elif not self._has_begun and self._request["begun"].encode() in notes:
            self._has_begun = True
            timeout = self._request["timeout"]
            self.sandbox.loop.set_timer(self, timeout, lambda: self.attempt(self._time_out))

    def abandon(self) -> None:
        """The script keeps its deadline."""

    def release(self) -> None:
        self.sandbox.loop.clear_timer(self)
        if self._grace:
            self._grace.cancel()

    def _time_out(self) -> None:
        self._shell.read_notes()  # The loop may have been too busy to read them.
        self.sandbox.children.reap()
        interrupter, seconds = self._shell.interrupter, self._request["grace"]
        if self.done or not interrupter:
            return
        if seconds:
            loop, find = self.sandbox.loop, interrupter.victims
            self._grace = Grace(loop, seconds, find, lambda: self.attempt(self._interrupt))
            interrupter.warn()
        else:
            self._interrupt()

    def _interrupt(self) -> None:
        assert self._shell.interrupter
        self._shell.interrupter.interrupt()
        self._shell.has_timed_out = True
        self._conclude(True, False)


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
        shell.is_busy = False
