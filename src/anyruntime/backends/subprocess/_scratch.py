"""A sandbox's scratch folder, by which it is also found and ended from outside."""

from __future__ import annotations

import asyncio
import json
import os
import re
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from .. import NAME_LABEL, OwnedResource, Provider, SandboxInfo
from ..errors import ConfigError, SandboxError, lacks_descriptors
from ..utils import ProgramFailed, run_program
from . import _supervisor


def _scratch_root() -> Path:
    return Path(tempfile.gettempdir()).resolve()


class Scratch(OwnedResource):
    """The watchdog is never told of this folder, as the supervisor removes it after a crash."""

    kind = "sandbox"

    def __init__(self, name: str, timeout: float) -> None:
        super().__init__(name, timeout=timeout)
        self.path = _scratch_root() / name

    async def _delete(self) -> bool:
        if not os.path.lexists(self.path):
            return False
        await _end_supervisor(self.path, self.timeout)
        with suppress(ProgramFailed):
            await run_program([*_supervisor.REMOVE_TREE, self.path], {})
        if os.path.lexists(self.path):
            raise SandboxError(f"its scratch folder {self.path} stays, and must be removed by hand")
        return True


class SubprocessProvider(Provider):
    async def list_sandboxes(self) -> list[SandboxInfo]:
        return await asyncio.to_thread(_find_scratch_folders, self.config.type)

    async def remove_sandbox(self, sandbox: SandboxInfo) -> None:
        if not re.fullmatch(r"anyruntime-[^/\0]+", sandbox.name):
            raise ConfigError(
                f"{sandbox.name!r} is not a sandbox's name. Pass one from list_sandboxes()."
            )
        await Scratch(sandbox.name, self.config.start_timeout).delete()


async def _end_supervisor(scratch: Path, seconds: float) -> None:
    """Return once the supervisor, if it runs, has killed the sandbox's processes and exited."""
    try:
        pipe = os.open(scratch / _supervisor.STOP_PIPE, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except OSError as error:
        if lacks_descriptors(error):
            raise
        return  # Nobody reads the pipe, or it is gone.
    try:
        async with asyncio.timeout(seconds):
            while stat.S_ISFIFO(os.fstat(pipe).st_mode):
                with suppress(BlockingIOError):
                    os.write(pipe, b".")
                await asyncio.sleep(0.01)
    except BrokenPipeError:
        return
    except TimeoutError:
        raise SandboxError(
            f"Sandbox {scratch.name} did not end in {seconds:g} s (`start_timeout`). Its "
            "supervisor may be suspended: find that process by the sandbox's name, and resume it."
        ) from None
    finally:
        os.close(pipe)


def _find_scratch_folders(backend: str) -> list[SandboxInfo]:
    found = []
    for folder in _scratch_root().glob("anyruntime-*"):
        record = folder / _supervisor.LABELS_FILE
        with suppress(OSError, ValueError, AttributeError):  # It is not ours, or has just gone.
            if folder.is_symlink() or folder.stat().st_uid != os.getuid() or not record.is_file():
                continue
            labels = json.loads(record.read_bytes())
            if labels.get(NAME_LABEL) == (name := folder.name):
                created = record.stat().st_mtime
                found.append(
                    SandboxInfo(type=backend, id=name, name=name, created=created, labels=labels)
                )
    return found
