"""The guest's main loop: it hands frames to calls, and decides when the sandbox ends."""

from __future__ import annotations

import os
import resource
import time

from . import framing, kernel, process_tree
from .accelerated import signal
from .call import Call
from .commands import Command, Resize, Signal
from .files import Download, Read, Upload, Write
from .framing import Message
from .loop import LONGEST_TURN, READABLE
from .network import AnswerLookup, NextLookup, OwnNames, SetUpNetwork
from .sandbox import Expired, Sandbox
from .sessions import EndInterrupt, Interrupt, Script
from .snapshots import ChangedMount, Mark, Unmark
from .sockets import Accept, Connect, Listen, Unlisten
from .wire import HarnessGone

# Each live command takes up to four descriptors.
_WANTED_DESCRIPTORS = 4096


class _Ping(Call):
    is_activity = False  # Asking whether a sandbox is alive must not keep it so.

    def begin(self, request: Message) -> None:
        self.finish({})


class _Hold(Call):
    """Keeps the sandbox busy until it is cancelled."""

    def begin(self, request: Message) -> None:
        pass


class _Setup(Call):
    def begin(self, request: Message) -> None:
        sandbox, predecessor = self.sandbox, request.get("predecessor")
        if predecessor:
            process_tree.kill_all(lambda: process_tree.left_by_guest(*predecessor))
        sandbox.configure(request)
        own = {"uid": os.getuid(), "user": sandbox.own_name(), "tag": sandbox.process_trees.base}
        self.finish({**own, "gvisor": process_tree.ON_GVISOR})


_CALLS: dict[str, type[Call]] = {
    "setup": _Setup,
    "ping": _Ping,
    "hold": _Hold,
    "command": Command,
    "signal": Signal,
    "script": Script,
    "interrupt": Interrupt,
    "end_interrupt": EndInterrupt,
    "resize": Resize,
    "read": Read,
    "write": Write,
    "upload": Upload,
    "download": Download,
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
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._decoder = framing.Decoder(framing.MAX_HARNESS_FRAME)
        self._calls: dict[int, Call] = {}
        self._backlog: list[tuple[int, int, int, memoryview]] = []

    def serve(self) -> None:
        loop, wire = self._sandbox.loop, self._sandbox.wire
        self._watch_children()
        loop.watch(wire.input_fd, READABLE, self._receive)
        wire.send(framing.frame(0, framing.HELLO))
        while True:
            wire.flush()
            loop.run_once(wire.congested)

    def _watch_children(self) -> None:
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

        def reap() -> None:
            os.read(reader, 4096)
            self._sandbox.children.reap()

        self._sandbox.loop.watch(reader, READABLE, reap)

    def _receive(self) -> None:
        self._sandbox.note_harness()
        self._backlog += self._decoder.feed(self._sandbox.wire.receive())
        self._handle_backlog()

    def _handle_backlog(self) -> None:
        """On gVisor a hundred commands can take so long to start that the harness would give up."""
        pause_at = time.monotonic() + LONGEST_TURN
        while self._backlog:
            if time.monotonic() > pause_at:
                self._sandbox.loop.set_timer(self, 0, self._handle_backlog)
                return
            stream, kind, substream, payload = self._backlog.pop(0)
            if kind == framing.OPEN:
                self._open(stream, framing.parse_message(payload, framing.MAX_HARNESS_FRAME))
                continue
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
        call = self._calls[stream] = _CALLS[request["op"]](self._sandbox, stream, self._call_done)
        call.is_activity = call.is_activity and not request.get("is_service")
        if call.is_activity:
            self._sandbox.busy_streams.add(stream)
            self._sandbox.note_activity()
        call.attempt(call.begin, request)

    def _call_done(self, stream: int) -> None:
        if self._calls.pop(stream).is_activity:
            self._sandbox.busy_streams.remove(stream)
            self._sandbox.note_activity()


def _prepare_process() -> None:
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


def main() -> None:
    _prepare_process()
    sandbox = Sandbox()
    os.dup2(0, framing.SCRIPT_FD, inheritable=False)  # So that no pipe is given this number.
    kernel.hide_from_commands()
    goodbye = {"reason": "host_gone"}
    try:
        try:
            Server(sandbox).serve()
        except Expired as expired:
            goodbye = {"reason": expired.args[0]}
        except Exception as error:
            goodbye = {"reason": "crash", "detail": type(error).__name__}
        sandbox.wire.send(framing.message_frame(0, framing.GOODBYE, goodbye))
        sandbox.wire.flush_before_exit()
    except HarnessGone:
        pass
    finally:
        if os.getpid() != 1:  # When PID 1 exits, the kernel ends the rest.
            process_tree.kill_all(sandbox.process_trees.all_members)
        os._exit(framing.EXIT_CODES[goodbye["reason"]])
