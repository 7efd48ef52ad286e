"""Finding our sandboxes and snapshots, and removing sandboxes that nobody owns."""

from __future__ import annotations

from typing import Any

from .arguments import check_type
from .factory import Spec, backend_class, create, resolve_config
from .owner import SandboxInfo
from .provider import Provider
from .runtime import Runtime
from .snapshots import Snapshot


class _HookProvider(Provider):
    """Asks an unstarted runtime, for a class whose hooks or constructor may have the answer."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime.config)
        self._runtime = runtime

    async def list_sandboxes(self) -> list[SandboxInfo]:
        return await self._runtime._list()

    async def remove_sandbox(self, sandbox: SandboxInfo) -> None:
        await self._runtime._remove(sandbox)

    async def list_snapshots(self) -> list[Snapshot]:
        return await self._runtime._list_snapshots()


def _provider(spec: Spec, options: dict[str, Any]) -> Provider:
    required = options.pop("require", ())
    config = resolve_config(spec, options)
    runtime_class = backend_class(config.type)
    own, hooks = vars(runtime_class), ("_list", "_remove", "_list_snapshots", "_remove_snapshot")
    if "provider_class" in own and own.keys().isdisjoint(hooks) and not required:
        return runtime_class.provider_class(config)
    return _HookProvider(create(config, require=required))


async def list_sandboxes(spec: Spec, **options: Any) -> list[SandboxInfo]:
    """Every anyruntime sandbox on a backend, oldest first."""
    return sorted(await _provider(spec, options).list_sandboxes(), key=lambda found: found.created)


async def list_snapshots(spec: Spec, **options: Any) -> list[Snapshot]:
    """Every anyruntime snapshot on a backend, oldest first."""
    return sorted(await _provider(spec, options).list_snapshots(), key=lambda found: found.created)


async def remove_sandbox(spec: Spec, sandbox: SandboxInfo, **options: Any) -> None:
    """Remove one that `list_sandboxes` found. If its owner lives, the owner's calls fail."""
    check_type(sandbox, SandboxInfo, "sandbox", "Pass one from list_sandboxes().")
    await _provider(spec, options).remove_sandbox(sandbox)


async def gc(spec: Spec, *, dry_run: bool = False, **options: Any) -> list[SandboxInfo]:
    """Remove and return the sandboxes whose owner is known to be dead. Snapshots are kept."""
    provider = _provider(spec, options)
    orphans = [found for found in await provider.list_sandboxes() if found.owner_state == "dead"]
    failure = None
    for sandbox in [] if dry_run else orphans:
        try:
            await provider.remove_sandbox(sandbox)
        except Exception as error:  # One that is stuck must not shield the rest.
            failure = failure or error
    if failure:
        raise failure
    return orphans
