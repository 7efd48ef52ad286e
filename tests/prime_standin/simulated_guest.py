"""What a simulated sandbox has in place of the backend's guest. It runs nothing.

Every command takes `job_seconds` on the stand-in's clock, and succeeds.
"""

import asyncio
import json
import re

from anyruntime._guest import framing

SURVEY = b"\0anyruntime-survey\x000\x000\x000\0/\0"
NO_GUEST = 3
_WORD = re.compile(r"- (\w+) \d+ (\d+) (\d+)")


class FakeGuest:
    def __init__(self, cloud):
        self._cloud, self._loop = cloud, asyncio.get_running_loop()
        self._decoder = framing.Decoder(framing.MAX_HARNESS_FRAME)
        self.carrier = self.exit_code = self._idle_timer = self._idle_timeout = None
        self.sent, self.received, self.commands_run = b"", 0, 0
        self._ends_at, self._holds = {}, set()

    def has_news(self, watch):
        """`watch` is the text of the job that waits for some."""
        if not (found := _WORD.search(watch)):
            return True
        _, received, sent = found.groups()
        is_behind = len(self.sent) > int(received) or self.received != int(sent)
        return is_behind or self.exit_code is not None

    def resume(self, carrier, knock):
        if self.carrier:
            self.carrier.finish(0)
        answer = {"received": self.received, "start": knock["received"]}
        answer = answer if self.exit_code is None else {"has_guest": False}
        self.carrier = carrier
        carrier.emit("stdout", json.dumps(answer).encode() + b"\n" + self.sent[knock["received"] :])

    def feed(self, data):
        self.received += len(data)
        for stream, kind, _, payload in self._decoder.feed(data):
            if kind == framing.OPEN:
                self._open(stream, json.loads(bytes(payload)))
            elif kind == framing.CANCEL and stream in self._holds:
                self._holds.remove(stream)
                self._send(framing.message_frame(stream, framing.ERROR, {"code": "cancelled"}))
                self._note_activity()

    def _open(self, stream, request):
        if request["op"] == "command":
            self.commands_run += 1
            seconds = self._cloud.settings.job_seconds
            self._ends_at[stream] = self._cloud.now() + seconds
            self._loop.call_later(seconds + 0.001, self.catch_up)
            if request["announce"]:
                self._send(framing.frame(stream, framing.STARTED))
        elif request["op"] == "hold":
            self._holds.add(stream)
        else:
            if request["op"] == "signal" and self._ends_at.pop(request["command"], None):
                self._finish(request["command"], exit_code=137)
            self._idle_timeout = request.get("idle_timeout", self._idle_timeout)
            self._finish(stream)
        if request["op"] != "ping":
            self._note_activity()

    def catch_up(self):
        for stream in [s for s, at in self._ends_at.items() if at <= self._cloud.now()]:
            del self._ends_at[stream]
            self._finish(stream, exit_code=0)
            self._note_activity()

    def _note_activity(self):
        if self._idle_timer:
            self._idle_timer.cancel()
        if self._idle_timeout and not (self._ends_at or self._holds):
            self._idle_timer = self._loop.call_later(self._idle_timeout, self._idle_out)

    def _idle_out(self):
        self._send(framing.message_frame(0, framing.GOODBYE, {"reason": "idle"}))
        self.exit_code = framing.EXIT_CODES["idle"]

    def _finish(self, stream, **result):
        self._send(framing.message_frame(stream, framing.RESULT, result))

    def _send(self, frame):
        self.sent += frame
        if self.carrier and not self.carrier.ended.is_set():
            self.carrier.emit("stdout", frame)


class FakeProcess:
    """A live process, whose first input is a program for the loader."""

    pid = 2

    def __init__(self, guest, command, starts_guest):
        self._guest, self._command, self._starts_guest = guest, command, starts_guest
        self._program = b""

    def resume(self):
        pass

    def send_signal(self, number):
        self._command.finish(128 + number)

    async def write(self, data):
        if self._program is None:
            if self._guest.carrier is self._command:
                self._guest.feed(data)
            return
        self._program += data
        size, _, rest = self._program.partition(b"\n")
        if not self._starts_guest:
            knock = json.loads(re.search(rb'{"attempt.*?}', rest)[0])
            self._program = None
            self._guest.resume(self._command, knock)
        elif len(rest) == int(size) + int(re.search(rb"read\((\d+)\)", rest)[1]):  # The bytecode.
            self._program, self._guest.carrier = None, self._command
            self._command.emit("stdout", framing.frame(0, framing.HELLO))
