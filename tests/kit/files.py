"""A resource that is a file, in a module which the watchdog can import."""

import asyncio
from contextlib import suppress

from anyruntime.backends import OwnedResource
from anyruntime.backends.utils import SharedClient


class Refused(Exception):
    pass


class File(OwnedResource):
    kind = "file"

    def __init__(self, path, errors=(), **options):
        super().__init__(str(path), **{"location": path.parent, **options})
        self.path, self.errors = path, [*errors]

    async def touch(self, then=None):
        await asyncio.sleep(0)
        self.path.touch()
        if then:
            raise then

    async def _delete(self):
        if self.errors:
            raise self.errors.pop(0)
        existed = self.path.exists()
        self.path.unlink(missing_ok=True)
        return existed

    async def _is_running(self):
        """Its sandbox runs while a second file exists, to which each look adds a byte."""
        with suppress(FileNotFoundError), open(f"{self.path}.runs", "r+b") as looks:
            looks.seek(0, 2)
            return bool(looks.write(b"."))
        return False

    def _was_refused(self, error):
        return isinstance(error, Refused)


class Client(SharedClient):
    async def _open(self): ...
    async def _close(self): ...


class RemoteFile(File):
    """Each try needs a client, as an engine's resource does."""

    pauses = (0, 0)

    async def _delete(self):
        async with Client.using("key"):
            return await super()._delete()
