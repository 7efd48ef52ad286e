"""Build an image from a Dockerfile, under a tag that is the hash of its inputs."""

from __future__ import annotations

import asyncio
import base64
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from typing import IO, Any

from .._core.container_options import normal_platform
from .._core.errors import AuthError, StartFailed, printable
from .._core.events import log, progress
from .._core.retries import unless_status
from .._core.tasks import shared
from .._core.threads import in_thread
from .._images.build_context import BuildContext, read_dockerfile
from .._images.dockerfile import Base, Dockerfile
from .._images.names import short_name
from .._images.settings import configured_proxies, find_login
from .buildkit.grpc import Message
from .buildkit.session import Folder, build_session
from .client import Engine, EngineError, messages
from .config import ContainerConfig
from .endpoint import Endpoint
from .images import Image, command_for, ensure_image, find_image, wanted_platform

_FIRST_API_WITH_HEREDOCS = (1, 42)  # This is Engine 23.
_OLD_FEATURES = ("--mount", "--chmod", " in FROM")
_BAD_REQUEST = 400
_OFF = ("0", "f", "false")

# BuildKit has a version of this frontend built in.
_STOCK_FRONTEND = re.compile(r"(docker\.io/)?docker/dockerfile(:(latest|1[\d.]*))?(@sha256:\w+)?")
_KEPT_BYTES = 8192
_QUOTED_LINES = 20
# These are fields of BuildKit's StatusResponse, Vertex and VertexLog. A vertex is a step.
_STEPS, _LOGS = 1, 3
_DIGEST, _NAME, _STARTED, _ERROR = 1, 3, 5, 7
_OUTPUT = 4
# The classic builder runs one step at a time, and so has one log.
_CLASSIC = ""

_refreshed: set[tuple[Endpoint, str]] = set()


class Builder(Enum):
    BUILDKIT = "buildkit"
    CLASSIC = "classic"
    BUILDAH = "buildah"
    """Buildah is Podman's. It is called as the classic one is, and reads what BuildKit does."""


def builder_of(engine: Engine) -> Builder:
    """BuildKit is assumed unless it is turned off, as Engine 20.10 has it without saying so."""
    if "libpod-api-version" in engine.greeting:
        return Builder.BUILDAH
    if choice := os.environ.get("DOCKER_BUILDKIT", "").strip().lower():
        return Builder.CLASSIC if choice in _OFF else Builder.BUILDKIT
    return Builder.CLASSIC if engine.greeting.get("builder-version") == "1" else Builder.BUILDKIT


def check_syntax(engine: Engine, dockerfile: Dockerfile, name: object) -> None:
    """Refuse syntax that the builder lacks. It might skip a heredoc's step, and succeed."""
    builder, features = builder_of(engine), dockerfile.buildkit_features()
    if builder is Builder.CLASSIC and features:
        raise StartFailed(
            f"{name} needs BuildKit for {', '.join(features)}, and BuildKit is turned off. Unset "
            "DOCKER_BUILDKIT, or turn on the feature `buildkit` in the engine's daemon.json."
        )
    is_old = builder is Builder.BUILDKIT and engine.api_version < _FIRST_API_WITH_HEREDOCS
    newer = [feature for feature in features if not feature.endswith(_OLD_FEATURES)]
    if is_old and newer and not dockerfile.frontend:
        raise StartFailed(
            f"This engine's BuildKit is too old for {', '.join(newer)} in {name}. Use Engine 23 or "
            "newer, or begin the file with `# syntax=docker/dockerfile:1` and let that be pulled."
        )


async def own_platform(engine: Engine) -> str:
    return f"linux/{(await engine.get('/version'))['Arch']}"


async def platform_arguments(
    engine: Engine, dockerfile: Dockerfile, platform: str | None
) -> dict[str, str]:
    """Return BuildKit's values of TARGETARCH and its kind, if the Dockerfile uses any."""
    if not dockerfile.uses_platform_arguments:
        return {}
    own = await own_platform(engine)
    arguments: dict[str, str] = {}
    for prefix, text in (("BUILD", own), ("TARGET", platform or own)):
        values = (text, *text.split("/"), "")
        names = (prefix + name for name in ("PLATFORM", "OS", "ARCH", "VARIANT"))
        arguments.update(zip(names, values, strict=False))
    return arguments


async def ensure_bases(
    engine: Engine, config: ContainerConfig, dockerfile: Dockerfile, provided: Iterable[str] = ()
) -> list[Image | None]:
    """Find or pull each base image, apart from those that are `provided` in another way.

    An entry is None if it is left to the builder, which also says what is malformed.
    """
    skipped = set(map(short_name, provided))

    async def ensure(base: Base) -> Image | None:
        if not base.name or short_name(base.name) in skipped:
            return None
        try:
            platform = normal_platform(base.platform) if base.platform else wanted_platform(config)
        except ValueError:
            return None
        return await ensure_named(engine, base.name, config, platform)

    predefined = await platform_arguments(engine, dockerfile, wanted_platform(config))
    skips_stages = builder_of(engine) is not Builder.CLASSIC
    bases = await asyncio.to_thread(
        dockerfile.bases, config.build_args, predefined, config.build_target, skips_stages
    )
    return [await ensure(base) for base in dict.fromkeys(bases)]


async def ensure_named(
    engine: Engine, name: str, config: ContainerConfig, platform: str | None = None
) -> Image | None:
    """Find or pull an image, or return None for a malformed name, which may be untrusted."""
    if not re.fullmatch(r"\w[\w.:@-]*(/\w[\w.:@-]*)*(?<![:@])", name, re.ASCII):
        return None
    return await unless_status(_BAD_REQUEST, ensure_image(engine, name, config, platform))


def tag_for(inputs: Mapping[str, object]) -> str:
    digest = hashlib.sha256(json.dumps(inputs, sort_keys=True).encode())
    return f"anyruntime-build:{digest.hexdigest()[:32]}"


async def ensure_built(
    engine: Engine, config: ContainerConfig, settings: Mapping[str, object] = {}
) -> Image:
    """Find or build the config's image. `settings`, such as `labels`, join the request's query."""
    try:
        build = _Build(engine, config, settings)
        tag = await build.prepare()
        async with asyncio.timeout(config.build_timeout):
            return await shared((engine.endpoint, "build", tag), lambda: build.run(tag))
    except TimeoutError:
        raise StartFailed(
            f"Building {config.dockerfile} took more than {config.build_timeout:g} s. "
            "Raise `build_timeout`."
        ) from None
    except OSError as error:
        raise StartFailed(
            f"The build context cannot be read: {error}. Mend that, or add it to .dockerignore."
        ) from None


class _Build:
    def __init__(
        self, engine: Engine, config: ContainerConfig, settings: Mapping[str, object]
    ) -> None:
        self.engine, self.config, self.settings = engine, config, settings
        self._builder, self._platform = builder_of(engine), wanted_platform(config)

    async def prepare(self) -> str:
        """Get the base images, hash the context, and return the tag."""
        engine, config = self.engine, self.config
        assert config.dockerfile
        dockerfile = await asyncio.to_thread(read_dockerfile, config.dockerfile)
        check_syntax(engine, dockerfile, config.dockerfile)
        bases = await ensure_bases(engine, config, dockerfile)
        if config.pull == "never" and not self._platform:
            self._platform = await self._foreign_platform_of(bases)
        self._predefined = await platform_arguments(engine, dockerfile, self._platform)
        # A base's ONBUILD, or a frontend of another kind, may read anything.
        is_plain = all(base and not base.config.get("OnBuild") for base in bases) and (
            not dockerfile.frontend or _STOCK_FRONTEND.fullmatch(dockerfile.frontend)
        )
        self._hash_covers_all = bool(is_plain) and not dockerfile.adds_remote_files
        sources = await asyncio.to_thread(dockerfile.sources) if is_plain else None
        self.context = await asyncio.to_thread(
            BuildContext.scan, config.dockerfile, dockerfile, config.build_context, sources
        )
        self._digest = await asyncio.to_thread(self.context.digest)
        inputs = {
            "context": self._digest,
            "bases": [base and base.id for base in bases],
            "arguments": {**self._predefined, **config.build_args},
            "target": config.build_target,
            "platform": self._platform,
            "builder": self._builder.value,  # They differ, as in what they keep of a VOLUME.
            "settings": {key: value for key, value in self.settings.items() if value},
        }
        return tag_for(inputs)

    async def _foreign_platform_of(self, bases: list[Image | None]) -> str | None:
        """Return the bases' platform if it is not the engine's, or BuildKit would pull others."""
        platforms = {base.platform for base in bases if base}
        if len(platforms) != 1 or not (platform := platforms.pop()):
            return None
        return None if platform.startswith(await own_platform(self.engine)) else platform

    async def run(self, tag: str) -> Image:
        """Return the image. If the hash leaves inputs out, each process runs the build once."""
        key = self.engine.endpoint, tag
        is_current = self._hash_covers_all or key in _refreshed
        if is_current and (image := await find_image(self.engine, tag, self._platform)):
            return image
        image = await self._build(tag)
        if not self._hash_covers_all:
            _refreshed.add(key)
        return image

    async def _build(self, tag: str) -> Image:
        engine, config = self.engine, self.config
        progress.info("Building %s", config.dockerfile)
        predefined = self._predefined if self._builder is Builder.CLASSIC else {}
        # Proxies are no part of the hash, as they are none of Docker's own cache.
        proxies = configured_proxies(engine.endpoint.host)
        given = {name.lower() for name in config.build_args}  # BuildKit ignores their case.
        proxies = {name: value for name, value in proxies.items() if name.lower() not in given}
        with tempfile.TemporaryFile() as archive:
            await in_thread(self.context.archive, archive, self._builder is not Builder.BUILDKIT)
            if await asyncio.to_thread(self.context.digest) != self._digest:
                # A file has changed, so the hash does not describe this archive.
                tag += f"-{os.urandom(4).hex()}"
            query = {
                **self.settings,
                "t": tag,
                "buildargs": {**proxies, **predefined, **config.build_args},
                "forcerm": True,
                "target": config.build_target,
                "platform": self._platform,
            }
            if self._builder is Builder.BUILDKIT:
                await self._with_buildkit(query, archive)
            else:
                await self._request({**query, "dockerfile": self.context.archived_name}, archive)
        if image := await find_image(engine, tag, self._platform):
            return image
        by_hand = command_for(engine, "build")
        raise StartFailed(f"Building {config.dockerfile} gave no image. Try {by_hand} on it.")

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
            await ensure_named(self.engine, dockerfile.frontend, self.config)
        except (StartFailed, AuthError) as error:
            if not _STOCK_FRONTEND.fullmatch(dockerfile.frontend):
                raise
            log.warning(
                "%s is built with the engine's own frontend. %s", self.config.dockerfile, error
            )
            dockerfile = await asyncio.to_thread(dockerfile.without_frontend)
            check_syntax(self.engine, dockerfile, self.config.dockerfile)
        return dockerfile

    async def _request(self, query: Mapping[str, object], archive: IO[bytes] | None = None) -> None:
        build_log, given = _BuildLog(), {key: value for key, value in query.items() if value}
        try:
            async with self.engine.exchange("POST", "/build", given, file=archive) as response:
                async for message in messages(response):
                    build_log.add(message)
        except EngineError as error:
            quoted = build_log.ending()
            raise StartFailed(
                f"Building {self.config.dockerfile} failed: {error}. Mend the Dockerfile."
                + (quoted and f" Its log ends:\n{quoted}")
            ) from None


class _BuildLog:
    """This keeps what a builder reports, so that a failure can quote the output of its step."""

    def __init__(self) -> None:
        self._output: dict[str, bytes] = {}
        self._started: set[str] = set()
        self._failed = _CLASSIC

    def add(self, message: dict[str, Any]) -> None:
        if message.get("id") == "moby.buildkit.trace":
            with suppress(ValueError):  # A report that cannot be read is no reason to fail.
                self._add_status(Message(base64.b64decode(message.get("aux") or "")))
        elif text := message.get("stream"):
            self._append(_CLASSIC, text.encode(errors="replace"))
            if text.lower().startswith("step "):
                _report(text)

    def _add_status(self, status: Message) -> None:
        for step in status.messages(_STEPS):
            digest, name, error = step.text(_DIGEST), step.text(_NAME), step.text(_ERROR)
            if step.data(_STARTED) and digest not in self._started:
                self._started.add(digest)
                # The rest of the name has the values of `build_args` filled in.
                if heading := re.match(r"\[.*?\d+/\d+\] [A-Z]+", name):
                    _report(heading[0])
            # Stages run side by side, and the first failure cancels the others.
            if error and not error.endswith("context canceled") and self._failed == _CLASSIC:
                self._failed = digest
        for entry in status.messages(_LOGS):
            self._append(entry.text(_DIGEST), entry.data(_OUTPUT))

    def _append(self, step: str, output: bytes) -> None:
        self._output[step] = (self._output.get(step, b"") + output)[-_KEPT_BYTES:]

    def ending(self) -> str:
        """Return the last lines of the step that failed."""
        lines = self._output.get(self._failed, b"").decode(errors="replace").splitlines()
        return printable("\n".join([*filter(str.strip, lines)][-_QUOTED_LINES:]), 4000)


def _report(step: str) -> None:
    progress.info("Building: %s", printable(step.partition("\n")[0][:200]))
