"""Get each service its image, and a Python for its guest."""

from __future__ import annotations

import asyncio
import os
import tempfile
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from .._core.errors import ConfigError, SandboxError, StartFailed, ToolMissing
from .._core.events import progress
from .._core.programs import ProgramFailed
from .._core.tasks import gather_or_cancel, shared
from .._engine.build import check_syntax, ensure_bases, ensure_built, tag_for
from .._engine.client import Engine
from .._engine.config import ContainerConfig
from .._engine.images import Image, ensure_image, wanted_platform
from .._engine.sandbox import PythonVolume
from .._engine.trials import Testbed, python_volume_for
from .._images.build_context import read_dockerfile
from .._kit.guest_python import GuestPython
from .plan import Plan, without_unset
from .program import Driver, docker_plugins
from .trust import Table

_OWN_BUILD_KEYS = (
    *("context", "dockerfile", "dockerfile_inline", "args", "target", "platforms"),
    *("labels", "network"),
)

# None stands for the image's own Python. An error is raised only once the service is used.
ServicePython = PythonVolume | SandboxError | None


def _service_contexts(build: Table) -> dict[str, str]:
    """Map each additional context of a build that is another service's image to that service."""
    contexts = build.get("additional_contexts", {}).items()
    return {key: text.partition(":")[2] for key, text in contexts if text.startswith("service:")}


def _build_order(builds: dict[str, Table]) -> TopologicalSorter[str]:
    needs = {name: set(_service_contexts(build).values()) for name, build in builds.items()}
    for name, others in needs.items():
        for other in others - builds.keys():
            raise ConfigError(
                f"services.{name}.build.additional_contexts names the service {other}, which is "
                "not built. Give it a `build`, and turn on its profile."
            )
    order = TopologicalSorter(needs)
    try:
        order.prepare()
    except CycleError as error:
        names = ", ".join(error.args[1][1:])
        raise ConfigError(f"The builds of {names} need one another. Break that circle.") from None
    return order


class ServiceImages:
    def __init__(self, engine: Engine, driver: Driver, plan: Plan, config: ContainerConfig) -> None:
        self._engine, self._driver, self._plan, self._config = engine, driver, plan, config
        self.images: dict[str, Image] = {}
        self.pythons: dict[str, ServicePython] = {}

    async def prepare(self) -> None:
        """A build never takes the tag that the file gives it, which may be another task's."""
        services = self._plan.services
        built = [name for name, service in services.items() if "build" in service]
        order = _build_order({name: services[name]["build"] for name in built})
        while ready := order.get_ready():
            await gather_or_cancel(self._prepare(name, None) for name in ready)
            order.done(*ready)
        by_tag = {services[n]["image"]: self.images[n] for n in built if "image" in services[n]}
        others = [name for name in services if name not in built]
        await gather_or_cancel(self._prepare(n, by_tag.get(services[n]["image"])) for n in others)
        # The file must not be able to name it, or it could mount the volume writable.
        volume_key = os.urandom(16).hex()
        for name, service in services.items():
            service.pop("build", None)
            service.update(image=self.images[name].name, pull_policy="never")
            if self._platform_of(service) and self.images[name].platform:
                service["platform"] = self.images[name].platform
            if isinstance(copy := self.pythons[name], PythonVolume):
                volumes = self._plan.table.setdefault("volumes", {})
                volumes[volume_key] = {"name": copy.name, "external": True}
                mount = {"type": "volume", "source": volume_key, "target": GuestPython.folder}
                options = {"read_only": True, "volume": {"nocopy": True}}
                service.setdefault("volumes", []).append({**mount, **options})

    async def _prepare(self, name: str, image: Image | None) -> None:
        service = self._plan.services[name]
        try:
            if "build" in service:
                image = await self._build(name, service)
            image = self.images[name] = image or await self._find_or_pull(service)
        except StartFailed as error:
            raise StartFailed(f"Service {name}: {error}") from None
        try:
            self.pythons[name] = await python_volume_for(Testbed(self._engine, image, self._config))
        except StartFailed as error:
            self.pythons[name] = failure = StartFailed(f"Service {name}: {error}")
            if name == self._plan.main:
                raise failure from None

    def _config_for(self, service: Table, image: str | None, **options: Any) -> ContainerConfig:
        platform = service.get("platform") or "linux"
        platform = self._config.platform if platform.lower() == "linux" else platform
        return self._config._for_image(image, platform=platform, **options)

    def _platform_of(self, service: Table) -> str | None:
        return wanted_platform(self._config_for(service, None))

    async def _find_or_pull(self, service: Table) -> Image:
        config = self._config_for(service, service["image"])
        if service.get("pull_policy") == "never" or service.get("x-local"):
            config = config.model_copy(update={"pull": "never"})
        return await ensure_image(self._engine, service["image"], config, wanted_platform(config))

    async def _build(self, name: str, service: Table) -> Image:
        """We build what we can ourselves, as we then know when nothing needs building."""
        build = {**service["build"], "args": without_unset(service["build"].get("args", {}))}
        for key, other in _service_contexts(build).items():
            image = f"docker-image://{self.images[other].name}"
            build["additional_contexts"] = {**build["additional_contexts"], key: image}
        if len(platforms := build.get("platforms", ())) == 1:
            service.setdefault("platform", platforms[0])
        if not os.path.isabs(build["context"]):
            return await self._build_with_buildx(name, service, build, ["a remote context"])
        with tempfile.TemporaryDirectory() as folder:
            dockerfile = Path(build["context"], build.get("dockerfile", "Dockerfile"))
            if "dockerfile_inline" in build:
                dockerfile = Path(folder, "Dockerfile")
                dockerfile.write_text(build["dockerfile_inline"], encoding="utf-8")
            config = self._config_for(
                service,
                None,
                dockerfile=dockerfile,
                build_context=Path(build["context"]),
                build_args=build["args"],
                build_target=build.get("target"),
            )
            needing = [k for k in build if k not in _OWN_BUILD_KEYS and not k.startswith("x-")]
            if config.platform not in platforms and len(platforms) > 1:
                needing.append("several platforms")  # Compose chooses among them, or refuses.
            if not needing:
                settings = {"labels": build.get("labels"), "networkmode": build.get("network")}
                return await ensure_built(self._engine, config, settings)
            # Left to buildx, they would be pulled despite `pull`, and by a credential helper
            # that lacks the harness's variables.
            parsed = await asyncio.to_thread(read_dockerfile, dockerfile)
        check_syntax(self._engine, parsed, "Its Dockerfile")
        await ensure_bases(self._engine, config, parsed, build.get("additional_contexts", ()))
        return await self._build_with_buildx(name, service, build, needing)

    async def _build_with_buildx(
        self, name: str, service: Table, build: Table, needing: list[str]
    ) -> Image:
        try:
            if any(docker_plugins("buildx")):
                return await self._build_with_compose(name, service, build)
        except StartFailed as error:
            if "compose build requires buildx" not in str(error):  # It is too old.
                raise
        # Compose's own fallback leaves the container of a failed step behind, with no label.
        raise ToolMissing(
            f"services.{name}.build needs a current buildx plugin for {', '.join(needing)}. "
            "Install it, or remove them.",
            "compose",
        )

    async def _build_with_compose(self, name: str, service: Table, build: Table) -> Image:
        """BuildKit keeps the cache. The tag stands for the recipe, and moves with its content."""
        platform = self._platform_of(service)
        built = {"build": build, **({"platform": platform} if platform else {})}
        tag = tag_for(built)
        table = {"services": {name: {**built, "image": tag}}}
        table["secrets"] = self._plan.table.get("secrets", {})

        async def run() -> None:
            progress.info("Building %s", name)
            await self._driver.run(table, "build")

        try:
            async with asyncio.timeout(self._config.build_timeout):
                await shared((self._engine.endpoint, "build", tag), run)
        except TimeoutError:
            raise StartFailed("Its build took too long. Raise `build_timeout`.") from None
        except ProgramFailed as error:
            raise StartFailed(
                f"Its build failed. Mend the Dockerfile. Its log ends:\n{error}"
            ) from None
        return await self._find_or_pull({**built, "image": tag, "pull_policy": "never"})
