"""Finding our sandboxes and snapshots, connecting to one, and removing what nobody owns."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from .arguments import check_type
from .capabilities import Capability, parse_capabilities
from .errors import ConfigError, SandboxGone, printable
from .factory import Spec, backend_class, create, resolve_config
from .owner import SandboxInfo
from .provider import Provider
from .runtime import Runtime
from .snapshots import Snapshot
from .usage import Usage

if TYPE_CHECKING:
    from .config import RuntimeConfig

SHORT_ID = 12


class _HookProvider(Provider):
    """Asks an unstarted runtime, for a class whose hooks or constructor may have the answer."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime.config)
        self._runtime = runtime

    async def list_sandboxes(self) -> list[SandboxInfo]:
        return await self._runtime._list()

    async def still_lingers(self, sandbox: SandboxInfo) -> bool:
        return await self._runtime._own_provider.still_lingers(sandbox)

    async def remove_sandbox(self, sandbox: SandboxInfo) -> None:
        await self._runtime._remove(sandbox)

    async def _usage_of(self, sandbox: SandboxInfo) -> Usage:
        return await self._runtime._own_provider._usage_of(sandbox)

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


def named(listed: Iterable[SandboxInfo], name_or_id: str) -> SandboxInfo | None:
    """Find a sandbox by its name, or by its id, whole or as short as `runtime ls` shows it."""
    check_type(name_or_id, str, "name_or_id", "Pass a sandbox's `name` or `id`.")
    wanted = name_or_id.strip().lower()
    if not wanted:
        raise ConfigError("The sandbox's name is empty. See `runtime ls`.")
    for found in listed:
        short_id = found.id[:SHORT_ID] if found.id != found.name else found.id
        if wanted in (found.name.lower(), found.id.lower(), short_id.lower()):
            return found
    return None


def no_such_sandbox(name_or_id: str, backends: str) -> SandboxGone:
    return SandboxGone(
        f"No sandbox {printable(name_or_id, 100)!r} is running on {backends}. It may have ended: "
        "see `runtime ls`."
    )


async def connect(
    spec: Spec, name_or_id: str, *, require: Iterable[str] = (), **options: Any
) -> Runtime:
    """Return a started Runtime on a running sandbox, with its workdir, user, `env` and policy.

    It becomes the owner of a sandbox that has none. Beside a living owner it is a visitor, whose
    `stop()` only leaves. Of `spec` and `options`, only the timeouts and the way to reach the
    backend count. Raises SandboxGone if no such sandbox runs.
    """
    required, runtime = parse_capabilities(require), _unconnected(resolve_config(spec, options))
    runtime._required = required
    await _start_on(runtime, named(await runtime._twin._list(), name_or_id), name_or_id)
    runtime._defaults, runtime._was_returned = runtime._twin._defaults, True
    return runtime


async def observe(spec: Spec, sandbox: SandboxInfo) -> Runtime:
    """Return an observer: a visitor that is good only for `usage()`, and that changes nothing.

    It never becomes the owner, and does not read the sandbox's config. Its `stop()` waits for no
    answer. Raises Unsupported if this sandbox can never be observed.
    """
    runtime = _unconnected(resolve_config(spec, {}))
    vars(runtime)["_only_observes"] = True
    await _start_on(runtime, sandbox, sandbox.name)
    return runtime


def _unconnected(given: RuntimeConfig) -> Runtime:
    access = {k: v for k, v in given._given().items() if k in given._options_for("access")}
    runtime = create(type(given)(**access))
    runtime._require(Capability.RECONNECT, "connect()")
    return runtime


async def _start_on(runtime: Runtime, found: SandboxInfo | None, name_or_id: str) -> None:
    if not (found and found.is_running):
        raise no_such_sandbox(name_or_id, runtime.config.type)
    runtime.name, runtime.id, runtime._connects_to = found.name, found.id, found
    await runtime.start()


async def usage_of(spec: Spec, sandbox: SandboxInfo) -> Usage:
    """Ask the backend what a sandbox uses, as far as that shows from outside."""
    return await _provider(spec, {})._usage_of(sandbox)


async def remove_sandbox(spec: Spec, sandbox: SandboxInfo, **options: Any) -> None:
    """Remove one that `list_sandboxes` found. If its owner lives, the owner's calls fail."""
    check_type(sandbox, SandboxInfo, "sandbox", "Pass one from list_sandboxes().")
    await _provider(spec, options).remove_sandbox(sandbox)


async def gc(spec: Spec, *, dry_run: bool = False, **options: Any) -> list[SandboxInfo]:
    """Remove and return the sandboxes whose owner is known to be dead.

    Snapshots are kept, and so is a sandbox that lingers.
    """
    provider = _provider(spec, options)
    listed = await provider.list_sandboxes()
    of_the_dead = (found for found in listed if found.owner_state == "dead")
    orphans = [found for found in of_the_dead if not await provider.still_lingers(found)]
    failure = None
    for sandbox in [] if dry_run else orphans:
        try:
            await provider.remove_sandbox(sandbox)
        except Exception as error:  # One that is stuck must not shield the rest.
            failure = failure or error
    if failure:
        raise failure
    return orphans
