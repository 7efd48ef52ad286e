"""The subprocess backend's options, its runtime, and the variables that commands inherit."""

from __future__ import annotations

import json
import os
import pwd
import sys
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Annotated, ClassVar

from pydantic import Field

from .. import (
    Capability,
    ChannelRuntime,
    Connection,
    ConnectRequest,
    GuestExit,
    ProcessLink,
    owner_labels,
)
from ..errors import StartFailed
from ..options import Listed, Lowered, Roles, RuntimeConfig, Text, Ulimits
from . import _supervisor
from ._scratch import Scratch, SubprocessProvider

_ALLOWED = ("LANG", "LANGUAGE", "LC_*", "LOGNAME", "TERM", "TZ", "USER")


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
