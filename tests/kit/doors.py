"""A third party's ReconnectingRuntime, made of the public kit alone. Its streams can be damaged."""

import asyncio
import json
import math
import shutil
import socket
import sys
import time
from pathlib import Path
from typing import ClassVar

import anyruntime as ar
from anyruntime.backends import (
    Connection,
    Door,
    GuestExit,
    Link,
    OwnedResource,
    ProcessLink,
    Provider,
    ReconnectingRuntime,
    SocketLink,
    owner_labels,
)
from anyruntime.backends.errors import gone
from anyruntime.backends.options import Roles


def dial(folder):
    caller = socket.socket(socket.AF_UNIX)
    if caller.connect_ex(f"{folder}/door") == 0:
        return caller
    return caller.close()


class Fragile(Link):
    """It is cut once it has read or written a given number of bytes, and can be held up."""

    def __init__(self, real, reads=math.inf, writes=math.inf):
        self.real, self.reads, self.writes = real, reads, writes
        self.may_read, self.is_mute, self.is_closed = asyncio.Event(), False, False
        self.may_read.set()

    async def read(self):
        data = await self.real.read()
        await self.may_read.wait()
        if len(data) >= self.reads:
            data = data[: self.reads]
            self.close()
        self.reads -= len(data)
        return data

    def write(self, data):
        if self.is_mute or self.is_closed:
            return
        self.real.write(data[: min(len(data), self.writes)])
        self.writes -= len(data)
        if self.writes <= 0:
            self.close()

    async def drain(self):
        await self.real.drain()

    def close(self):
        self.is_closed = True
        self.real.close()
        self.may_read.set()


class Folder(OwnedResource):
    async def _delete(self):
        existed = Path(self.name).exists()
        shutil.rmtree(self.name, ignore_errors=True)
        return existed

    async def _is_running(self):
        if caller := dial(self.name):
            caller.close()
        return bool(caller)


class DoorConfig(ar.RuntimeConfig):
    _roles: ClassVar[Roles] = {"access": ("root",)}
    type: str = "plain"
    root: str = ""


class DoorProvider(Provider):
    async def list_sandboxes(self):
        found = (json.loads(path.read_text()) for path in Path(self.config.root).glob("*/labels"))
        return [ar.SandboxInfo.from_labels("plain", labels, time.time()) for labels in found]


class DoorRuntime(ReconnectingRuntime):
    config_class = DoorConfig
    provider_class = DoorProvider
    capabilities = frozenset({ar.Capability.RECONNECT})
    _dials_door = True
    child = folder = facts = None

    def __init__(self, config):
        super().__init__(config)
        self.streams = []

    async def on_dial(self, link):
        """A test replaces this, to damage each further stream."""

    async def _connect(self, request):
        await self._find_sandbox(None)
        self.folder.own()
        (path := Path(self.folder.name)).mkdir()
        labels = {**owner_labels(self.name), **self._reconnect_labels()}
        (path / "labels").write_text(json.dumps(labels))
        with socket.socket(socket.AF_UNIX) as door:
            door.bind(f"{path}/door")
            door.listen()
            argv, fd = [sys.executable, *request.python_args], door.fileno()
            self.child = await ProcessLink.open(argv, env={"PATH": "/usr/bin:/bin"}, pass_fds=[fd])
        self.streams.append(link := Fragile(self.child))
        door = Door(resumes=True, fd=fd, facts={"pid": self.child.process.pid})
        return Connection(link=link, workdir=f"{path}/work", door=door)

    async def _find_sandbox(self, sandbox):
        self.folder = Folder(f"{self.config.root}/{self.name}")
        return Door(resumes=True)

    async def _adopt(self, request):
        self.facts = request.facts

    async def _dial_guest(self, request):
        if not (caller := dial(self.folder.name)):
            raise gone(self.name, "lost", "its guest has ended")
        self.streams.append(link := Fragile(SocketLink(caller)))
        try:
            await self.on_dial(link)
        except BaseException:
            link.close()
            raise
        return link

    async def _inspect_exit(self):
        return GuestExit(confirmed=not await self.folder._is_running())

    def _sandbox_resources(self):
        return [self.folder] if self.folder else []

    async def _destroy(self):
        if self.folder and self.folder.is_owned:
            if self.child:
                self.child.process.terminate()  # It would wait for us to resume.
                await self.child.end()
            await self.folder.remove()
