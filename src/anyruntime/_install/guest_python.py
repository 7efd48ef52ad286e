"""Giving a sandbox the Python of `guest_image`, where its own will not do."""

from __future__ import annotations

import inspect
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from .. import _cache as cache
from .._core.capabilities import Capability
from .._core.config import RuntimeConfig
from .._core.errors import InstallFailed, SandboxError, printable
from .._core.factory import backend_class
from .._core.runtime import Runtime
from .._core.tasks import in_turn
from .._core.threads import in_thread
from .._kit.guest_python import copier_program
from .progress import step
from .target import Python, Target, program

_WRITABLE_FOLDER = "/var/tmp"
_COPY = f"{_WRITABLE_FOLDER}/python"

# A quota may demand these, so they stay: enough to copy a Python, and not much more.
_AMOUNTS = {"cpus": (0.25, 1), "memory_gb": (0.5, 1), "disk_gb": (1, 10)}


async def copy_guest_python(target: Target, image: str) -> Python:
    rt, label = target.installer, f"{image} on {target.machine}"
    # The first release put its copier's text in the key, so a stored copy is found by its label.
    stored = {entry.label: entry.path.name for entry in await in_thread(cache.entries, "python")}
    key = stored.get(label) or cache.digest(label)
    name = f"python-{key}"
    folder = f"{target.folder}/{name}"
    async with in_turn((rt.id, folder)):
        if name not in target.programs and name not in (await target.inspect_again()).programs:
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
            copier = copier_program("copy_for_installs", _COPY)
            copied = await helper.run(["python3", "-I", "-c", copier])
            if not copied.ok:
                raise InstallFailed(printable(copied.stderr.strip().rpartition("\n")[2], 300))
            await helper.download(_COPY, draft / "python")
    except SandboxError as error:  # It is no fault of the caller's sandbox.
        raise InstallFailed(str(error)) from None
    return {}


def helper_sandbox(rt: Runtime, image: str) -> Runtime:
    """Return an unstarted sandbox of another image that runs where `rt` does.

    It has nothing of the task, and no network if its backend can take that away.
    """
    runtime_class = _class_of(rt)
    options = _kept_options(rt.config)
    if Capability.NETWORK_POLICY in runtime_class.capabilities:
        options["network"] = "none"
    return runtime_class(type(rt.config)(**{**options, "image": image}))


def _class_of(rt: Runtime) -> type[Runtime]:
    """A subclass may know the way to its engine, but ours may be one part of a Compose project."""
    if not type(rt).__module__.startswith("anyruntime."):
        with suppress(TypeError):  # Its constructor takes something else.
            inspect.signature(type(rt).__init__).bind(rt, config=rt.config)
            return type(rt)
    return backend_class(rt.config.type)


def _kept_options(config: RuntimeConfig) -> dict[str, Any]:
    options = config._without_task()
    for name, (least, most) in _AMOUNTS.items():
        if options.get(name):
            options[name] = min(max(options[name], least), most)
    if "tmpfs" in type(config).model_fields and config._may_be_read_only():
        options.update(tmpfs={_WRITABLE_FOLDER: ""}, workdir=_WRITABLE_FOLDER)
        if getattr(config, "read_only", False):  # An admission rule may demand it.
            options["read_only"] = True
    return options
