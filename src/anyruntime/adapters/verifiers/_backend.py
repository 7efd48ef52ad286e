"""verifiers' RuntimeBackend over any of our backends, and the keys of its runtime table."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any, ClassVar, Self

from pydantic import Field, field_validator, model_validator
from verifiers.v1.errors import SandboxError
from verifiers.v1.runtimes import (
    CustomRuntimeConfig,
    CustomRuntimeInfo,
    NetworkPolicyConfig,
    ProgramResult,
    Runtime,
    RuntimeBackend,
    RuntimeProcess,
)

import anyruntime as ar

from ..._core.events import log
from ..._core.tasks import start_task
from .._limits import without_unenforceable
from .._paths import literal
from ._network import HostRoutes, egress_policy

_verifiers_log = logging.getLogger("verifiers.v1.runtimes.anyruntime")
_IMAGE_SOURCES = ("image", "dockerfile", "snapshot", "compose")
_TO_INSIST = "To be refused instead, set `cpus` or `memory_gb` in `options`."
_IN_BACKGROUND = 'exec > "$1" 2>&1; shift; "$@" &'


class Config(CustomRuntimeConfig):
    """These are the keys for a backend that runs no images."""

    profile: str | None = None
    """The path of an anyruntime profile."""
    options: dict[str, Any] = Field(default_factory=dict)
    """anyruntime's own options, laid over the profile's."""
    max_output: int = Field(100 * 1024 * 1024, gt=0)
    """How many bytes of a command's stdout, and of its stderr, are kept."""

    @field_validator("options")
    @classmethod
    def _no_secrets(cls, options: dict[str, Any]) -> dict[str, Any]:
        for key in sorted({"api_key", "env"} & options.keys()):
            # It is not a ValueError, as pydantic would quote the values with it.
            raise TypeError(f"verifiers saves and uploads its config. Put `{key}` in a profile.")
        return options


class ContainerConfig(Config, NetworkPolicyConfig):
    """verifiers fills in a task's needs by these names. What stays None is left to the profile."""

    image: str | None = None
    workdir: str | None = None
    cpu: float | None = None
    memory: float | None = None
    disk: float | None = None
    gpu: str | None = None

    @model_validator(mode="after")
    def _enforceable(self) -> Self:
        egress_policy(self, [])
        return self


class Backend(RuntimeBackend):
    """Subclass it with `backend="name"`. The flags follow from that backend's capabilities."""

    backend: ClassVar[str]
    # With this flag verifiers would not pass the files on, but install Docker in the sandbox.
    SUPPORTS_COMPOSE = False

    def __init_subclass__(cls, backend: str | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if backend is None:
            return
        has = ar.backend_class(backend).capabilities
        cls.backend = backend
        cls.SUPPORTS_TASK_IMAGES = ar.Capability.TASK_IMAGES in has
        cls.SUPPORTS_USER_SWITCHING = ar.Capability.USER_SWITCHING in has
        cls.SUPPORTS_PORT_EXPOSURE = ar.Capability.PORT_EXPOSURE in has
        # It means "needs no public tunnel", wherever the sandbox is.
        cls.is_local = ar.Capability.HOST_ACCESS in has
        if "config_class" not in vars(cls):
            cls.config_class = ContainerConfig if cls.SUPPORTS_TASK_IMAGES else Config

    def __init__(self, config: Config, name: str | None = None) -> None:
        super().__init__(name)
        self.config = config
        self.info = CustomRuntimeInfo(**config.model_dump())
        self._started: tuple[ar.Runtime, HostRoutes] | None = None
        self._exposed: dict[int, str] = {}
        self._proxy_variables: dict[str, str] = {}

    def default_options(self) -> dict[str, Any]:
        """Return verifiers' own defaults, for what neither the task nor the user chooses."""
        if not isinstance(self.config, ContainerConfig):
            return {}
        return {"image": "python:3.11-slim", "workdir": "/app"}

    def task_options(self) -> dict[str, Any]:
        """Return what the task and verifiers' own keys ask for. None asks for nothing."""
        config = self.config
        if not isinstance(config, ContainerConfig):
            return {}
        return {
            "image": config.image,
            "workdir": config.workdir,
            "cpus": config.cpu,
            "memory_gb": config.memory,
            "disk_gb": config.disk,
            "gpu": config.gpu,
        }

    def _create(self) -> ar.Runtime:
        backend = ar.create(self.config.profile or self.backend, **self.config.options)
        own = backend.config
        if own.type != self.backend:
            raise ar.ConfigError(
                f"The profile is for {own.type}, and `import_path` for {self.backend}. Change one."
            )
        if own.network != "open":
            raise ar.ConfigError("verifiers sets the network. Use its `allow` or `block` instead.")
        chosen = own.model_fields_set
        if chosen.intersection(_IMAGE_SOURCES):
            chosen = chosen | {"image"}
        defaults = {"name": self.name, **self.default_options()}
        options = {key: value for key, value in defaults.items() if key not in chosen}
        # verifiers only warns of a resource that a runtime does not support.
        asked = without_unenforceable(backend, self.task_options(), _verifiers_log, _TO_INSIST)
        options |= {key: value for key, value in asked.items() if value is not None}
        policy = egress_policy(self.config, []) if self.network_restricted else "open"
        if isinstance(policy, ar.Network):  # So a rule is refused before anything is provisioned.
            options["network"] = policy
        return ar.create(own, env={**own.env, **self.env}, **options)

    async def start(self) -> None:
        with _as_sandbox_error("start"):
            sandbox = self._create()
            self._started = sandbox, HostRoutes(sandbox)
            await sandbox.start()
            self.info.id = sandbox.id
            if sandbox.network_policy != "open":
                self._proxy_variables = await _proxy_variables(sandbox)
                await sandbox.set_network("open")
        if isinstance(self.config, ContainerConfig):  # Graders copy these to their own sandbox.
            actual = {"image": sandbox.config.image, "workdir": sandbox.workdir}
            self.config = self.config.model_copy(update=actual)
            self.info.image, self.info.workdir = actual.values()

    async def teardown(self) -> None:
        if self._started:
            with _as_sandbox_error("stop"):
                await self._started[0]._stop_or_warn()

    def cleanup(self) -> None:
        """Stop the sandbox without `await`. If that fails, it goes when the process ends."""
        if not self._started:
            return
        sandbox, routes = self._started
        try:
            _stop_blocking(routes.loop, sandbox)
        except (ar.SandboxError, RuntimeError) as error:
            log.warning("Sandbox %s is left until this process ends. %s", sandbox.name, error)

    def _require_started(self) -> tuple[ar.Runtime, HostRoutes]:
        if not self._started:
            raise SandboxError(f"The runtime {self.name!r} has not started. Await start() first.")
        return self._started

    @asynccontextmanager
    async def _sandbox(self, action: str) -> AsyncIterator[ar.Runtime]:
        sandbox, routes = self._require_started()
        with _as_sandbox_error(action):
            await routes.ready()
            yield sandbox

    async def run(self, runtime: Runtime, argv: list[str], env: dict[str, str]) -> ProgramResult:
        async with self._sandbox("run") as sandbox:
            result = await sandbox.run(
                argv,
                env=runtime.process_env(env),
                user=runtime.user,
                max_output=self.config.max_output,
            )
        return ProgramResult(result.exit_code, result.stdout, result.stderr)

    async def exec(self, runtime: Runtime, argv: list[str], env: dict[str, str]) -> Process:
        env = {**self._proxy_variables, **runtime.process_env(env)}
        async with self._sandbox("exec") as sandbox:
            process = await sandbox.spawn(argv, env=env, user=runtime.user)
        return Process(process, self._require_started()[1])

    async def run_background(
        self, runtime: Runtime, argv: list[str], env: dict[str, str], log: str
    ) -> None:
        view = runtime.with_env({**self._proxy_variables, **runtime.env})
        result = await self.run(view, ["sh", "-c", _IN_BACKGROUND, "sh", log, *argv], env)
        if result.exit_code:
            raise SandboxError(f"run in the background: {log!r} cannot be written. Choose another.")

    async def read(self, runtime: Runtime, path: str, max_bytes: int | None = None) -> bytes:
        async with self._sandbox(f"read {path!r}") as sandbox:
            read = partial(
                sandbox.read_bytes, literal(path), user=runtime.user, max_bytes=max_bytes
            )
            with suppress(ar.FileTooLarge):  # Only a whole read goes through a backend's `_read`.
                return await read()
            return await read(length=max_bytes)  # verifiers reports the excess itself.

    async def write(self, runtime: Runtime, path: str, data: bytes) -> None:
        async with self._sandbox(f"write {path!r}") as sandbox:
            await sandbox.write_bytes(literal(path), data, user=runtime.user)

    def host_url(self, url: str) -> str:
        return self._require_started()[1].url_for(url) if self.is_local else url

    async def expose(self, port: int) -> str:
        async with self._sandbox(f"expose port {port}") as sandbox:
            if port not in self._exposed:
                self._exposed[port] = (await sandbox.expose(port)).url
        return self._exposed[port]

    async def prepare_execution(
        self, routes: list[str] | None, network: NetworkPolicyConfig | None = None
    ) -> None:
        async with self._sandbox("set the network") as sandbox:
            if self.network_restricted:
                policy = "open" if routes is None else egress_policy(network or self.config, routes)
                await sandbox.set_network(policy)


async def _proxy_variables(sandbox: ar.Runtime) -> dict[str, str]:
    """Read the proxy variables, which a server that starts during set-up will need later."""
    result = await sandbox.shell('echo "$http_proxy"; echo "$no_proxy"', check=True)
    proxy, _, exempt = result.stdout.rstrip("\n").partition("\n")
    lower = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": exempt} if proxy else {}
    return lower | {name.upper(): value for name, value in lower.items()}


def _stop_blocking(loop: asyncio.AbstractEventLoop, sandbox: ar.Runtime) -> None:
    """Stop the sandbox, whatever has become of its loop."""
    try:
        current = asyncio.get_running_loop()
    except RuntimeError:
        current = None
    if loop.is_running():
        stopping = asyncio.run_coroutine_threadsafe(sandbox._stop_or_warn(), loop)
        if current is not loop:  # There, waiting would block the stop itself.
            stopping.result()
    elif loop.is_closed():
        asyncio.run(sandbox._stop_or_warn())
    else:
        loop.run_until_complete(sandbox._stop_or_warn())


@contextmanager
def _as_sandbox_error(action: str) -> Iterator[None]:
    """verifiers blames the task or the harness for any other type of error."""
    try:
        yield
    except BrokenPipeError:  # The command closed its stdin, which is its own doing.
        raise
    except (ar.SandboxError, OSError) as error:
        raise SandboxError(f"{action}: {error}") from error


class Process(RuntimeProcess):
    def __init__(self, process: ar.Process, routes: HostRoutes) -> None:
        self._process, self._routes = process, routes
        self.stdout, self.stderr = _chunks(process.stdout), _chunks(process.stderr)
        # Unlike `returncode`, this tells a poll that the sandbox has died.
        self._exit = start_task(process.wait())

    async def write(self, data: bytes) -> None:
        with _as_sandbox_error("write to a process"):
            await self._routes.ready()  # The data may hold a new `host_url`.
            await self._process.write(data)

    async def wait(self) -> int:
        with _as_sandbox_error("wait for a process"):
            return await asyncio.shield(self._exit)

    async def poll(self) -> int | None:
        await asyncio.sleep(0)  # A loop of polls must let the exit arrive.
        return await self.wait() if self._exit.done() else self._process.returncode

    async def terminate(self) -> None:
        with _as_sandbox_error("terminate a process"), suppress(ar.SandboxGone):
            await self._process.terminate()

    async def kill(self) -> None:
        with _as_sandbox_error("kill a process"), suppress(ar.SandboxGone):
            await self._process.kill()


async def _chunks(stream: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    with _as_sandbox_error("read from a process"):
        async for chunk in stream:
            yield chunk
