"""A volume with a copy of the Python of `guest_image`, for images that have none."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from .._channel.boot import LOADER, NoUsablePython, last_words, loader_input
from .._core.shared import shared
from .._core.tasks import uninterrupted
from .._kit.guest_python import GuestPython
from .client import Engine, EngineError, EngineUnreachable
from .container import Container
from .images import Image, progress
from .spec import guest_container

VOLUME_LABEL = "anyruntime.guest-python"


@dataclass(frozen=True)
class PythonVolume:
    engine: Engine
    image: Image

    @property
    def name(self) -> str:
        """It is named for all that decides its content, so that it is never updated."""
        digest = hashlib.sha256((self.image.id + GuestPython.copy_program()).encode())
        return f"anyruntime-python-{digest.hexdigest()[:16]}"

    def mount(self, read_only: bool = True) -> dict[str, Any]:
        return {
            "Type": "volume",
            "Source": self.name,
            "Target": GuestPython.folder,
            "ReadOnly": read_only,
            # Without NoCopy, an image could fill the volume that other sandboxes will run.
            "VolumeOptions": {"NoCopy": True, "Labels": {VOLUME_LABEL: self.image.name}},
        }

    async def exists(self) -> bool:
        return await self.engine.get(f"/volumes/{self.name}") is not None

    async def fill(self, timeout: float) -> None:
        """Complete the volume, unless it is whole. Other processes wait on a lock inside it."""
        await shared((self.engine.endpoint, self.name), lambda: self._fill(timeout))

    async def _fill(self, timeout: float) -> None:
        progress.info("Copying Python from %s", self.image.name)
        spec = guest_container(self.image.id, GuestPython().command(LOADER))
        spec["HostConfig"]["Mounts"] = [self.mount(read_only=False)]
        copier = Container(self.engine, f"anyruntime-copy-python-{os.urandom(6).hex()}", timeout)
        is_whole = False
        try:
            await copier.create_from(spec)
            link = await copier.attach()
            await copier.start()
            link.write(loader_input(GuestPython.copy_program()))
            async with self.engine.deadline(timeout):
                if not await link.read():
                    raise NoUsablePython(last_words(link))
            is_whole = True
        except EngineError as error:
            raise NoUsablePython(str(error)) from None
        finally:
            await uninterrupted(
                self._clean_up(copier, is_whole), f"{copier.name} could not be removed"
            )

    async def _clean_up(self, copier: Container, is_whole: bool) -> None:
        await copier.remove()
        if not is_whole:
            with suppress(EngineError, EngineUnreachable):  # Another harness may be using it.
                await self.engine.delete(f"/volumes/{self.name}", timeout=self.engine.timeout)
