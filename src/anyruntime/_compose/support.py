"""Give a backend the capability `compose`."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast

from .._core.capabilities import Capability
from .._core.config import RuntimeConfig
from .._core.errors import SandboxError
from .._core.runtime import Runtime
from .program import find_compose

if TYPE_CHECKING:
    from .project import Project

Hook = TypeVar("Hook", bound=Callable[..., Awaitable[object]])


def _forwarded(hook: Hook) -> Hook:
    @functools.wraps(hook, updated=())  # The copy must not be marked as abstract.
    async def forward(self: ComposeSupport, /, *args: Any, **kwargs: Any) -> object:
        target = self._compose_main or super(ComposeSupport, self)
        return await getattr(target, hook.__name__)(*args, **kwargs)

    return cast(Hook, forward)


class ComposeSupport(Runtime):
    """Send each call to the project's main service or, with no project, to the next base class."""

    _compose_project: Project | None = None
    _compose_main: Runtime | None = None

    _alive = _forwarded(Runtime._alive)
    _run = _forwarded(Runtime._run)
    _start_job = _forwarded(Runtime._start_job)
    _spawn = _forwarded(Runtime._spawn)
    _read = _forwarded(Runtime._read)
    _write = _forwarded(Runtime._write)
    _upload = _forwarded(Runtime._upload)
    _download = _forwarded(Runtime._download)
    _file_operations = _forwarded(Runtime._file_operations)
    _expose = _forwarded(Runtime._expose)
    _reach_host = _forwarded(Runtime._reach_host)
    _forward_to_url = _forwarded(Runtime._forward_to_url)

    def __init__(self, config: RuntimeConfig) -> None:
        if config.compose:
            self.capabilities -= {Capability.SNAPSHOTS, Capability.RECONNECT}
        super().__init__(config)

    async def _start_compose_project(self, project: Project) -> None:
        self._compose_project = project
        self._compose_main = main = await project.start()
        self.id, self.workdir = main.id, main.workdir
        self.capabilities &= main.capabilities

    async def _stop(self) -> None:
        try:
            if self._compose_project:
                await self._compose_project.stop()
        finally:
            await cast(Runtime, super())._stop()

    async def _check_tools(self, capability: Capability) -> None:
        await super()._check_tools(capability)
        if capability is Capability.COMPOSE and capability in type(self).capabilities:
            await find_compose()

    def _services(self) -> Mapping[str, Runtime]:
        if not self.config.compose:
            return {}
        if not (self._compose_project and self._compose_main):
            raise SandboxError(f"Sandbox {self.name} has not started, so it has no services yet.")
        return self._compose_project.services

    def _image_in_use(self) -> str | None:
        project = self._compose_project
        return project.testbed.image.name if project else super()._image_in_use()

    def _is_default_user(self, user: str) -> bool:
        return (self._compose_main or cast(Runtime, super()))._is_default_user(user)
