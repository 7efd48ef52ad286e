"""Find out, by trying it, whether an engine keeps sandboxes with open networks apart.

That rests on the host's firewall, whose state no engine reports. The trial takes containers, so it
is made only where a sandbox is not the engine's only one. Each looks for others once its own
container exists, so of any two, at least one sees the other.
"""

from __future__ import annotations

import asyncio
import re
import time
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Hashable
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, NamedTuple

from .._channel.call import Call, Receiver, Refused
from .._core.errors import MachineLacks, SandboxGone, SandboxUnreachable, StartFailed, Unsupported
from .._core.owner import NAME_LABEL
from .._core.retries import poll
from .._core.runtime import Runtime
from .._core.tasks import in_turn
from .._guest.framing import STDOUT
from .client import Engine
from .networks import EngineNetwork
from .sandbox import ContainerSandbox
from .trials import Testbed, running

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
    query = {"all": 1, "limit": len(own) + 1, "filters": {"label": [NAME_LABEL]}}
    listed = await engine.get("/containers/json", **query)
    return any(found["Id"] not in own for found in listed)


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
