from __future__ import annotations

from collections.abc import Iterable

from .._core.arguments import Seconds, StrPath
from .._core.runtime import Runtime
from .._install.environments import Installed, ensure
from .._install.progress import installing
from .._install.sources import Source


async def install(
    rt: Runtime,
    source: StrPath,
    *,
    extras: Iterable[str] = (),
    refresh: bool = False,
    timeout: Seconds | None = 600,
) -> Installed:
    """Give a project's folder, a wheel, an sdist or a requirement an environment in the sandbox.

    It is built on the harness, once, so the sandbox needs no network. `refresh` resolves the
    dependencies anew, unless a lock file pins them. Raises InstallFailed, or ConfigError.
    """
    parsed = Source.parse(source, extras)
    async with installing(parsed.label, timeout):
        return await ensure(rt, await parsed.spec(), refresh)


async def installed(rt: Runtime, source: StrPath | Installed) -> Installed:
    return source if isinstance(source, Installed) else await install(rt, source)
