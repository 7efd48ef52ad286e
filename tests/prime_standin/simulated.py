"""A guest with no engine and no processes, so that a thousand are cheap."""

import errno

from .jobs import LOG, POLL
from .simulated_guest import NO_GUEST, SURVEY, FakeGuest, FakeProcess


class SimulatedGuest:
    container = None

    def __init__(self, sandbox):
        self.sandbox, self.files = sandbox, {}
        self._guest = FakeGuest(sandbox.cloud)

    async def boot(self):
        if self.sandbox.origin:
            self.files = dict(self.sandbox.origin.disk)

    async def save(self):
        return dict(self.files)

    async def discard_saved(self):
        pass

    async def apply_egress(self):
        pass

    async def destroy(self):
        self.files.clear()

    def catch_up(self):
        self._guest.catch_up()

    @property
    def commands_run(self):
        return self._guest.commands_run

    async def spawn(self, command):
        text, guest = command.text, self._guest
        starts_guest = "os.setsid()" in text
        process = FakeProcess(guest, command, starts_guest)
        stdout, exit_code = b"", 0
        if starts_guest:
            command.emit("stdout", b"\0")
        if command.request.stdin:
            return process
        if poll := POLL.match(text):
            state = await self.job_state(poll[1])
            stdout = b"" if state == "running" else f"{state}\n".encode()
        elif text == "echo 'sandbox ready'":
            stdout = b"sandbox ready\n"
        elif "anyruntime-survey $EUID" in text:
            stdout = b"anyruntime-root-guest no anyruntime-survey 0\n"
        elif "anyruntime-survey" in text:
            stdout = SURVEY
        elif guest.exit_code and not command.launch:
            stdout, exit_code = b"%d" % guest.exit_code, NO_GUEST
        if stdout:
            command.emit("stdout", stdout)
        command.finish(exit_code)
        return process

    async def job_state(self, job_id):
        if job := self.sandbox.jobs.get(job_id):
            return 0 if self._guest.has_news(job.command) else "running"
        return "lost"

    async def jobs_last_ran_at(self):
        states = [await self.job_state(job_id) for job_id in self.sandbox.jobs]
        return self.sandbox.cloud.now() if "running" in states else 0

    async def write_file(self, path, data):
        self.files[path] = bytes(data)

    async def read_file(self, path, limit):
        if path in self.files:
            return self.files[path]
        if (log := LOG.fullmatch(path)) and log[1] in self.sandbox.jobs:
            return b""
        raise OSError(errno.ENOENT, "No such file")
