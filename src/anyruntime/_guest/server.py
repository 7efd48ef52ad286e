"""The guest's main loop: it hands frames to calls, and decides when the sandbox ends."""

from __future__ import annotations

import gc
import os
import resource
import time

from . import framing, kernel, process_tree
from .accelerated import signal
from .call import Call
from .commands import BeginGrace, Command, Resize, Signal
from .door import Door, reply
from .entries import Home, ListDir, MakeDir, Move, Remove, Stat
from .files import Download, Read, Upload, Write
from .framing import Message
from .harness import Harness
from .loop import LONGEST_TURN, READABLE
from .network import AnswerLookup, NextLookup, OwnNames, SetUpNetwork
from .ownership import CheckDoor, Claim, End, Leave, Recall, Remember, SetLifetime
from .parking import take_word
from .sandbox import Expired, Sandbox
from .sessions import EndInterrupt, Interrupt, Script
from .snapshots import ChangedMount, Mark, Unmark
from .sockets import Accept, Connect, Listen, Unlisten
from .usage import usage_of_processes
from .wire import take_stdio

# Each live command takes up to four descriptors.
_WANTED_DESCRIPTORS = 4096


class _Ping(Call):
    is_activity = False  # Asking whether a sandbox is alive must not keep it so.

    def begin(self, request: Message) -> None:
        self.finish({})


class _Usage(Call):
    is_activity = False  # Nor must watching it.

    def begin(self, request: Message) -> None:
        figures = self.sandbox.cgroup.usage()
        is_whole = figures.keys() >= {"cpu_seconds", "memory_bytes", "processes"}
        self.finish(figures if is_whole else {**usage_of_processes(), **figures})


class _Hold(Call):
    """Keeps the sandbox busy until it is cancelled."""

    def begin(self, request: Message) -> None:
        pass


class _Setup(Call):
    def begin(self, request: Message) -> None:
        sandbox, predecessor = self.sandbox, request.get("predecessor")
        if predecessor:
            process_tree.kill_all(lambda: process_tree.left_by_guest(*predecessor))
        self.harness.configure(request)
        sandbox.configure(request)
        own = {"uid": os.getuid(), "user": sandbox.own_name(), "tag": sandbox.process_trees.base}
        if request.get("door"):
            try:
                sandbox.door = Door(
                    sandbox.loop,
                    request["door"],
                    lambda knock, fd: _let_in(sandbox, knock, fd),
                    lambda line, fd: take_word(sandbox.harnesses, line, fd),
                )
            except OSError as error:
                own["why_no_door"], self.harness.resume_within = str(error), None
        self.finish({**own, "gvisor": process_tree.ON_GVISOR})


_CALLS: dict[str, type[Call]] = {
    "setup": _Setup,
    "ping": _Ping,
    "usage": _Usage,
    "hold": _Hold,
    "remember": Remember,
    "recall": Recall,
    "claim": Claim,
    "check_door": CheckDoor,
    "leave": Leave,
    "end": End,
    "set_lifetime": SetLifetime,
    "command": Command,
    "signal": Signal,
    "begin_grace": BeginGrace,
    "script": Script,
    "interrupt": Interrupt,
    "end_interrupt": EndInterrupt,
    "resize": Resize,
    "read": Read,
    "write": Write,
    "upload": Upload,
    "download": Download,
    "home": Home,
    "stat": Stat,
    "list_dir": ListDir,
    "make_dir": MakeDir,
    "move": Move,
    "remove": Remove,
    "changed_mount": ChangedMount,
    "mark": Mark,
    "unmark": Unmark,
    "connect": Connect,
    "listen": Listen,
    "unlisten": Unlisten,
    "accept": Accept,
    "own_names": OwnNames,
    "set_up_network": SetUpNetwork,
    "next_lookup": NextLookup,
    "answer_lookup": AnswerLookup,
}


class Server:
    """Serves one harness."""

    def __init__(self, sandbox: Sandbox, harness: Harness) -> None:
        self._sandbox, self._harness = sandbox, harness
        self._decoder = framing.Decoder(framing.MAX_HARNESS_FRAME)
        self._calls: dict[int, Call] = {}
        self._backlog: list[tuple[int, int, int, memoryview]] = []
        harness.wire.on_data = self._receive

    def _receive(self, data: bytes) -> None:
        self._harness.note_heard()
        self._backlog += self._decoder.feed(data)
        self._handle_backlog()

    def _handle_backlog(self) -> None:
        """On gVisor a hundred commands can take so long to start that the harness would give up."""
        pause_at = time.monotonic() + LONGEST_TURN
        while self._backlog and not self._harness.is_gone:
            if time.monotonic() > pause_at:
                self._sandbox.loop.set_timer(self, 0, self._handle_backlog)
                return
            stream, kind, substream, payload = self._backlog.pop(0)
            if kind == framing.OPEN:
                self._open(stream, framing.parse_message(payload, framing.MAX_HARNESS_FRAME))
                continue
            if kind == framing.RECEIVED:
                self._harness.wire.confirm(int.from_bytes(payload, "big"))
            call = self._calls.get(stream)
            if call is None:  # It ended while the frame was on its way.
                continue
            if kind == framing.DATA:
                call.attempt(call.on_data, substream, payload)
            elif kind == framing.END:
                call.attempt(call.on_end, substream)
            elif kind == framing.CREDIT:
                call.attempt(call.on_credit, substream, framing.parse_credit(payload))
            elif kind == framing.CANCEL:
                call.attempt(call.cancel)

    def _open(self, stream: int, request: Message) -> None:
        call = _CALLS[request["op"]](self._sandbox, self._harness, stream, self._call_done)
        self._calls[stream], self._harness.on_leaving[stream] = call, call.abandon
        call.is_activity = call.is_activity and not request.get("is_service")
        if call.is_activity:
            self._sandbox.busy_streams.add(stream)
            self._sandbox.note_activity()
        call.attempt(call.begin, request)

    def _call_done(self, stream: int) -> None:
        sandbox = self._sandbox
        del self._harness.on_leaving[stream]
        if self._calls.pop(stream).is_activity:
            sandbox.busy_streams.remove(stream)
            sandbox.note_activity()
            if sandbox.door:
                sandbox.door.note_change()


def _let_in(sandbox: Sandbox, knock: Message, fd: int) -> None:
    """Take a caller of the door as a new harness, or as one that resumes its stream."""
    try:
        fds = fd, os.dup(fd)
    except OSError:  # We are out of descriptors, and it may try again.
        os.close(fd)
        return
    if "resume" not in knock:
        new = sandbox.admit()
        new.configure(knock)
        reply(fd, number=new.number)
        Server(sandbox, new)
        new.wire.attach(*fds)
        return
    harness = sandbox.harnesses.get(knock["resume"])
    # A try that the harness has given up may arrive after the one that replaced it.
    if harness and harness.resume_within and knock["attempt"] > harness.last_attempt:
        harness.last_attempt = knock["attempt"]
        reply(fd, received=harness.wire.received, start=harness.wire.rewind(knock["received"]))
        harness.resume(*fds)
    else:
        reply(fd, is_dismissed=True)
        os.close(fds[0])
        os.close(fds[1])


def _serve(sandbox: Sandbox) -> None:
    loop, harnesses = sandbox.loop, sandbox.harnesses
    _watch_children(sandbox)
    while True:
        is_congested = bool(harnesses)  # One that is stuck must not hold up the others' output.
        for harness in [*harnesses.values()]:
            harness.wire.flush()
            if harness.watcher is not None and harness.wire.sent > harness.seen:
                harness.wake()
            is_congested = is_congested and harness.wire.congested
        loop.run_once(is_congested)


def _watch_children(sandbox: Sandbox) -> None:
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def reap() -> None:
        os.read(reader, 4096)
        sandbox.children.reap()

    sandbox.loop.watch(reader, READABLE, reap)


def _prepare_process() -> None:
    gc.freeze()
    gc.enable()
    os.umask(0o022)
    os.chdir("/")
    # The kernel spares PID 1 every signal that it has no handler for.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _WANTED_DESCRIPTORS:
        wanted = _WANTED_DESCRIPTORS if hard < 0 else min(hard, _WANTED_DESCRIPTORS)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    kernel.adopt_orphans()
    kernel.rename_process()


def _say_goodbye(sandbox: Sandbox, goodbye: Message) -> None:
    for harness in sandbox.harnesses.values():
        # Only the owner's own silence is its fault.
        is_bystander = goodbye["reason"] == "host_gone" and harness is not sandbox.owner
        message = {"reason": "stopped"} if is_bystander else goodbye
        harness.wire.send(framing.message_frame(0, framing.GOODBYE, message))
        harness.wire.flush_before_exit()


def main() -> None:
    _prepare_process()
    stream = take_stdio()
    sandbox = Sandbox()
    os.dup2(0, framing.SCRIPT_FD, inheritable=False)  # So that no pipe is given this number.
    kernel.hide_from_commands()
    reason = "host_gone"
    try:
        try:
            os.write(stream[1], framing.frame(0, framing.HELLO))  # No replay counts it.
            Server(sandbox, sandbox.harnesses[0])
            sandbox.harnesses[0].wire.attach(*stream)
            _serve(sandbox)
        except Expired as expired:
            reason, goodbye = expired.args[0], {"reason": expired.args[-1]}
        except Exception as error:
            reason, goodbye = "crash", {"reason": "crash", "detail": type(error).__name__}
        _say_goodbye(sandbox, goodbye)
    finally:
        if os.getpid() != 1:  # When PID 1 exits, the kernel ends the rest.
            process_tree.kill_all(sandbox.process_trees.all_members)
        os._exit(framing.EXIT_CODES[reason])
