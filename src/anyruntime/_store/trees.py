"""Work on folders whose files belong to a sandbox's users."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from .._core.errors import RemovalFailed
from .._core.programs import ProgramFailed, run_program
from .._core.threads import in_thread
from .._linux.id_mapping import IdMapping

_HELPER = "import sys; sys.path.append(sys.argv.pop(1)); from helper.main import main; main()"
_FEW_ENTRIES = 64


async def _run_as_root(
    ids: IdMapping, *argv: str | Path, input: str = "", max_memory: int | None = None
) -> str:
    env = {"PATH": os.environ.get("PATH", os.defpath), "LC_ALL": "C"}
    if libraries := os.environ.get("LD_LIBRARY_PATH"):  # A cluster's Python may not start without.
        env["LD_LIBRARY_PATH"] = libraries
    printed, _ = await run_program([*ids.as_root(), *argv], env, None, input, max_memory=max_memory)
    return printed


async def run_helper(
    ids: IdMapping, *words: str | Path, input: str = "", max_memory: int | None = None
) -> int:
    """Run a job of `helper.main`, and return its number. Raises ProgramFailed."""
    python = (sys.executable, "-I", "-S", "-B", "-Xutf8", "-c", _HELPER, Path(__file__).parent)
    return int(await _run_as_root(ids, *python, *words, input=input, max_memory=max_memory))


async def remove_tree(ids: IdMapping, path: Path) -> None:
    """Remove files of any mapped id, mode and depth. No link is followed."""
    if await in_thread(_remove_if_small, str(path)):
        return
    try:
        if os.path.lexists(path):
            await _run_as_root(ids, "rm", "-rf", "--", path.absolute())
    except ProgramFailed as error:
        if os.path.lexists(path):
            raise RemovalFailed(
                f"{path} could not be removed: {error}. Mend that, and run `runtime images prune`."
            ) from None


def _remove_if_small(path: str) -> bool:
    """Most sandboxes leave so little that a process would cost more. An empty folder takes not
    even a descriptor, so a start that found none left can still clean up.
    """
    try:
        _remove_few(path, None, iter(range(_FEW_ENTRIES)))
    except OSError:
        return False
    return True


def _remove_few(name: str, parent: int | None, allowance: Iterator[int]) -> None:
    """Raises OSError for a tree that is large, or that takes the rights of a sandbox's root."""
    if next(allowance, None) is None:
        raise OSError
    with suppress(IsADirectoryError):
        return os.unlink(name, dir_fd=parent)
    with suppress(OSError):  # overlayfs leaves a folder of mode 0.
        return os.rmdir(name, dir_fd=parent)
    handle = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        folder = f"/proc/self/fd/{handle}"
        if os.fstat(handle).st_mode & stat.S_IRWXU != stat.S_IRWXU:
            os.chmod(folder, stat.S_IRWXU)
        with os.scandir(folder) as entries:
            for entry in entries:
                _remove_few(entry.name, handle, allowance)
    finally:
        os.close(handle)
    return os.rmdir(name, dir_fd=parent)
