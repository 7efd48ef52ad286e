"""Take an image from the Docker engine that the `docker` command would use."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from .._core.threads import in_thread
from .._engine.client import Engine, EngineError
from .._engine.endpoint import find_endpoint
from .._engine.images import find_image
from .._images.names import serves
from .._images.pulls import Tally, wrong_platform
from . import limits
from .documents import BadImage
from .helper.streams import CHUNK

_SAVES_BY_PLATFORM = (1, 48)  # This is Engine 28.0.


class EngineImage:
    def __init__(self, engine: Engine, name: str, id: str, platform: str | None) -> None:
        self._engine, self._name, self.id, self._platform = engine, name, id, platform

    async def save(self, path: Path) -> None:
        """Write what `docker save` would."""
        query = {}
        if self._platform and self._engine.api_version >= _SAVES_BY_PLATFORM:
            keys = ("os", "architecture", "variant")
            query["platform"] = dict(zip(keys, self._platform.split("/"), strict=False))
        size = (await self._engine.get(f"/images/{self.id}/json") or {}).get("Size", 0)
        tally = Tally(self._name)
        async with self._engine.exchange("GET", f"/images/{self.id}/get", query) as response:
            with path.open("wb") as file:
                async for chunk in response.aiter_bytes(CHUNK):
                    await in_thread(file.write, chunk)
                    tally.add(self.id, file.tell(), max(size, file.tell()))
                    if file.tell() > limits.IMAGE_BYTES:
                        raise BadImage(f"it has more than {limits.IMAGE_BYTES} bytes")


@asynccontextmanager
async def engine_image(
    name: str, platform: str | None, timeout: float
) -> AsyncIterator[EngineImage]:
    engine = await Engine.connect(find_endpoint(), timeout)
    try:
        image = await find_image(engine, name, platform)
        if not image:
            raise BadImage(
                f"the engine at {engine.endpoint.host} does not have it",
                "See `docker images`, or leave out `docker-daemon:` to pull it from its registry.",
            )
        if platform and not serves(image.platform, platform):
            raise wrong_platform(name, image.platform, platform)
        yield EngineImage(engine, name, image.id, platform and image.platform)
    except EngineError as error:
        raise BadImage(f"the engine answered: {error}", f"Try `docker save {name}`.") from None
    finally:
        await engine.close()
