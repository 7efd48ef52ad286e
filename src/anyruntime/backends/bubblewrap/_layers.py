"""The layers that the backend lays over an image: fixed mount points, and a Python if needed."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

from ..._store.store import Store, StoredImage
from .. import GuestPython, NoUsablePython
from ..errors import printable
from ..utils import progress, uninterrupted
from ._command import DEFAULT_PATH, Launch
from ._config import BubblewrapConfig
from ._folder import ETC_FILES
from ._sandbox import Sandbox


async def mount_points(store: Store, *, for_python: bool = False) -> str:
    """Return the top layer. It covers any link that an image has where bwrap is to mount."""

    async def fill(root: Path) -> None:
        for name in ("dev", "etc", "proc", "sys", *[GuestPython.folder[1:]] * for_python):
            (root / name).mkdir()
            (root / name).chmod(0o755)
        for name in ETC_FILES:
            (root / "etc" / name).touch()

    return await store.make_layer(f"mount-points-1{'-python' * for_python}", fill)


def image_env(image: StoredImage) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in image.config.get("Env") or ())
    return {name: value for name, _, value in pairs if name}


async def python_copy(store: Store, source: StoredImage, config: BubblewrapConfig) -> str:
    """Return a layer whose root is a copy of this image's Python, which is made on first use."""

    async def fill(root: Path) -> None:
        progress.info("Copying Python from %s", source.name)
        plain = BubblewrapConfig(start_timeout=config.start_timeout)
        copier = Sandbox(store, f"anyruntime-copy-python-{os.urandom(6).hex()}", plain)
        launch = Launch(
            argv=GuestPython().command(GuestPython.copy_program()),
            env={"PATH": DEFAULT_PATH, **image_env(source)},
            workdir="/",
            binds=[(root, GuestPython.folder, True)],
        )
        try:
            layers = [*source.layers, await mount_points(store, for_python=True)]
            link = await copier.start(layers, launch)
            if await link.wait(config.start_timeout) != 0:
                last_line = link.diagnostics().strip().rpartition("\n")[2]
                raise copier.failure() or NoUsablePython(printable(last_line, 300) or "it hung")
        finally:
            await uninterrupted(copier.remove(wait=True))

    digest = hashlib.sha256((source.id + GuestPython.copy_program()).encode()).hexdigest()
    return await store.make_layer(f"python-{digest[:32]}", fill)
