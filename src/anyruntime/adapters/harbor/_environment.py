"""Harbor's BaseEnvironment over one Runtime."""

from __future__ import annotations

import os
import posixpath
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

from harbor.constants import MAIN_SERVICE_NAME
from harbor.environments import definition
from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import (
    EnvironmentCapabilities,
    EnvironmentResourceCapabilities,
)
from harbor.environments.docker import (
    COMPOSE_BUILD_PATH,
    COMPOSE_PREBUILT_PATH,
    write_env_compose_file,
)
from harbor.environments.docker.compose_env import ComposeInfraEnvVars, legacy_log_mount_env_vars
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy
from harbor.models.trial.config import ResourceMode
from harbor.utils.logger import logger
from pydantic import ConfigDict, Field

import anyruntime as ar

from ..._core.errors import cannot_honour
from .._limits import without_unenforceable
from .._paths import literal
from ._commands import execute

_KEEP_ALIVE = ("sh", "-c", "sleep infinity")
_NOT_FOUND = 127
_FROM_THE_TASK = ("dockerfile", "compose", "snapshot", "network")
# A profile may have these. Harbor takes `mounts` for an argument of its own.
_NOT_AS_KWARGS = {"image": "Set docker_image in task.toml", "mounts": "Use Harbor's --mounts"}
_TO_CHOOSE = "Pass --cpus and --memory as `limit` to be refused instead, or as `ignore` for quiet."


class Options(EnvironmentOptions):
    """Any other key is an option of the backend, such as `guest_image` or `lifetime`."""

    model_config = ConfigDict(extra="allow")

    backend: str = Field(default="docker", description="A backend's name, or a profile's path.")
    trust: bool = Field(
        default=False, description="Let Compose files reach the host and read its variables."
    )
    readable: str | list[str] = Field(
        default_factory=list, description="Further folders that Compose files may read."
    )


def _chosen_backend(options: Options) -> ar.Runtime:
    """Read Harbor's `--ek` options into an unstarted runtime, before a task adds its own."""
    for key in options.model_extra.keys() & _NOT_AS_KWARGS:
        raise ar.ConfigError(f"--ek cannot set {key!r}. {_NOT_AS_KWARGS[key]}.")
    runtime = ar.create(options.backend, **options.model_extra)
    config = runtime.config
    if ar.Capability.TASK_IMAGES not in runtime.capabilities:
        raise ar.ConfigError(
            f"Harbor cannot run on the {config.type} backend, which has no task_images: Harbor "
            "writes to /logs, /tests and /solution as root, and those would be this machine's. "
            "Pass --ek backend=docker, or another backend that starts from an image."
        )
    for key in _FROM_THE_TASK:
        if getattr(config, key, None) not in (None, "open"):
            raise ar.ConfigError(
                f"Under Harbor, the task decides {key!r}. Remove it from --ek or the profile."
            )
    return runtime


class Environment(BaseEnvironment):
    """A Harbor environment on any backend that has `task_images`."""

    options_model = Options
    _runtime: ar.Runtime | None = None

    @staticmethod
    def type() -> str:
        return "anyruntime"

    @classmethod
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        _chosen_backend(cls.parse_options(kwargs))

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(
            cpu_limit=True, memory_limit=True, fractional_cpus=True
        )

    @cached_property
    def capabilities(self) -> EnvironmentCapabilities:
        flags = self._backend.capabilities
        policies = ar.Capability.NETWORK_POLICY in flags
        # Our own proxy is known to take IPv6 rules. Prime refuses them.
        ipv6 = policies and self._is_local
        on_bubblewrap = isinstance(self._backend.config, ar.BubblewrapConfig)
        return EnvironmentCapabilities(
            gpus=ar.Capability.RESOURCE_LIMITS in flags and not on_bubblewrap,
            docker_compose=ar.Capability.COMPOSE in flags,
            disable_internet=policies,
            dynamic_network_policy=policies,
            network_allowlist=policies,
            network_allowlist_hostnames=policies,
            network_allowlist_wildcard_hostnames=policies,
            network_allowlist_ipv4_addresses=policies,
            network_allowlist_ipv4_cidrs=policies,
            network_allowlist_ipv6_addresses=ipv6,
            network_allowlist_ipv6_cidrs=ipv6,
        )

    @cached_property
    def _backend(self) -> ar.Runtime:
        return _chosen_backend(self.options)

    @property
    def _is_local(self) -> bool:
        return isinstance(self._backend.config, ar.DockerConfig | ar.BubblewrapConfig)

    def _takes(self, option: str) -> bool:
        return option in type(self._backend.config).model_fields

    @property
    def _compose_files(self) -> list[Path]:
        own = self.environment_dir / definition.COMPOSE_FILE_NAME
        return [*([own] if own.exists() else []), *self.extra_docker_compose_paths]

    @property
    def _uses_compose(self) -> bool:
        return bool(self._compose_files)

    def _validate_definition(self) -> None:
        definition.require_agent_environment_definition(
            self.environment_dir,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )

    # Lifecycle.

    async def start(self, force_build: bool) -> None:
        await self.stop(delete=True)  # Harbor may start an environment again.
        with tempfile.TemporaryDirectory(prefix="anyruntime-harbor-") as scratch:
            options = {**self._settings(), **self._source(force_build, Path(scratch))}
            self._runtime = ar.create(self._backend.config, **options)
            try:
                await self._runtime.start()
            except ar.Unsupported as error:
                if error.allowed_by:
                    advice = "In Harbor, those are --ek trust=true and --ek readable=FOLDER."
                    raise ar.Unsupported(f"{error} {advice}") from None
                raise
        made = await self.ensure_dirs(self._mount_targets(writable_only=True))
        if made and made.return_code == _NOT_FOUND:
            raise ar.StartFailed(
                f"The image of {self.environment_name} lacks bash, mkdir or chmod, which Harbor "
                "needs. Install them in it."
            )
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        if self._runtime:
            await self._runtime._stop_or_warn()

    async def stop_service(self, service: str) -> None:
        await self._sandbox.service(service).stop()

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        await self._sandbox.set_network(_policy(network_policy))

    def _settings(self) -> dict[str, Any]:
        config = self._backend.config
        from_task = {
            "name": self.session_id,
            "workdir": self.task_env_config.workdir,
            **self._limits(),
            # Few engines can limit a disk, and Harbor's own Docker provider does not try.
            "disk_gb": None if self._is_local else _gigabytes(self._effective_storage_mb),
            "gpu": self._effective_gpus,
            "fallback_workdir": self._takes("fallback_workdir") and "/",
        }
        return {
            **{k: v for k, v in from_task.items() if v and k not in config.model_fields_set},
            "env": {**config.env, **self._startup_env()},
            "mounts": [*config.mounts, *map(_mount, self._host_mounts)],
            "network": _policy(self.network_policy),
        }

    def _limits(self) -> dict[str, Any]:
        """Under Harbor's `auto`, a provider applies what it can. Any other mode is a demand."""
        modes = {"cpus": self._resource_mode("cpu"), "memory_gb": self._resource_mode("memory")}
        asked = {"cpus": self._effective_cpus, "memory_gb": _gigabytes(self._effective_memory_mb)}
        optional = {key: asked.pop(key) for key, mode in modes.items() if mode == ResourceMode.AUTO}
        return {**asked, **without_unenforceable(self._backend, optional, logger, _TO_CHOOSE)}

    def _source(self, force_build: bool, scratch: Path) -> dict[str, Any]:
        image = self.task_env_config.docker_image
        if not definition.should_use_prebuilt_docker_image(
            self.environment_dir, docker_image=image, force_build=force_build
        ):
            image = None
        # A backend that builds nothing itself may still build through Compose.
        if self._uses_compose or not (image or self._takes("dockerfile")):
            if ar.Capability.COMPOSE not in type(self._backend).capabilities:
                raise self._needs_an_image()
            return {"image": None, "compose": self._project(image, scratch)}
        source: dict[str, Any] = {"image": image}
        if not image:
            source["dockerfile"] = self.environment_dir / definition.DOCKERFILE_NAME
        if self._takes("command") and "command" not in self._backend.config.model_fields_set:
            source["command"] = _KEEP_ALIVE
        return source

    def _needs_an_image(self) -> ar.Unsupported:
        backend, task = self._backend.config.type, self.environment_name
        advice = "Run it with --ek backend=docker"
        if self._uses_compose:
            return cannot_honour(backend, "compose", advice, f"{task} has a Compose file")
        advice += (
            ". Or build the image elsewhere, name it as docker_image in task.toml, and leave out "
            "--force-build"
        )
        cause = f"it builds no images, and {task} needs its Dockerfile built"
        return cannot_honour(backend, "dockerfile", advice, cause)

    def _project(self, image: str | None, scratch: Path) -> ar.Compose:
        env, memory_mb = self._startup_env(), self._effective_memory_mb
        folder = self.environment_dir
        folder = (folder if folder.is_dir() else self._compose_files[0].parent).resolve()
        harbors = ComposeInfraEnvVars(
            main_image_name=f"hb__{self.environment_id}",
            context_dir=str(folder),
            prebuilt_image_name=image,
            cpus=self._effective_cpus,
            memory=f"{memory_mb}M" if memory_mb else None,
        )
        return ar.Compose(
            files=[
                COMPOSE_PREBUILT_PATH if image else COMPOSE_BUILD_PATH,
                *(file.parent.resolve() / file.name for file in self._compose_files),
                # Names alone, which Compose fills in from the variables: no value reaches a disk.
                write_env_compose_file(scratch / "environment.json", dict.fromkeys(env)),
            ],
            directory=folder,
            main=MAIN_SERVICE_NAME,
            trust=self.options.trust,
            readable=self.options.readable,
            variables={
                **(os.environ if self.options.trust else {}),
                **env,
                **harbors.to_env_dict(),
                **legacy_log_mount_env_vars(self._host_mounts, host_value="source"),
            },
        )

    @property
    def _sandbox(self) -> ar.Runtime:
        if self._runtime is None:
            raise ar.SandboxError(f"{self.session_id} has not been started. Call start() first.")
        return self._runtime

    def _service(self, name: str | None) -> ar.Runtime:
        if name is None or name == MAIN_SERVICE_NAME:
            return self._sandbox
        return self._sandbox.service(name)

    # Commands.

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        view = self._sandbox.bind(
            cwd=literal(cwd) if cwd else None,
            env=self._merge_env(env),
            user=self._resolve_user(user),
        )
        return await execute(view, "bash", command, timeout_sec, self._output_callback())

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if self.is_main_service(service):
            return await self.exec(command, cwd, env, timeout_sec, user)
        view = self._service(service).bind(cwd=literal(cwd) if cwd else None, env=env, user=user)
        return await execute(view, "sh", command, timeout_sec, self._output_callback())

    # Files.

    def _as_root(self, service: str | None = None) -> ar.Runtime:
        """Harbor's copies ignore permissions, as `docker cp` does."""
        runtime = self._service(service)
        can_switch = ar.Capability.USER_SWITCHING in runtime.capabilities
        return runtime.bind(user=0) if can_switch else runtime

    async def is_dir(self, path: str, user: str | int | None = None) -> bool:
        return await _kind(self._sandbox, path, self._resolve_user(user)) == "dir"

    async def is_file(self, path: str, user: str | int | None = None) -> bool:
        return await _kind(self._sandbox, path, self._resolve_user(user)) == "file"

    async def service_is_dir(
        self, path: str, *, service: str | None = None, user: str | int | None = None
    ) -> bool:
        if self.is_main_service(service):
            return await self.is_dir(path, user)
        return await _kind(self._service(service), path, user) == "dir"

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        target_path = literal(target_path)
        inside = posixpath.join(target_path, Path(source_path).name)
        try:
            await self._as_root().upload(
                source_path, inside if target_path.endswith("/") else target_path
            )
        except IsADirectoryError:
            await self._as_root().upload(source_path, inside)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._as_root().upload(source_dir, literal(target_dir))

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.service_download_file(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.service_download_dir(source_dir, target_dir)

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        await self._as_root(service).download(literal(source_path), target_path)

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        await self._as_root(service).download(literal(source_dir), target_dir)


async def _kind(runtime: ar.Runtime, path: str, user: str | int | None) -> str | None:
    """Harbor asks `test`, which follows links and says no where it cannot look."""
    if not path:
        return None
    try:
        return (await runtime.stat(literal(path), user=user, follow_symlinks=True)).kind
    except OSError:
        return None
    except ar.Unsupported:  # With no guest, `stat` takes a program that the image may lack.
        script = '[ -d "$1" ] && echo dir || { [ -f "$1" ] && echo file; }'
        return (await runtime.run(["sh", "-c", script, "sh", path], user=user)).stdout.strip()


def _gigabytes(megabytes: int | None) -> float | None:
    return megabytes / 1024 if megabytes else None


def _policy(policy: NetworkPolicy) -> str | ar.Network:
    if policy.network_mode == NetworkMode.ALLOWLIST:
        return ar.Network(allow=policy.allowed_hosts)
    return "open" if policy.network_mode == NetworkMode.PUBLIC else "none"


def _mount(mount: dict[str, Any]) -> ar.Mount:
    if mount["type"] != "bind":
        raise ar.Unsupported(
            f"The mount at {mount['target']} is of type {mount['type']!r}. Use a bind, or declare "
            "it in the task's Compose file."
        )
    return ar.Mount(
        source=mount["source"], target=mount["target"], read_only=mount.get("read_only", False)
    )
