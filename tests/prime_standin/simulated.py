"""A guest with no engine and no processes, so that a thousand are cheap."""

import errno
import types

from .jobs import LOG, POLL
from .simulated_guest import answer


class SimulatedGuest:
    container = None

    def __init__(self, sandbox):
        self.sandbox, self.files = sandbox, {}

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

    async def spawn(self, command):
        stdout, stderr, exit_code = b"", b"", 0
        if poll := POLL.match(command.text):
            state = await self.job_state(poll[1])
            stdout = b"" if state == "running" else f"{state}\n".encode()
        elif command.text == "echo 'sandbox ready'":
            stdout = b"sandbox ready\n"
        elif not command.launch:
            env = self.sandbox.env | dict(command.request.command.envs)
            stdout, stderr, exit_code = answer(self.sandbox, command.text, env)
        for name, data in (("stdout", stdout), ("stderr", stderr)):
            if data:
                command.emit(name, data)
        command.finish(exit_code)
        return types.SimpleNamespace(pid=2, resume=lambda: None)

    async def job_state(self, job_id):
        if job := self.sandbox.jobs.get(job_id):
            return 0 if job.done else "running"
        return "lost"

    async def jobs_last_ran_at(self):
        last = max((job.ends_at for job in self.sandbox.jobs.values()), default=0)
        return min(last, self.sandbox.cloud.now())

    async def write_file(self, path, data):
        self.files[path] = bytes(data)

    async def read_file(self, path, limit):
        if path in self.files:
            return self.files[path]
        if (log := LOG.fullmatch(path)) and log[1] in self.sandbox.jobs:
            return b""
        raise OSError(errno.ENOENT, "No such file")
