"""The docker SDK: an exec for each command, and an archive for each file."""

import asyncio
import io
import posixpath
import tarfile
from contextlib import asynccontextmanager

import docker

from ..workloads import SANDBOXES, fresh_shells

# The low-level client, as the other one inspects each container that it makes.
API = docker.from_env(max_pool_size=SANDBOXES).api


class Sandbox:
    folder = "/tmp"
    session = fresh_shells

    def __init__(self, container):
        self._container = container

    async def run(self, argv):
        return await self.run_as("", argv)

    async def run_as(self, user, argv):
        return await asyncio.to_thread(self._exec, user, argv)

    def _exec(self, user, argv):
        created = API.exec_create(self._container, argv, user=user)
        output = API.exec_start(created)
        return API.exec_inspect(created)["ExitCode"], output

    async def write(self, path, data):
        folder, name = posixpath.split(path)
        member, archive = tarfile.TarInfo(name), io.BytesIO()
        member.size = len(data)
        with tarfile.open(fileobj=archive, mode="w") as tar:
            tar.addfile(member, io.BytesIO(data))
        API.put_archive(self._container, folder, archive.getvalue())

    async def read(self, path):
        chunks, _ = API.get_archive(self._container, path)
        archive = io.BytesIO()
        archive.writelines(chunks)  # Joining them would hold one more copy.
        archive.seek(0)
        with tarfile.open(fileobj=archive, mode="r:") as tar:
            return tar.extractfile(tar.next()).read()


@asynccontextmanager
async def sandbox(image, network="bridge"):
    host = API.create_host_config(network_mode=network)
    container = API.create_container(image, ["sleep", "infinity"], host_config=host)
    try:
        API.start(container)
        yield Sandbox(container)
    finally:
        API.remove_container(container, force=True)
