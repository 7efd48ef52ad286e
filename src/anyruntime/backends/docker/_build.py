"""Building an image from a Dockerfile, under a tag that is the hash of its inputs."""

from __future__ import annotations

import asyncio
import hashlib
import json
import logging
import re
import tempfile
from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import partial
from typing import IO

from ..._core.container_options import normal_platform
from ..._core.errors import AuthError, StartFailed
from ..._core.shared import shared
from ..._core.tasks import in_thread
from ..._engine.credentials import find_login
from ..._engine.settings import configured_proxies
from ._build_context import BuildContext
from ._build_log import BuildLog
from ._builder import Builder, builder_of, check_syntax, platform_arguments
from ._buildkit.files import Folder
from ._buildkit.session import build_session
from ._config import DockerConfig
from ._dockerfile import HEREDOC, Base, Dockerfile
from ._engine import Engine, EngineError, raise_if_error
from ._images import Image, ensure_image, find_image, progress, wanted_platform

_log = logging.getLogger("anyruntime")

REPOSITORY = "anyruntime-build"
# BuildKit has a version of this frontend built in.
_STOCK_FRONTEND = re.compile(r"(docker\.io/)?docker/dockerfile(:(latest|1[\d.]*))?(@sha256:\w+)?")


async def ensure_built(
    engine: Engine, config: DockerConfig, settings: Mapping[str, object] = {}
) -> Image:
    """`settings` are more of the query of the engine's build request, such as `labels`."""

    def survey() -> tuple[BuildContext, str]:
        assert config.dockerfile
        context = BuildContext.scan(config.dockerfile, config.build_context)
        return context, context.digest()

    try:
        build = _Build(engine, config, settings, *await asyncio.to_thread(survey))
        tag, is_exact = await build.prepare()
        async with asyncio.timeout(config.build_timeout):
            return await shared((engine.endpoint, "build", tag), lambda: build.run(tag, is_exact))
    except TimeoutError:
        raise StartFailed(
            f"Building {config.dockerfile} took more than {config.build_timeout:g} s. "
            "Raise `build_timeout`."
        ) from None
    except OSError as error:
        raise StartFailed(
            f"The build context cannot be read: {error}. Mend that, or add it to .dockerignore."
        ) from None


async def ensure_bases(
    engine: Engine, config: DockerConfig, dockerfile: Dockerfile, provided: Container[str] = ()
) -> list[str | None]:
    """Find or pull the images that a build reads, apart from those `provided` in another way.

    Returns their ids. None is one that is left to the builder, which also says what is malformed.
    """

    async def ensure(base: Base) -> str | None:
        if not base.name or base.name in provided or not _is_image_name(base.name):
            return None
        try:
            platform = normal_platform(base.platform) if base.platform else wanted_platform(config)
        except ValueError:
            return None
        return (await ensure_image(engine, base.name, config, platform)).id

    predefined = await platform_arguments(engine, dockerfile, wanted_platform(config))
    skips_stages = builder_of(engine) is not Builder.CLASSIC
    bases = await asyncio.to_thread(
        dockerfile.bases, config.build_args, predefined, config.build_target, skips_stages
    )
    ids = {base: await ensure(base) for base in dict.fromkeys(bases)}
    return [ids[base] for base in bases]


def _is_image_name(text: str) -> bool:
    """A Dockerfile may be untrusted, and the name becomes part of a request's path."""
    return bool(re.fullmatch(r"\w[\w.:@-]*(/\w[\w.:@-]*)*", text, re.ASCII))


@dataclass
class _Build:
    engine: Engine
    config: DockerConfig
    settings: Mapping[str, object]
    context: BuildContext
    digest: str

    def __post_init__(self) -> None:
        self._builder, self._platform = builder_of(self.engine), wanted_platform(self.config)
        self._predefined: dict[str, str] = {}

    async def prepare(self) -> tuple[str, bool]:
        """Get the base images. Returns the tag, and whether it stands for all of the inputs."""
        config, dockerfile = self.config, self.context.dockerfile
        check_syntax(self.engine, dockerfile, config.dockerfile)
        self._predefined = await platform_arguments(self.engine, dockerfile, self._platform)
        ids = await ensure_bases(self.engine, config, dockerfile)
        # Each part after the first three is there only if it is used, so that the images of
        # earlier versions keep their tags, unless those versions built them wrongly.
        inputs = [self.digest, ids, config.build_args]
        has_heredoc = HEREDOC in dockerfile.buildkit_features()
        more = {**self.settings, **self._predefined, "platform": self._platform}
        more = {key: value for key, value in (*more.items(), ("heredoc", has_heredoc)) if value}
        text = json.dumps([*inputs, *filter(None, [config.build_target, more])], sort_keys=True)
        return f"{REPOSITORY}:{hashlib.sha256(text.encode()).hexdigest()[:32]}", all(ids)

    async def run(self, tag: str, is_exact: bool) -> Image:
        engine, config = self.engine, self.config
        if is_exact and (image := await find_image(engine, tag, self._platform)):
            return image
        progress.info("Building %s", config.dockerfile)
        predefined = self._predefined if self._builder is Builder.CLASSIC else {}
        # Proxies are no part of the hash, as they are none of Docker's own cache.
        proxies = configured_proxies(engine.endpoint.host)
        given = {name.lower() for name in config.build_args}  # BuildKit ignores their case.
        proxies = {name: value for name, value in proxies.items() if name.lower() not in given}
        query = {
            **self.settings,
            "t": tag,
            "buildargs": {**proxies, **predefined, **config.build_args},
            "forcerm": True,
            "target": config.build_target,
            "platform": self._platform,
        }
        with tempfile.TemporaryFile() as archive:
            await in_thread(self.context.archive, archive, self._builder is not Builder.BUILDKIT)
            if await asyncio.to_thread(self.context.digest) != self.digest:
                raise StartFailed("The build context changed while it was being read. Start again.")
            if self._builder is Builder.BUILDKIT:
                await self._with_buildkit(query, archive)
            else:
                await self._request({**query, "dockerfile": self.context.archived_name}, archive)
        if image := await find_image(engine, tag, self._platform):
            return image
        program = engine.endpoint.product.lower()
        raise StartFailed(
            f"Building {config.dockerfile} gave no image. Try `{program} build` on it."
        )

    async def _with_buildkit(self, query: Mapping[str, object], archive: IO[bytes]) -> None:
        dockerfile = await self._with_frontend(self.context.dockerfile)
        folder = await in_thread(Folder.in_archive, archive)
        logins = partial(find_login, timeout=self.config.response_timeout)
        try:
            async with build_session(self.engine, folder, dockerfile.content, logins) as session:
                await self._request({**query, **session})
        except EngineError as error:
            raise StartFailed(
                f"The engine refused a BuildKit session: {error}. Let POST /session through to it, "
                "or set DOCKER_BUILDKIT=0."
            ) from None

    async def _with_frontend(self, dockerfile: Dockerfile) -> Dockerfile:
        """Get the image that `# syntax=` names. If it is the usual one, BuildKit can do without."""
        if not dockerfile.frontend:
            return dockerfile
        try:
            if _is_image_name(dockerfile.frontend):
                await ensure_image(self.engine, dockerfile.frontend, self.config)
        except (StartFailed, AuthError) as error:
            if not _STOCK_FRONTEND.fullmatch(dockerfile.frontend):
                raise
            _log.warning(
                "%s is built with the engine's own frontend. %s", self.config.dockerfile, error
            )
            dockerfile = await asyncio.to_thread(dockerfile.without_frontend)
            check_syntax(self.engine, dockerfile, self.config.dockerfile)
        return dockerfile

    async def _request(self, query: Mapping[str, object], archive: IO[bytes] | None = None) -> None:
        log, given = BuildLog(), {key: value for key, value in query.items() if value}
        try:
            async with self.engine.exchange("POST", "/build", given, file=archive) as response:
                async for message in response.messages():
                    raise_if_error(message)
                    log.add(message)
        except EngineError as error:
            quoted = log.ending()
            raise StartFailed(
                f"Building {self.config.dockerfile} failed: {error}. Mend the Dockerfile."
                + (quoted and f" Its log ends:\n{quoted}")
            ) from None
