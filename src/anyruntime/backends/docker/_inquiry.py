"""What can be learnt of an image or an engine only by starting a container."""

from __future__ import annotations

import asyncio
from contextlib import closing
from typing import TYPE_CHECKING

from ..._channel.runtime import ChannelRuntime
from ..._channel.sockets import GuestSocket
from ..._core.errors import MachineLacks
from ..._core.shared import shared
from ._config import DockerConfig
from ._endpoint import Endpoint
from ._engine import Engine
from ._images import Image
from ._lending import LentPython

if TYPE_CHECKING:
    from ._runtime import DockerRuntime

# From Engine 26, the resolver forwards nothing for a container that has no way out.
_FIRST_SEALED_API = (1, 45)
_RESOLVER = {"op": "connect", "hosts": ["127.0.0.11"], "port": 53}
# Over TCP: the length, a header with one question, and the name servers of the root.
_QUESTION = bytes.fromhex("0011  0001 0100 0001 0000 0000 0000  00 0002 0001")
# Engine 20.10 fails in silence. It answers in order, and rejects this at once: it asks nothing.
_MALFORMED = bytes.fromhex("000c  0002 0100 0000 0000 0000 0000")
_FORMAT_ERROR, _SERVER_FAILURE = 1, 2
# Less than the engine waits for another resolver.
_ANSWER_TIMEOUT = 3.5

_having_python: set[str] = set()
_dns_leaks: dict[Endpoint, bool] = {}


def throwaway(
    engine: Engine,
    image: Image,
    config: DockerConfig,
    runtime_class: type[DockerRuntime] | None = None,
    **options: object,
) -> DockerRuntime:
    """A sandbox of this image on this engine, which runs nothing but the guest."""
    from ._runtime import DockerRuntime

    options = {
        "name": "inquiry",
        "user": "0",
        "workdir": "/",
        "platform": image.platform,
        **options,
    }
    rt = (runtime_class or DockerRuntime)(config._for_image(image.name, **options))
    rt._throwaway_on, rt._image = engine, image  # Its name may stand for another by now.
    return rt


async def lent_python_for(engine: Engine, image: Image, config: DockerConfig) -> LentPython | None:
    """A volume that is whole, for an image that needs one. Raises StartFailed if none serves."""

    async def try_it() -> LentPython | None:
        async with throwaway(engine, image, config, network="none") as rt:
            if rt._lent is None:
                _having_python.add(image.id)
            return rt._lent

    if image.id in _having_python:
        return None
    return await shared((engine.endpoint, "python", image.id, config.guest_image), try_it)


async def check_dns_closes(engine: Engine, image: Image, config: DockerConfig) -> None:
    """An older engine asks a resolver on its host's loopback for any container (CVE-2024-29018)."""

    async def try_it() -> bool:
        async with throwaway(engine, image, config, network="open") as rt:
            await rt._move(is_open=False)
            return await resolves_outside_names(rt)

    if engine.api_version >= _FIRST_SEALED_API:
        return
    if engine.endpoint not in _dns_leaks:
        _dns_leaks[engine.endpoint] = await shared((engine.endpoint, "dns"), try_it)
    if _dns_leaks[engine.endpoint]:
        raise MachineLacks(
            "This Docker engine answers DNS queries for containers that have no network, so the "
            "policy was not applied. Use Engine 26 or newer, or set `dns` in its daemon.json to a "
            "server that is not on loopback.",
            "network",
        )


async def resolves_outside_names(rt: ChannelRuntime) -> bool:
    """With no route, the resolver fails at once. Anything else means that it asked someone."""
    try:
        resolver = await GuestSocket.open(await rt._current_channel(), _RESOLVER)
    except ConnectionRefusedError:
        return False
    with closing(resolver):
        try:
            async with asyncio.timeout(_ANSWER_TIMEOUT):
                await resolver.write(_QUESTION + _MALFORMED)
                answer = await resolver.read()
        except OSError:
            return True
    return len(answer) < 6 or answer[5] & 0x0F not in (_FORMAT_ERROR, _SERVER_FAILURE)
