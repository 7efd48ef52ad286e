"""Find out, in throwaway containers, what an engine or an image does not report.

Whether sandboxes with open networks are kept apart rests on the host's firewall. It is tried only
where a sandbox is not the engine's only one. Each looks for others once its own
container exists, so of any two, at least one sees the other.
"""

from __future__ import annotations

import asyncio
import re
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Hashable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._channel.call import Call, Receiver, Refused
from .._channel.runtime import ChannelRuntime
from .._channel.sockets import GuestSocket
from .._core.errors import MachineLacks, SandboxGone, SandboxUnreachable, StartFailed, Unsupported
from .._core.owner import NAME_LABEL
from .._core.retries import poll
from .._core.runtime import Runtime
from .._core.shared_snapshots import stop_all
from .._core.tasks import gather_or_cancel, in_turn, shared, to_the_end
from .._guest.framing import STDOUT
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
_TRUSTED_FOR = 600.0
# While one start renews a verdict that has just run out, the others do not wait.
_RENEWAL_GRACE = 60.0
# The listener's kernel answers at once, however busy its host. So a few rounds of silence are
# proof, counted from when the dialler's link has shown that it works.
_ROUND = 0.02
_SILENT_ROUNDS = 5
# Where a kernel shows no such sign, this is long enough for a lost ARP request to be repeated.
_ROUNDS_FOR_LINK = 60
_TRIES = 3
_CONFINING_OPTIONS = (
    *("oci_runtime", "cap_add", "cap_drop", "read_only"),
    *("cpus", "memory_gb", "pids_limit"),
)
_CONFINING_SETTINGS = (
    *("securityopt", "capadd", "capdrop", "cgroupparent"),
    *("nanocpus", "memory", "memoryswap", "pidslimit"),
)
_RESOLVED_NEIGHBOUR = re.compile(rb"^\S+\s+0x\w+\s+0x2\s", re.MULTILINE)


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
        await to_the_end(lambda: stop_all(rt._lifecycle for rt in throwaways))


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


class _Verdict(NamedTuple):
    holds: bool
    until: float


_verdicts: dict[Hashable, _Verdict] = {}


async def require_isolation(
    rt: Runtime,
    engine: Engine,
    key: Hashable,
    own: Collection[str],
    leaks: Callable[[], Awaitable[bool]],
) -> None:
    """Raise MachineLacks if `rt` is not the only sandbox, and the trial `leaks` gets through.

    `own` holds the ids of the containers of `rt`. The verdict is remembered under `key`.
    """
    key, asked = ("isolation", key), time.monotonic()
    verdict = _verdicts.get(key)
    grace = _RENEWAL_GRACE if in_turn(key).locked() else 0
    if verdict and verdict.holds and asked < verdict.until + grace:
        return
    if not await _has_other_sandboxes(engine, own):
        return
    async with in_turn(key):
        verdict = _verdicts.get(key)
        if verdict is None or verdict.until < asked:
            holds = not await _explained(rt, leaks)
            # A failure counts only for those who waited for it, so that a repair shows at once.
            until = time.monotonic() + (_TRUSTED_FOR if holds else 0)
            verdict = _verdicts[key] = _Verdict(holds, until)
    if not verdict.holds:
        raise MachineLacks(
            f"This {engine.endpoint.product} engine lets sandboxes reach one another, so "
            f"{rt.name} cannot have an open network beside others. {engine.how_to_isolate} "
            'Or use network="none" or a list of hosts, which need no firewall.',
            "network",
        )


async def _has_other_sandboxes(engine: Engine, own: Collection[str]) -> bool:
    filters, stopped = {"label": [NAME_LABEL]}, Container.names_in_background()
    limit = len(own) + len(stopped) + 1
    listed = await engine.get("/containers/json", all=1, limit=limit, filters=filters)
    return any(c["Id"] not in own and c["Labels"][NAME_LABEL] not in stopped for c in listed)


async def _explained(rt: Runtime, leaks: Callable[[], Awaitable[bool]]) -> bool:
    try:
        return await leaks()
    except (StartFailed, SandboxGone, SandboxUnreachable) as error:
        # Any other error of `set_network` would end a sandbox that has not been changed.
        raise (Unsupported if rt._lifecycle.running else StartFailed)(
            f"Whether the engine keeps {rt.name} apart from other sandboxes could not be tried, "
            f"as a throwaway container failed. {error}"
        ) from None


def throwaways(
    testbed: Testbed, *networks: EngineNetwork | None
) -> AbstractAsyncContextManager[tuple[ContainerSandbox, ...]]:
    """Run a throwaway on each network. None stands for the one that a plain sandbox would get."""
    config = testbed.config
    # They run the image's Python, so they are confined as the sandbox is.
    options = {key: getattr(config, key) for key in _CONFINING_OPTIONS}
    overlay: dict[str, Any] = config.container_overlay
    host = overlay.get("HostConfig", {}).items()
    confining = {key: value for key, value in host if key.lower() in _CONFINING_SETTINGS}
    options["container_overlay"] = {"HostConfig": confining}
    if not config._can_switch_users():
        options["user"] = config.user
    return running(*(testbed.throwaway(network, **options) for network in networks))


async def reaches(
    dialler: ContainerSandbox, listener: ContainerSandbox, during: asyncio.Future[Any] | None = None
) -> bool:
    """Return whether one connects to the other, now or at any time until `during` is done."""
    requests = [{"op": "connect", **target} for target in await _listen(listener)]
    channel = await dialler._current_channel()
    attempts: deque[Call] = deque()
    rounds = silent_rounds = 0
    while requests and silent_rounds < _SILENT_ROUNDS:
        for request in requests:
            attempts.append(channel.open(request, {STDOUT: Receiver(can_end=True)}))
        channel.flush()
        await asyncio.sleep(_ROUND)
        # The answers also show that both live, and that the dialler has got this far.
        await _neighbours(listener)
        has_link = _RESOLVED_NEIGHBOUR.search(await _neighbours(dialler))
        if any(attempt.started for attempt in attempts):
            return True
        while len(attempts) > _SILENT_ROUNDS * len(requests):
            attempts.popleft().cancel()
        rounds += 1
        if (has_link or rounds > _ROUNDS_FOR_LINK) and (during is None or during.done()):
            silent_rounds += 1
    return False


async def keeps_reaching(dialler: ContainerSandbox, listener: ContainerSandbox) -> bool:
    """Try several times, as one connection may slip through while Docker makes any network."""

    async def is_kept_out() -> bool:
        return not await reaches(dialler, listener)

    return not await poll(is_kept_out, attempts=_TRIES, pause=0.5)


async def _listen(rt: ContainerSandbox) -> list[dict[str, Any]]:
    """Open a port on each address. A closed one would not tell an answer from a REJECT rule."""
    found = await rt._engine.get(f"/containers/{rt.id}/json")
    channel = await rt._current_channel()
    targets = []
    for joined in found["NetworkSettings"]["Networks"].values() if found else ():
        for host in filter(None, (joined["IPAddress"], joined.get("GlobalIPv6Address"))):
            with suppress(Refused):  # A runtime that is set to have no network lacks the address.
                opened = await channel.open({"op": "listen", "host": host, "port": 0}).result()
                targets.append({"hosts": [host], "port": opened.get("port")})
    await _neighbours(rt)  # This raises if the sandbox has no address because it has ended.
    return targets


async def _neighbours(rt: ContainerSandbox) -> bytes:
    with suppress(OSError):
        return await rt.read_bytes("/proc/net/arp")
    return b""
