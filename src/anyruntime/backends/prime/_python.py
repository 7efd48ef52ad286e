"""A Python for images that have none. It is fetched once from a VM of `guest_image`, and cached."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from ... import _cache as cache
from .. import GuestPython, NoUsablePython, Runtime
from ..errors import BackendUnavailable, SandboxError, printable
from ..utils import in_thread, progress
from ._config import PrimeConfig

_FOLDER, _ARCHIVE = "/var/tmp/python", "python.tar.gz"
_PACK = f"import shutil; shutil.make_archive({_FOLDER!r}, 'gztar', {_FOLDER!r})"


async def python_archive(config: PrimeConfig, create: Callable[[PrimeConfig], Runtime]) -> bytes:
    """Raises NoUsablePython if there is none to be had."""
    image, arch = config.guest_image, config._arch() or "amd64"
    if image == config._vm_image() and not config.snapshot:
        raise NoUsablePython("that is the same image")
    program = GuestPython.vm_copy_program(_FOLDER)

    async def fetch(draft: Path) -> cache.Facts:
        progress.info("Copying Python from %s, which happens once", image)
        names = (*config._options_for("access"), "region", "build_timeout", "creates_per_min")
        options = {name: value for name, value in config._given().items() if name in names}
        options |= {"image": image, "guest_image": image, "arch": arch, "network": "none"}
        try:
            async with create(PrimeConfig(**options)) as rt:
                for code in (program, _PACK):
                    done = await rt.run(GuestPython().command(code), timeout=config.start_timeout)
                    if not done.ok:
                        raise NoUsablePython(printable(done.stderr, 300))
                await rt.download(f"{_FOLDER}.tar.gz", draft / _ARCHIVE)
        except BackendUnavailable:
            raise
        except SandboxError as error:
            raise NoUsablePython(str(error)) from None
        return {}

    label = f"{image} on {arch}, for Prime's guest"
    try:
        entry = await cache.obtain("python", cache.digest(label, program), label, fetch)
        return await in_thread((entry.path / _ARCHIVE).read_bytes)
    except OSError as error:
        raise NoUsablePython(f"the cache cannot hold it: {error}") from None
