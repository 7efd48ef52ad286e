"""The layers that the backend lays over an image: fixed mount points, and a Python if needed."""

from __future__ import annotations

import hashlib
import os
import stat
from pathlib import Path

from ..._store.store import Store, StoredImage
from .. import GuestPython, NoUsablePython
from ..errors import printable
from ..utils import progress, uninterrupted
from ._command import DEFAULT_PATH, Launch
from ._config import BubblewrapConfig
from ._folder import ETC_FILES
from ._sandbox import Sandbox


async def mount_points(store: Store, image: StoredImage, *, for_python: bool = False) -> str:
    """Return the top layer. It covers any link that the image has where bwrap is to mount."""
    folders = ["dev", "proc", "sys", *[GuestPython.folder[1:]] * for_python]
    # Ours would also hide the owner and the mode of the image's /etc.
    folders += ["etc"] * (not all(_has_plain_etc(store.files_of(each)) for each in image.layers))

    async def fill(root: Path) -> None:
        for name in folders:
            (root / name).mkdir()
            (root / name).chmod(0o755)
        for name in ETC_FILES if "etc" in folders else ():
            (root / "etc" / name).touch()

    return await store.make_layer(f"mount-points-1 {folders}", fill)


def _has_plain_etc(layer: str) -> bool:
    kinds = {"etc": stat.S_ISDIR, **{f"etc/{name}": stat.S_ISREG for name in ETC_FILES}}
    for path, is_plain in kinds.items():
        try:
            if not is_plain(os.lstat(f"{layer}/{path}").st_mode):
                return False
        except OSError as error:
            if not isinstance(error, FileNotFoundError) or not os.path.isdir(layer):
                return False
    return True


def image_env(image: StoredImage) -> dict[str, str]:
    entries = (entry.partition("=") for entry in image.config.get("Env") or ())
    return {name: value for name, equals, value in entries if name and equals}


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
            layers = [*source.layers, await mount_points(store, source, for_python=True)]
            link = await copier.start(layers, launch)
            if await link.wait(config.start_timeout) != 0:
                last_line = link.diagnostics().strip().rpartition("\n")[2]
                unusable = NoUsablePython(printable(last_line, 300) or "it gave no answer")
                raise await copier.failure() or unusable
        finally:
            await uninterrupted(copier.remove(wait=True))

    digest = hashlib.sha256((source.id + GuestPython.copy_program()).encode()).hexdigest()
    return await store.make_layer(f"python-{digest[:32]}", fill)
