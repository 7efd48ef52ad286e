"""All that the stand-in holds, and its clock."""

import asyncio
import datetime
import time
import types

from .errors import Refusal
from .faults import Faults
from .settings import DEFAULTS


def timestamp(seconds):
    return seconds and datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat()


class Cloud:
    def __init__(self, make_guest):
        self.make_guest = make_guest
        self.url = None
        self._tasks = set()
        self._clear()

    def _clear(self):
        self.settings = types.SimpleNamespace(**DEFAULTS)
        self.faults = Faults()
        self.sandboxes, self.idempotency_keys, self.tokens, self.networks = {}, {}, {}, {}
        self.checkpoints, self.log = {}, []
        self.clock_offset = 0

    def now(self):
        return time.time() + self.clock_offset

    def find(self, sandbox_id):
        if sandbox_id not in self.sandboxes:
            raise Refusal(404, "Sandbox not found")
        return self.sandboxes[sandbox_id]

    def detach(self, work):
        """Runs `work` to its end, whatever becomes of the request that asked for it."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def catch_up(self):
        due = [sandbox for sandbox in self.sandboxes.values() if sandbox.is_due()]
        await asyncio.gather(*(sandbox.catch_up() for sandbox in due))

    async def keep_time(self):
        while True:
            await asyncio.sleep(0.1)
            await self.catch_up()

    async def reset(self):
        self.faults.abandon()
        sandboxes = self.sandboxes.values()
        self._clear()
        await asyncio.gather(*(sandbox.end("TERMINATED") for sandbox in sandboxes))
        for sandbox in reversed(sandboxes):  # A later one's disks may rest on an earlier one's.
            await sandbox.guest.discard_saved()
