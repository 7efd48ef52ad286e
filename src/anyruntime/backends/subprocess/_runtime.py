"""The subprocess backend: its options, its provider and its runtime.

A sandbox is found, and ended from outside, by its scratch folder.
"""

from __future__ import annotations

import asyncio
import json
import os
import pwd
import re
import stat
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import Field

from ..._linux.usage import Usage, usage_below
from .. import (
    NAME_LABEL,
    Capability,
    ChannelRuntime,
    Connection,
    ConnectRequest,
    GuestExit,
    OwnedResource,
    ProcessLink,
    Provider,
    SandboxInfo,
    owner_labels,
)
from ..errors import ConfigError, SandboxError, StartFailed, lacks_descriptors
from ..options import Listed, Lowered, Roles, RuntimeConfig, Text, Ulimits
from ..utils import ProgramFailed, run_program
from . import _supervisor

_ALLOWED = ("LANG", "LANGUAGE", "LC_*", "LOGNAME", "TERM", "TZ", "USER")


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

    async def _usage_of(self, sandbox: SandboxInfo) -> Usage:
        return await usage_below(str(_scratch_root() / sandbox.name))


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
            if labels.get(NAME_LABEL) == folder.name:
                found.append(SandboxInfo.from_labels(backend, labels, record.stat().st_mtime))
    return found


class SubprocessConfig(RuntimeConfig):
    """Options of the subprocess backend."""

    _roles: ClassVar[Roles] = {"inherit": ("inherit_env",)}

    type: Annotated[str, Lowered] = "subprocess"
    inherit_env: Annotated[tuple[Text, ...], Listed] = ()
    ulimits: Ulimits = Field(default_factory=dict)


class SubprocessRuntime(ChannelRuntime):
    """Runs commands on this machine, as this user, with full access to both."""

    config_class = SubprocessConfig
    config: SubprocessConfig
    provider_class = SubprocessProvider
    capabilities = frozenset({Capability.PORT_EXPOSURE, Capability.HOST_ACCESS, Capability.PTY})

    _supervised: ProcessLink | None = None

    def _is_default_user(self, user: str) -> bool:
        with suppress(KeyError):
            if user == pwd.getpwuid(os.getuid()).pw_name:
                return True
        return user == str(os.getuid())

    async def _connect(self, request: ConnectRequest) -> Connection:
        *options, _, loader = request.python_args
        labels = json.dumps({**self.config.labels, **owner_labels(self.name)})
        try:
            self._scratch = Scratch(self.name, self.config.start_timeout)
            scratch = self._scratch.path
            home, tmp = str(scratch / _supervisor.HOME), str(scratch / _supervisor.TMP)
            self._supervised = link = await ProcessLink.open(
                [sys.executable, *options, _supervisor.__file__, scratch, labels, loader],
                env=_host_environment(self.config.inherit_env, home, tmp),
            )
        except OSError as error:
            raise StartFailed(
                f"Sandbox {self.name} could not start: {error}. "
                "Check this process's limits (`ulimit -a`) and its temporary folder."
            ) from error
        workdir = self.config.workdir or str(scratch / _supervisor.WORK)
        return Connection(link=link, workdir=workdir, ulimits=self.config.ulimits)

    async def _inspect_exit(self) -> GuestExit:
        assert self._supervised
        exit_code = await self._supervised.wait(self.config.response_timeout)
        return GuestExit(exit_code=exit_code, cause="its guest was killed")

    async def _destroy(self) -> None:
        if self._supervised:
            await self._supervised.end(self.config.start_timeout)
            await self._scratch.delete()  # The supervisor has removed it, unless it was killed.


def _host_environment(inherit: Iterable[str], home: str, tmp: str) -> dict[str, str]:
    patterns = (*_ALLOWED, *inherit)
    inherited = {
        name: value
        for name, value in os.environ.items()
        if any(fnmatchcase(name, pattern) for pattern in patterns)
    }
    return {"PATH": _path_without_virtualenvs(), "HOME": home, "TMPDIR": tmp, **inherited}


def _path_without_virtualenvs() -> str:
    prefixes = [os.environ.get("VIRTUAL_ENV"), sys.prefix if sys.prefix != sys.base_prefix else ""]
    hidden = {os.path.realpath(os.path.join(prefix, "bin")) for prefix in prefixes if prefix}
    kept = [
        folder
        for folder in os.get_exec_path()
        if os.path.isabs(folder) and os.path.realpath(folder) not in hidden
    ]
    return os.pathsep.join(kept) or os.defpath
