"""Lending the Python of `guest_image` to an image that has none."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..._channel.boot import (
    LOADER,
    PYTHON_OPTIONS,
    NoUsablePython,
    loader_input,
)
from ..._channel.lending import MOUNT_POINT, copying_program
from ..._core.errors import printable
from ..._core.shared import shared
from ..._core.tasks import uninterrupted
from ._container import Container
from ._engine import Engine, EngineError, EngineUnreachable
from ._images import Image, progress
from ._spec import guest_container

VOLUME_LABEL = "anyruntime.guest-python"


@dataclass(frozen=True)
class LentPython:
    engine: Engine
    image: Image

    @property
    def volume(self) -> str:
        """Named for all that decides its content, so that it is never updated."""
        digest = hashlib.sha256((self.image.id + copying_program()).encode())
        return f"anyruntime-python-{digest.hexdigest()[:16]}"

    def mount(self, read_only: bool = True) -> dict[str, Any]:
        return {
            "Type": "volume",
            "Source": self.volume,
            "Target": MOUNT_POINT,
            "ReadOnly": read_only,
            # Without NoCopy, an image could fill the volume that other sandboxes will run.
            "VolumeOptions": {"NoCopy": True, "Labels": {VOLUME_LABEL: self.image.name}},
        }

    async def exists(self) -> bool:
        return await self.engine.get(f"/volumes/{self.volume}") is not None

    async def fill(self, timeout: float) -> None:
        """Complete the volume, unless it is whole. Other processes wait on a lock inside it."""
        await shared((self.engine.endpoint, self.volume), lambda: self._fill(timeout))

    async def _fill(self, timeout: float) -> None:
        progress.info("Copying Python from %s", self.image.name)
        spec = guest_container(self.image.id, ("python3", *PYTHON_OPTIONS, "-c", LOADER))
        spec["HostConfig"]["Mounts"] = [self.mount(read_only=False)]
        helper = Container(self.engine, f"anyruntime-copy-python-{os.urandom(6).hex()}", timeout)
        is_whole = False
        try:
            await helper.create(spec)
            link = await helper.attach()
            await helper.start()
            link.write(loader_input(copying_program()))
            async with self.engine.deadline(timeout):
                if not await link.read():
                    raise NoUsablePython(printable(link.diagnostics().strip().rpartition("\n")[2]))
            is_whole = True
        except EngineError as error:
            raise NoUsablePython(str(error)) from None
        finally:
            await uninterrupted(self._clean_up(helper, is_whole))

    async def _clean_up(self, helper: Container, is_whole: bool) -> None:
        await helper.remove()
        if not is_whole:
            with suppress(EngineError, EngineUnreachable):  # Another harness may be using it.
                path = f"/volumes/{self.volume}"
                await self.engine.call("DELETE", path, timeout=self.engine.timeout)
