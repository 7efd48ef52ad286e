"""Backends written as a third party would, from the public parts alone."""

import asyncio
import shutil
import socket
import subprocess
import sys
import tempfile
from dataclasses import replace

import anyruntime as ar
from anyruntime.backends import ChannelRuntime, Connection, StreamLink


class PlainConfig(ar.RuntimeConfig):
    type: str = "plain"
    python: str = sys.executable
    prelude: str = ""
    """Code to run before the guest, to imitate another system."""


class PlainRuntime(ChannelRuntime):
    config_class = PlainConfig
    _process = _folder = None

    async def _connect(self, request):
        self._folder = tempfile.mkdtemp(prefix=self.name)
        *options, loader = request.python_args
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [self.config.python, *options, f"{self.config.prelude}\n{loader}"],
                stdin=theirs,
                stdout=theirs,
                env={"PATH": "/usr/bin:/bin"},
            )
        link = StreamLink(*await asyncio.open_unix_connection(sock=ours))
        return Connection(link=link, workdir=self._folder)

    async def _destroy(self):
        if self._process:
            await asyncio.to_thread(self._process.wait)
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)


class SpawnOnlyRuntime(PlainRuntime):
    """Leaves `run` to the base class, as a backend without a guest does."""

    _run = ar.Runtime._run

    async def _spawn(self, request):
        if request.script:
            await self.write_bytes(path := f"{request.cwd}/.script", request.script)
            request = replace(request, argv=(*request.argv, path))
        return await super()._spawn(replace(request, timeout=None))


def register(monkeypatch, runtime_class):
    """Make it the backend "plain" for one test."""
    monkeypatch.setattr("anyruntime._core.registry._registered", {})
    ar.register_backend("plain", runtime_class)
