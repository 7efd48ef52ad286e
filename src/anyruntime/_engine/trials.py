"""Some facts about an image or an engine take a trial in a throwaway container."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass

from .._channel.runtime import ChannelRuntime
from .._channel.sockets import GuestSocket
from .._core.errors import MachineLacks
from .._core.tasks import gather_or_cancel, shared, uninterrupted
from .client import Engine
from .config import ContainerConfig
from .container import Container
from .endpoint import Endpoint
from .images import Image
from .networks import EngineNetwork
from .sandbox import ContainerSandbox, PythonVolume

# From Engine 26, the resolver forwards nothing for a container that has no route out.
_FIRST_SEALED_API = (1, 45)
_RESOLVER = {"op": "connect", "hosts": ["127.0.0.11"], "port": 53}
# This DNS query, framed for TCP, asks for the name servers of the root.
_QUESTION = bytes.fromhex("0011  0001 0100 0001 0000 0000 0000  00 0002 0001")
# Engine 20.10 fails in silence. It answers in order, and rejects this at once: it asks nothing.
_MALFORMED = bytes.fromhex("000c  0002 0100 0000 0000 0000 0000")
_FORMAT_ERROR, _SERVER_FAILURE = 1, 2
# This is less than the engine waits for another resolver.
_ANSWER_TIMEOUT = 3.5

_having_python: set[str] = set()
_dns_leaks: dict[Endpoint, bool] = {}


@dataclass(frozen=True)
class Testbed:
    """This holds the engine, the image and the config of the sandbox that a trial is for."""

    engine: Engine
    image: Image
    config: ContainerConfig
    container_class: type[Container] = Container

    def throwaway(self, on: EngineNetwork | None = None, **options: object) -> ContainerSandbox:
        """Return an unstarted sandbox, which will run nothing but the guest."""
        usual = {"name": "inquiry", "user": "0", "workdir": "/", "platform": self.image.platform}
        rt = ContainerSandbox(self.config._for_image(self.image.name, **usual | options))
        rt._engine, rt._container_class, rt._network = self.engine, self.container_class, on
        rt._image = self.image  # Its name may stand for another by now.
        return rt


@asynccontextmanager
async def running(*throwaways: ContainerSandbox) -> AsyncIterator[tuple[ContainerSandbox, ...]]:
    """Start them all, and then stop them. A failed removal is logged, as the trial still counts."""
    try:
        await gather_or_cancel(rt.start() for rt in throwaways)
        yield throwaways
    finally:
        await uninterrupted(
            asyncio.gather(*(rt._lifecycle.stop(quietly=True) for rt in throwaways))
        )


async def python_volume_for(testbed: Testbed) -> PythonVolume | None:
    """Return a filled volume if the image needs one. Raise StartFailed if no Python serves."""
    image = testbed.image

    async def try_it() -> PythonVolume | None:
        async with running(testbed.throwaway(network="none")) as (rt,):
            if rt._python_volume is None:
                _having_python.add(image.id)
            return rt._python_volume

    if image.id in _having_python:
        return None
    key = testbed.engine.endpoint, "python", image.id, testbed.config.guest_image
    return await shared(key, try_it)


async def check_dns_closes(testbed: Testbed) -> None:
    """An older engine asks a resolver on its host's loopback for any container (CVE-2024-29018)."""
    engine = testbed.engine

    async def try_it() -> bool:
        async with running(testbed.throwaway(network="open")) as (rt,):
            await rt._container.set_route(is_open=False)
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
