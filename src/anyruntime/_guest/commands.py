"""Calls that run and signal commands."""

from __future__ import annotations

import errno
import os
import time

from . import process_tree
from .accelerated import signal
from .call import Call, Refusal
from .framing import DATA, SCRIPT, SCRIPT_FD, STARTED, STDERR, STDIN, STDOUT, Message, frame
from .grace import Grace
from .launch import launch
from .memory_kills import KILLED
from .pipes import InputPipe, OutputPipe, TerminalInput, open_terminal
from .shell import Shell

_CHILD_FDS = {STDIN: 0, STDOUT: 1, STDERR: 2, SCRIPT: SCRIPT_FD}
# These errors are the sandbox's fault, and must not pass for an exit code of the command.
_EXHAUSTED = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)


class Command(Call):
    _grace: Grace | None = None
    _exit_code: int | None = None
    _held_terminal: int | None = None

    def begin(self, request: Message) -> None:
        self._inputs: dict[int, InputPipe] = {}
        self._outputs: dict[int, OutputPipe] = {}
        self._timed_out, self._began = False, time.monotonic()
        # A session's scripts are watched in place of its shell.
        self._watch = None if request.get("is_session") else self.sandbox.watch_memory()
        self._grace_seconds: float | None = request.get("grace")
        try:
            self._pid = self._launch(request)
        except _CannotExecute as failure:
            substream = STDOUT if request["pty"] or request.get("merges") else STDERR
            self._report_as_shell_would(request, failure.code, substream)
            return
        except OSError as error:
            if error.errno in _EXHAUSTED:
                raise Refusal("exhausted", error) from None
            raise
        self.sandbox.children.on_exit[self._pid] = self._exited
        self.sandbox.children.leaders[self.stream] = self._pid
        if request["timeout"] is not None:
            self.sandbox.loop.set_timer(self, request["timeout"], self._time_out)
        if self._grace_seconds:
            self.sandbox.graces[self.stream] = self._time_out
        if request["announce"]:
            self.wire.send(frame(self.stream, STARTED))

    def _launch(self, request: Message) -> int:
        sandbox, argv = self.sandbox, request["argv"]
        identity = sandbox.identity(request["user"])
        added = {} if self.harness is sandbox.owner else sandbox.visitor_env
        env = sandbox.environment(identity, {**added, **request["env"]})
        if SCRIPT in request["inputs"]:
            argv = [*argv, f"/dev/fd/{SCRIPT_FD}"]
        if request["pty"]:
            env.setdefault("TERM", "xterm")
        sandbox.process_trees.tag_next_child(self.stream, env)
        child_ends: dict[int, int] = {}
        outputs: dict[int, int] = {}
        try:
            # The pipes are made as the user, who could otherwise not reopen /dev/stdout.
            with sandbox.high_oom_score, identity:
                os.chdir(request["cwd"])
                if request["pty"]:
                    self._open_terminal(request["size"], child_ends, outputs)
                else:
                    self._open_pipes(request, child_ends, outputs)
                if request.get("is_session"):
                    notes, child_ends[SCRIPT_FD] = os.pipe()
                    sandbox.shells[self.stream] = Shell(
                        sandbox.loop, sandbox.process_trees, notes, request["keeps_notes"]
                    )
                try:
                    return launch(argv, env, child_ends, request["pty"], sandbox.limits)
                except OSError as error:
                    if error.errno == errno.E2BIG:
                        raise Refusal("arguments_too_long") from None
                    if error.errno in _EXHAUSTED:
                        raise
                    raise _CannotExecute(error.errno or errno.EINVAL) from None
        finally:
            sandbox.process_trees.untag_self()
            os.chdir("/")
            for fd in {*child_ends.values()}:
                os.close(fd)
            loop, wire = sandbox.loop, self.wire
            for substream, fd in outputs.items():  # This need not delay the program's start.
                self._outputs[substream] = OutputPipe(loop, wire, self.stream, substream, fd)

    def _open_pipes(
        self, request: Message, child_ends: dict[int, int], outputs: dict[int, int]
    ) -> None:
        """A command with no input inherits our own descriptor 0, which is /dev/null."""
        loop, wire = self.sandbox.loop, self.wire
        for substream in request["inputs"]:
            child_ends[_CHILD_FDS[substream]], ours = os.pipe()
            self._inputs[substream] = InputPipe(loop, wire, self.stream, substream, ours)
        outputs[STDOUT], child_ends[1] = os.pipe()
        if request.get("merges"):
            child_ends[2] = child_ends[1]
        else:
            outputs[STDERR], child_ends[2] = os.pipe()

    def _open_terminal(
        self, size: list[int], child_ends: dict[int, int], outputs: dict[int, int]
    ) -> None:
        try:
            ours, its = open_terminal(*size)
        except OSError as error:
            raise Refusal("exhausted", error) from None
        child_ends.update(dict.fromkeys((0, 1, 2), its))
        loop, wire = self.sandbox.loop, self.wire
        terminal = TerminalInput(loop, wire, self.stream, STDIN, ours)
        self._inputs[STDIN] = self.sandbox.terminals[self.stream] = terminal
        outputs[STDOUT] = os.dup(ours)
        # A program may close its end, and open /dev/tty later to ask for a password.
        self._held_terminal = os.dup(its)

    def _let_go_of_terminal(self) -> None:
        if self._held_terminal is not None:
            os.close(self._held_terminal)
            self._held_terminal = None

    def _report_as_shell_would(self, request: Message, code: int, substream: int) -> None:
        missing = code in (errno.ENOENT, errno.ENOTDIR)
        reason = "not found" if missing else os.strerror(code)
        newline = "\r\n" if request["pty"] else "\n"  # A terminal adds the return.
        text = os.fsencode(f"{request['argv'][0][:4096]}: {reason}{newline}")
        self.wire.send(frame(self.stream, DATA, substream, text))
        out_of_memory = self._watch and False
        self.finish({"exit_code": 127 if missing else 126, "out_of_memory": out_of_memory})

    def on_data(self, substream: int, data: memoryview) -> None:
        self._inputs[substream].push(data)

    def on_end(self, substream: int) -> None:
        self._inputs[substream].end()

    def on_credit(self, substream: int, amount: int) -> None:
        self._outputs[substream].grant(amount)

    def abandon(self) -> None:
        """The command runs on to its deadline, with no input. A terminal is hung up."""
        is_terminal = self.stream in self.sandbox.terminals
        for given in self._inputs.values():
            (given.close if is_terminal else given.end)()
        for output in self._outputs.values():
            (output.close if is_terminal else output.discard)()

    def release(self) -> None:
        self.sandbox.loop.clear_timer(self)
        self.sandbox.children.leaders.pop(self.stream, None)
        self.sandbox.children.killed.discard(self.stream)
        self._let_go_of_terminal()
        self.sandbox.graces.pop(self.stream, None)
        self.sandbox.terminals.pop(self.stream, None)
        if self.stream in self.sandbox.shells:
            self.sandbox.shells.pop(self.stream).close()
        for pipe in self._inputs.values():
            pipe.close()

    def _time_out(self) -> None:
        self.sandbox.children.reap()
        if not (self.done or self._timed_out):
            self._timed_out = True
            if self._grace_seconds:
                self.sandbox.children.send(self.stream, signal.SIGINT)
                self._grace = Grace(
                    self.sandbox.loop, self._grace_seconds, self._left_behind, self._end_grace
                )
            else:
                self.sandbox.children.kill(self.stream)

    def _left_behind(self) -> list[int] | None:
        if self._exit_code is None:
            return None
        return self.sandbox.process_trees.members({self.stream: None})

    def _end_grace(self) -> None:
        self._grace, code = None, self._exit_code
        self.sandbox.children.kill(
            self.stream, None if code is None else lambda _: self._exited(code)
        )

    def _exited(self, exit_code: int) -> None:
        sandbox, self._exit_code = self.sandbox, exit_code
        if self._grace:  # A shell dies of SIGINT at once, while its child still has much to say.
            del sandbox.children.leaders[self.stream]
            return
        self._let_go_of_terminal()
        for pipe in self._outputs.values():
            pipe.command_exited()
        was_killed = exit_code == KILLED and self.stream not in sandbox.children.killed
        if self.stream in sandbox.shells:
            notes = sandbox.shells[self.stream].note_exit(was_killed)
            if notes:
                self.wire.send_data(self.stream, SCRIPT, notes)
        result: Message = {"exit_code": exit_code, "timed_out": self._timed_out}
        if self._watch:
            result["out_of_memory"] = sandbox.memory_kills.verdict(self._watch, was_killed)
        if self.harness.parks:  # Its own clock would add the wait for a poll.
            result["seconds"] = time.monotonic() - self._began
        self.finish(result)


class _CannotExecute(Exception):
    def __init__(self, code: int) -> None:
        self.code = code


class Signal(Call):
    """Signals all that a command started, whether or not the command itself has exited."""

    def begin(self, request: Message) -> None:
        children = self.sandbox.children
        if request["force"]:
            children.kill(request["command"], self._sent)
        else:
            children.send(request["command"], signal.SIGTERM, self._sent)

    def _sent(self, error: OSError | None) -> None:
        if error:
            self.fail(error)
        else:
            self.finish({})


class BeginGrace(Call):
    """Brings the deadline of a command whose harness keeps the time."""

    def begin(self, request: Message) -> None:
        self.sandbox.graces.get(request["command"], lambda: None)()
        self.finish({})


class Resize(Call):
    def begin(self, request: Message) -> None:
        sandbox, command = self.sandbox, request["command"]
        terminal = sandbox.terminals.get(command)
        if terminal and terminal.resize(request["rows"], request["columns"]):
            # gVisor sends no signal, and does not say who is in the foreground, so all get one.
            leader = sandbox.children.leaders.get(command)
            for pid in sandbox.process_trees.members({command: leader}):
                process_tree.send(pid, signal.SIGWINCH)
        self.finish({})
