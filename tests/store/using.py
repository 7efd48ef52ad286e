"""Use a store as a backend does."""

import asyncio
import os
from contextlib import asynccontextmanager
from pathlib import Path

from anyruntime._core.programs import run_program

from .making import Image

_MOUNT = """set -e
mount -n -t overlay -o "lowerdir=$1,upperdir=upper,workdir=work,userxattr,volatile" overlay merged
cd merged
"""


async def obtain(store, name, **options):
    defaults = {"platform": None, "pull": "missing", "pull_timeout": 200, "response_timeout": 60}
    return await store.obtain(name, **{**defaults, **options})


async def load(store, *layers):
    path = store.root.parents[2] / f"{os.urandom(4).hex()}.tar"
    return await obtain(store, Image(*layers).save(path))


def kept(store):
    """All that the store holds apart from sandboxes, as `kind/name`."""
    paths = store.root.glob("*/*")
    return sorted(f"{p.parent.name}/{p.name}" for p in paths if p.parent != store.sandboxes)


def layers_in(store):
    return {path.name for path in store.root.glob("layers/*")}


def new_sandbox(store, image):
    folder = store.sandboxes / os.urandom(4).hex()
    store.hold(image.layers, folder)
    for name in ("upper", "work", "merged"):
        (folder / name).mkdir()
    return folder


async def run_in(store, folder, script):
    """Mount a sandbox's layers as a real overlay, and return the lines that a script prints."""
    lower = ":".join(sorted(filter(str.isdecimal, os.listdir(folder)), key=int, reverse=True))
    argv = [*store.ids.as_root(), "sh", "-c", _MOUNT + script, "sh", lower]
    printed, _ = await run_program(argv, {**os.environ, "LC_ALL": "C"}, cwd=folder)
    return printed.splitlines()


async def run_on(store, image, script):
    folder = new_sandbox(store, image)
    try:
        return await run_in(store, folder, script)
    finally:
        await store.release(folder)
        await store.remove_tree(folder)


async def names_on(store, image):
    return await run_on(store, image, "find . -mindepth 1 -printf '%P\\n' | sort")


@asynccontextmanager
async def running(work):
    task = asyncio.create_task(work)
    try:
        yield task
    finally:
        task.cancel()
        await asyncio.wait([task])


def state_of(folder):
    """Whatever could show that something in a folder was touched."""
    paths = [Path(folder), *Path(folder).rglob("*")]
    return {path: (path.lstat().st_ctime_ns, path.lstat().st_nlink) for path in paths}
