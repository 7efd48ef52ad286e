"""An image store for one run of the bubblewrap backend, so that yours stays as it is."""

import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager, contextmanager

import anyruntime as ar

from ..support import leaks
from ..support.packages import ROOT


@contextmanager
def own_store(image):
    """Yields the config of a sandbox on that image, which the first start unpacks."""
    # The system's temporary folder may be in memory, which would flatter the backend.
    with tempfile.TemporaryDirectory(prefix="store-", dir=ROOT / ".tools") as folder:
        try:
            yield ar.BubblewrapConfig(image=image, store=folder, pull="never")
        finally:  # Only the library can remove the files of subordinate ids.
            for command in ("rm", image), ("prune",):
                manage_images(folder, *command)


def manage_images(folder, *command):
    argv = [sys.executable, "-m", "anyruntime", "images", "--store", folder, *command]
    return subprocess.run(argv, capture_output=True, text=True)


@asynccontextmanager
async def bubblewrap_on(image):
    """Yields a config for an image of the engine's, or None if this machine cannot run it."""
    with own_store(f"docker-daemon:{image}") as config:
        try:
            async with ar.create(config):
                pass
        except (ar.BackendUnavailable, ar.Unsupported) as error:
            print(f"bubblewrap is left out. {error}", file=sys.stderr)
            config = None
        try:
            await leaks.removals()
            yield config
        finally:
            await leaks.removals()
