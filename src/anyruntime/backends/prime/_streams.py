"""A live process of Prime's as a link."""

from __future__ import annotations

import asyncio
from contextlib import suppress

from prime_sandboxes import AsyncSandboxProcess

from .. import MessageLink
from ..utils import start_task
from ._account import SDK_ERRORS
from ._sandbox import Sandbox

# The platform's limit on one write to stdin is not known.
_STDIN_PIECE = 256 * 1024
_TIME_TO_SIGNAL = 2.0


class LiveProcessLink(MessageLink):
    """Each write to stdin is a request, and two at once would have no order."""

    def __init__(self, sandbox: Sandbox, process: AsyncSandboxProcess) -> None:
        super().__init__(_STDIN_PIECE)
        self._sandbox, self.process = sandbox, process
        # The SDK would wait up to 30 s before it attaches again, and gives up at the ninth cut.
        process._reconnect = None
        self._stderr = start_task(self._keep_stderr())
        self._writing: asyncio.Task[None] | None = None
        self._has_ended = False

    async def _keep_stderr(self) -> None:
        async for chunk in self.process.stderr:
            self._note_stderr(chunk)

    async def read(self) -> bytes:
        if not self._has_ended:  # The SDK hangs if an ended stream is read again.
            with suppress(*SDK_ERRORS):
                if data := await anext(self.process.stdout, b""):
                    return data
            self._has_ended = True
            await asyncio.wait([self._stderr], timeout=_TIME_TO_SIGNAL)
        return b""

    async def _send(self, data: bytes) -> None:
        self._writing = start_task(self.process.write_stdin(data))
        await asyncio.wait([self._writing])
        if self._writing.cancelled() or self._writing.exception():
            self.close()

    def close(self) -> None:
        if not self._is_closed:
            self.process.stdout.close()  # It wakes the reader.
        super().close()
        if self._writing:
            self._writing.cancel()

    async def _release(self) -> None:
        """The SDK's own close waits up to 10 s for an end, which the guest's pipes may delay."""
        try:
            if not self._sandbox.is_being_deleted:
                with suppress(*SDK_ERRORS, OSError):
                    await asyncio.wait_for(self.process.terminate(), _TIME_TO_SIGNAL)
        finally:
            await self.process.detach()
            await asyncio.wait([self._stderr])
