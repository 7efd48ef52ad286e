"""The backend of docs/writing-a-backend.md, as it was released. Do not edit it."""

import asyncio
import shutil
import socket
import subprocess
import sys
import tempfile

import pytest

import anyruntime as ar
from anyruntime.backends import ChannelRuntime, Connection, StreamLink


class LocalConfig(ar.RuntimeConfig):
    type: str = "local"


class LocalRuntime(ChannelRuntime):
    config_class = LocalConfig
    capabilities = frozenset()
    _folder = _python = None

    async def _connect(self, request):
        self._folder = tempfile.mkdtemp()
        ours, theirs = socket.socketpair()
        with theirs:
            argv = [sys.executable, *request.python_args]
            env = {"PATH": "/usr/bin:/bin"}
            self._python = subprocess.Popen(argv, stdin=theirs, stdout=theirs, env=env)
        link = StreamLink(*await asyncio.open_unix_connection(sock=ours))
        return Connection(link=link, workdir=self.config.workdir or self._folder)

    async def _destroy(self):
        if self._python:
            await asyncio.to_thread(self._python.wait)
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)


ar.register_backend("local", LocalRuntime)


@pytest.mark.parametrize(("check", "spec"), ar.testing.cells(["local"]))
def test_conformance(check, spec):
    asyncio.run(check.run(spec))
