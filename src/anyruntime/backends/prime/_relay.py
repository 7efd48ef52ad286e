"""Ports and terminals go through a guest, which starts on first use and again if killed."""

from __future__ import annotations

import asyncio
import shlex
from contextlib import suppress
from dataclasses import replace

from prime_sandboxes import AsyncSandboxProcess

from ..._channel import commands
from ..._channel.boot import LOADER, boot
from ..._channel.channel import Channel
from ..._channel.networking import Networking
from ..._channel.ports import Exposure
from .. import CommandRequest, Endpoint, GuestPython, MessageLink, NoUsablePython, Process
from ..errors import MachineLacks, SandboxError
from ..utils import gather_or_cancel
from ._account import SDK_ERRORS
from ._helper import STDIN_PIECE, Helper, Identity

_PAUSE_BEFORE_RESTART = 0.5


class _ProcessLink(MessageLink):
    """Each write to stdin is a request, and two at once would have no order."""

    def __init__(self, helper: Helper, process: AsyncSandboxProcess) -> None:
        super().__init__(STDIN_PIECE)
        self._helper, self._process = helper, process
        self.serving = helper.sandbox.background.start(self._serve())

    async def _serve(self) -> None:
        try:
            async with self._helper.closing(self._process):
                await gather_or_cancel((self._raise_once_closed(), self._keep_stderr()))
        except (*SDK_ERRORS, OSError):
            pass
        finally:
            self.close()

    async def _send(self, data: bytes) -> None:
        await self._process.write_stdin(data)

    async def _raise_once_closed(self) -> None:
        await self.sending
        raise BrokenPipeError  # It ends `_serve`, which closes the process.

    async def _keep_stderr(self) -> None:
        async for chunk in self._process.stderr:
            self._note_stderr(chunk)

    async def read(self) -> bytes:
        with suppress(*SDK_ERRORS):
            return await anext(self._process.stdout, b"")
        return b""


class Relay:
    def __init__(self, helper: Helper) -> None:
        self._helper, self._sandbox = helper, helper.sandbox
        self._networking = Networking(self.channel, None)
        self.expose = self._networking.expose
        self._connecting = asyncio.Lock()
        self._link: _ProcessLink | None = None
        self._channel: Channel | None = None
        self._is_listening = False

    def last_active(self) -> float:
        return self._channel.last_active() if self._channel else 0.0

    async def reach_host(self, port: int, at: int | None) -> Endpoint:
        endpoint = await self._networking.reach_host(port, at)
        self._is_listening = True
        return endpoint

    async def expose_socket(self, inside: str, here: str) -> Exposure:
        """Relay a Unix socket of the VM's to a path on this machine."""
        await self.channel()
        return Exposure(inside, self.channel, here)

    async def spawn(self, request: CommandRequest, identity: Identity) -> Process:
        """The guest runs as the helper's controller, who may not be the default user."""
        if request.user is None and identity != self._helper.controller:
            request = replace(request, user=str(identity.uid))
        channel = await self.channel()
        channel.open({"op": "setup", "workdir": "/"})  # It is safe to repeat, and comes first.
        return await commands.spawn(channel, request)

    async def channel(self) -> Channel:
        async with self._sandbox.while_running(), self._connecting:
            if self._channel is None or self._channel.has_ended:
                with self._sandbox.activity():
                    self._channel = await self._connect()
                    await self._networking.listen_again(self._channel)
            return self._channel

    async def _connect(self) -> Channel:
        sandbox = self._sandbox
        if self._link:  # Its guest holds the ports.
            await asyncio.wait([self._link.serving])
        command = shlex.join(("exec", *GuestPython().command(LOADER)))
        async with sandbox.calling(sandbox.config.response_timeout):
            process = await sandbox.client.open_process(
                sandbox.id, command, working_dir="/", user=self._helper.controller.account
            )
            self._link = link = _ProcessLink(self._helper, process)
            try:
                await boot(link)
            except NoUsablePython as error:
                if process.returncode is None:
                    raise await sandbox.explain(f"its relay did not start ({error})") from None
                raise MachineLacks(
                    f"Sandbox {sandbox.name} has no usable Python ({error}), which ports, "
                    "terminals and Compose take on Prime. "
                    "Use an image with Python 3.7 or newer as python3."
                ) from None
            finally:
                if not link._booted:
                    link.close()
        return Channel(
            link,
            name=sandbox.name,
            response_timeout=sandbox.config.response_timeout,
            explain_end=lambda: sandbox.explain("its relay ended"),
            on_end=self._on_end,
        )

    def _on_end(self, error: SandboxError, loop_closing: bool) -> None:
        if self._is_listening and not loop_closing and not self._sandbox.ended:
            self._sandbox.background.start(self._restart())

    async def _restart(self) -> None:
        await asyncio.sleep(_PAUSE_BEFORE_RESTART)
        await self.channel()

    async def close(self) -> None:
        if self._channel:
            await self._channel.close()
        await self._networking.close()
