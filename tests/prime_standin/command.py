"""One command as the gateway sees it: numbered output kept for replay, and an end."""

import asyncio
import collections
import signal

from .jobs import LAUNCH, Job

RETAINED_BYTES = 4 << 20
UNSENT_BYTES = 1 << 20

Chunk = collections.namedtuple("Chunk", "sequence name data")


class Command:
    def __init__(self, sandbox, request):
        self.sandbox, self.request = sandbox, request
        self.text = request.command.args[-1]
        self.launch = LAUNCH.match(self.text)
        self.replays = sandbox.cloud.settings.output_replay
        self.process = self.exit_code = self._deadline = None
        self.timed_out = False
        self.retained, self.retained_bytes, self.sequence = collections.deque(), 0, 0
        self.streams = set()
        self.applied = {}  # Writes and signals, by uuid.
        self.ended = asyncio.Event()

    @property
    def holds_idle(self):
        return bool(self.streams) or not self.request.session_uuid

    @property
    def congested(self):
        return any(stream.unsent_bytes > UNSENT_BYTES for stream in self.streams)

    async def start(self, timeout):
        self.process = await self.sandbox.guest.spawn(self)
        if not self.ended.is_set():
            self.sandbox.running.add(self)
            self._deadline = asyncio.get_running_loop().call_later(timeout, self._time_out)

    def _time_out(self):
        self.timed_out = True
        self.process.send_signal(signal.SIGKILL)

    def emit(self, name, data):
        self.sequence += 1
        chunk = Chunk(self.sequence, name, data)
        for stream in self.streams:
            stream.offer(chunk)
        if self.replays and self.request.session_uuid:
            self.retained.append(chunk)
            self.retained_bytes += len(data)
            while self.retained_bytes > RETAINED_BYTES:
                self.retained_bytes -= len(self.retained.popleft().data)

    def finish(self, exit_code):
        sandbox = self.sandbox
        if self.launch and exit_code == 0:
            sandbox.jobs.setdefault(self.launch[1], Job(self.text))
        if self.holds_idle:
            sandbox.touch()
        if self._deadline:
            self._deadline.cancel()
        sandbox.running.discard(self)
        self.exit_code = exit_code
        self.ended.set()
        for stream in self.streams:
            stream.offer(None)

    def leave(self, stream):
        self.streams.discard(stream)
        if self.process and not self.ended.is_set():
            self.sandbox.touch()
            self.process.resume()
            if self.sandbox.cloud.settings.cancel_kills_command and not self.request.session_uuid:
                self.process.send_signal(signal.SIGKILL)
