"""Giving a sandbox the Python of `guest_image`, where its own will not do."""

from __future__ import annotations

import shlex
from pathlib import Path

from .._core.errors import InstallFailed, SandboxError, printable
from .._core.runtime import Runtime
from .._core.tasks import in_turn
from . import cache
from .helper_sandbox import WRITABLE_FOLDER, helper_sandbox
from .progress import step
from .target import Python, Target, program

_COPY = f"{WRITABLE_FOLDER}/python"


async def copy_guest_python(target: Target, image: str) -> Python:
    rt, key = target.installer, cache.digest(image, target.machine, program("copy_python"))
    name = f"python-{key}"
    folder = f"{target.folder}/{name}"
    async with in_turn((rt.id, folder)):
        if name not in target.programs and name not in (await target.inspect_again()).programs:
            label = f"{image} on {target.machine}"
            entry = await cache.obtain("python", key, label, lambda to: _fetch(rt, image, to))
            step(f"copying the Python of {image} into the sandbox")
            async with target.draft() as draft:
                await rt.upload(entry.path / "python", draft)
                await rt.write_text(f"{draft}/bin/python", _launcher(folder), mode=0o755)
                await rt.run(["/bin/mv", draft, folder], check=True)
    described = await rt.run([f"{folder}/bin/python", "-I", "-S", "-c", program("describe")])
    if python := Python.parse(described.stdout.partition(" ")[2]):
        return python
    raise InstallFailed(f"it does not run there: {printable(described.stderr, 300)}")


def _launcher(folder: str) -> str:
    """With its own loader, Python needs nothing of the image. $0 names its virtualenv."""
    at = shlex.quote(folder)
    loader = f"{at}/loader --library-path {at}/shared"
    return f'#!/bin/sh\nexec {loader} --argv0 "$0" {at}/interpreter "$@"\n'


async def _fetch(rt: Runtime, image: str, draft: Path) -> cache.Facts:
    step(f"fetching the Python of {image}")
    try:
        async with helper_sandbox(rt, image) as helper:
            copied = await helper.run(["python3", "-I", "-c", program("copy_python"), _COPY])
            if not copied.ok:
                raise InstallFailed(printable(copied.stderr.strip().rpartition("\n")[2], 300))
            await helper.download(_COPY, draft / "python")
    except SandboxError as error:  # It is no fault of the caller's sandbox.
        raise InstallFailed(str(error)) from None
    return {}
