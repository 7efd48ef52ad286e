"""Inspect's hooks, and its calls on one sandbox or service."""

from __future__ import annotations

import asyncio
import errno
import shlex
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from rich.console import Console

import anyruntime as ar

from ..._core.events import log
from ..._core.tasks import gather_all, on_failure
from .._paths import literal
from ._config import (
    LABEL,
    PROFILE_VARIABLE,
    READABLE_VARIABLE,
    TRUST_VARIABLE,
    default_spec,
    runtime_for,
)

# Inspect hands what `task_init` binds to that config's samples and to its `task_cleanup`.
_running: ContextVar[set[ar.Runtime]] = ContextVar("running")
_ADVICE = {
    "trust": f"Remove these, or set {TRUST_VARIABLE}=1 if you would run it as root yourself.",
    "readable": f"To let it only read a folder, name that in {READABLE_VARIABLE}.",
}


@sandboxenv(name="anyruntime")
class AnyruntimeSandbox(SandboxEnvironment):
    """`runtime` is this sandbox or service, for what Inspect has no call for."""

    def __init__(self, runtime: ar.Runtime, whole: ar.Runtime) -> None:
        super().__init__()
        self.runtime, self._whole = runtime, whole

    @classmethod
    def config_files(cls) -> list[str]:
        compose = ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml"]
        return [*compose, "Dockerfile"]

    @classmethod
    async def task_init(cls, task_name: str, config: object) -> None:
        """A bad config fails here once, rather than in every sample."""
        with tempfile.TemporaryDirectory() as scratch:
            runtime_for(task_name, config, {}, Path(scratch))
        _running.set(_running.get(set()))

    @classmethod
    async def sample_init(
        cls, task_name: str, config: object, metadata: Mapping[str, object]
    ) -> dict[str, AnyruntimeSandbox]:
        with tempfile.TemporaryDirectory() as scratch, with_inspect_settings():
            whole = await runtime_for(task_name, config, metadata, Path(scratch)).start()
        async with on_failure(whole._stop_or_warn):
            parts = await _running_parts(whole)
        _running.get(set()).add(whole)
        return {name: cls(part, whole) for name, part in parts.items()}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: object,
        environments: Mapping[str, AnyruntimeSandbox],
        interrupted: bool,
    ) -> None:
        whole = next(iter(environments.values()))._whole
        _running.get(set()).discard(whole)
        await whole._stop_or_warn()

    @classmethod
    async def task_cleanup(cls, task_name: str, config: object, cleanup: bool) -> None:
        running = _running.get(set())
        left = [*running]
        running.clear()
        if left and not cleanup:
            log.warning(
                "A sandbox cannot outlive its eval, so the %d kept until now are being removed. "
                "To keep one's files, take a snapshot or download them in the task.",
                len(left),
            )
        await asyncio.gather(*(sandbox._stop_or_warn() for sandbox in left))

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        await clean_up(id)

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        with as_inspect_errors():
            result = await self.runtime.run(
                cmd,
                input=input,
                cwd=literal(cwd) if cwd else None,
                env=env,
                user=user or None,
                timeout=timeout or None,  # As on Inspect's own provider, 0 is no limit.
                max_output=2 * limit,  # Half of that is the tail, which is all that Inspect wants.
            )
        if result.exit_code == 126 and result.stderr == f"{cmd[0]}: Permission denied\n":
            raise PermissionError(errno.EACCES, "Permission denied", cmd[0])
        stdout, stderr = (
            stream[-limit:].decode(errors="replace")
            for stream in (result.stdout_bytes, result.stderr_bytes)
        )
        return ExecResult(result.ok, result.exit_code, stdout, stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        data = contents.encode() if isinstance(contents, str) else contents
        with as_inspect_errors():
            await self.runtime.write_bytes(literal(file or "."), data, user=user)

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        with as_inspect_errors():
            data = await self.runtime.read_bytes(literal(file or "."), user=user, max_bytes=limit)
        return data.decode() if text else data

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        runtime, config = self.runtime, self._whole.config
        if not isinstance(config, ar.DockerConfig):
            raise NotImplementedError(f"The {config.type} backend has no command for logging in.")
        words = ["docker"]
        if isinstance(config, ar.PodmanConfig):
            words = ["podman", *(["--url", config.podman_host] if config.podman_host else [])]
        words += ["--host", config.docker_host] if config.docker_host else []
        words += ["--context", config.docker_context] if config.docker_context else []
        words += ["exec", "-it", "--workdir", runtime.workdir]
        words += ["--user", user] if user else []
        command = shlex.join([*words, runtime.id, "bash", "-l"])
        return SandboxConnection(type="anyruntime", command=command, container=runtime.id)

    def default_polling_interval(self) -> float:
        return 2 if self._whole.billed else 0.2


async def _running_parts(whole: ar.Runtime) -> dict[str, ar.Runtime]:
    """The default comes first. A service that has done its work and exited is no sandbox."""
    if not (compose := whole.config.compose):
        return {"default": whole}
    services = whole.services
    main = compose.main or next(name for name in services if services[name].id == whole.id)
    others = {name: part for name, part in services.items() if name != main and await part.alive()}
    return {main: services[main], **others}


async def clean_up(chosen: str | None) -> None:
    """Without an id, sandboxes that an eval may still be using are only listed."""
    spec, say = default_spec(), Console(highlight=False).out
    found = [sandbox for sandbox in await ar.list_sandboxes(spec) if LABEL in sandbox.labels]
    if chosen is None:
        doomed = [sandbox for sandbox in found if sandbox.owner_state == "dead"]
        for kept in (sandbox for sandbox in found if sandbox not in doomed):
            say(f"Kept {kept.name}: its eval may be running. Pass this name to remove it.")
    else:
        doomed = [sandbox for sandbox in found if chosen in (sandbox.name, sandbox.id)]
        if not doomed:
            raise ar.ConfigError(
                f"No sandbox of Inspect's on {spec} is named {chosen!r}. Leave the name out to "
                f"list them, or set {PROFILE_VARIABLE} to look on another backend."
            )

    async def remove(sandbox: ar.SandboxInfo) -> None:
        await ar.remove_sandbox(spec, sandbox)
        say(f"Removed {sandbox.name}.")

    await gather_all(map(remove, doomed))  # One that is stuck must not shield the rest.
    if not found:
        say("Inspect has no sandboxes here.")


@contextmanager
def with_inspect_settings() -> Iterator[None]:
    """Make a refusal advise the variables through which Inspect's user sets `Compose`."""
    try:
        yield
    except ar.Unsupported as error:
        if error.allowed_by:
            advice = " ".join(_ADVICE[argument] for argument in error.allowed_by)
            error.args = (f"{error.problem}\n{advice}",)
        raise


@contextmanager
def as_inspect_errors() -> Iterator[None]:
    """Translate our errors. The OSError types mean the same to Inspect, so they pass through."""
    try:
        yield
    except ar.CommandTimeout as error:
        output = error.result.text()
        raise SandboxTimeoutError(str(error), output or None, reason="command") from error
    except ar.FileTooLarge as error:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR
        raise OutputLimitExceededError(limit, None) from error
    except (ar.UnknownUser, ar.Unsupported) as error:  # A user is all that these calls can lack.
        raise SandboxUserUnsupportedError(str(error)) from error
    except ar.ConfigError as error:
        if error.has_nul_byte:  # By these words Inspect knows to let the model try again.
            raise ValueError(f"embedded null byte: {error}") from error
        raise
    except ar.SandboxError as error:
        raise SandboxUnavailableError(str(error)) from error
