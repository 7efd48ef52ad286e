"""Building an image from a Dockerfile, under a tag that is the hash of its inputs."""

from __future__ import annotations

import asyncio
import hashlib
import json
import tempfile
from collections import deque

from ..._core.errors import StartFailed, printable
from ..._core.shared import shared
from ..._core.tasks import uninterrupted
from ._build_context import BuildContext
from ._config import DockerConfig
from ._engine import Engine, EngineError
from ._images import Image, ensure_image, find_image, progress, raise_if_error

REPOSITORY = "anyruntime-build"
_QUOTED_LINES = 20


async def ensure_built(engine: Engine, config: DockerConfig, target: str | None = None) -> Image:
    def survey() -> tuple[BuildContext, str, list[str]]:
        assert config.dockerfile
        context = BuildContext.scan(config.dockerfile, config.build_context)
        return context, context.digest(), context.base_images()

    try:
        context, digest, base_names = await asyncio.to_thread(survey)
        bases = [(await ensure_image(engine, name, config)).id for name in base_names]
        inputs = json.dumps(
            [digest, bases, config.build_args, *filter(None, [target])], sort_keys=True
        )
        tag = f"{REPOSITORY}:{hashlib.sha256(inputs.encode()).hexdigest()[:32]}"
        async with asyncio.timeout(config.build_timeout):
            return await shared(
                (engine.endpoint, "build", tag),
                lambda: _build(engine, config, context, digest, tag, target),
            )
    except TimeoutError:
        raise StartFailed(
            f"Building {config.dockerfile} took more than {config.build_timeout:g} s. "
            "Raise `build_timeout`."
        ) from None
    except OSError as error:
        raise StartFailed(
            f"The build context cannot be read: {error}. Mend that, or add it to .dockerignore."
        ) from None


async def _build(
    engine: Engine,
    config: DockerConfig,
    context: BuildContext,
    digest: str,
    tag: str,
    target: str | None,
) -> Image:
    if image := await find_image(engine, tag):
        return image
    progress.info("Building %s", config.dockerfile)
    query = {
        "t": tag,
        "dockerfile": context.dockerfile_name,
        "buildargs": config.build_args,
        "forcerm": True,
        "target": target or "",
    }
    log: deque[str] = deque(maxlen=_QUOTED_LINES)
    with tempfile.TemporaryFile() as archive:
        await uninterrupted(asyncio.to_thread(context.archive, archive))
        if await asyncio.to_thread(context.digest) != digest:
            raise StartFailed("The build context changed while it was being read. Start again.")
        try:
            async with engine.exchange("POST", "/build", query, file=archive) as response:
                async for message in response.messages():
                    raise_if_error(message)
                    if line := printable(message.get("stream", "")):
                        log.append(line)
                        if line.startswith("Step "):
                            progress.info("Building: %s", line[:200])
        except EngineError as error:
            quoted = printable("\n".join(log), 4000)
            raise StartFailed(
                f"Building {config.dockerfile} failed: {error}. Mend the Dockerfile."
                + (quoted and f" Its log ends:\n{quoted}")
            ) from None
    if image := await find_image(engine, tag):
        return image
    program = engine.endpoint.product.lower()
    raise StartFailed(f"Building {config.dockerfile} gave no image. Try `{program} build` on it.")
