"""All plain sandboxes share one bridge, on which containers cannot reach one another.

A network for each sandbox would use up a stock engine's address pools at about thirty.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .._core.errors import StartFailed
from .._core.tasks import shared
from .client import Engine, EngineError, repeated_on_gateway_errors

_NAME, _DEFAULT = "anyruntime", "bridge"
_ISOLATION = "com.docker.network.bridge.enable_icc"
_MTU = "com.docker.network.driver.mtu"


@dataclass(frozen=True)
class EngineNetwork:
    engine: Engine
    name: str
    id: str
    """Requests use the id, as before Engine 25 a race can give two networks one name."""
    timeout: float
    engine_run: str = ""
    """This changes when the engine restarts, and so sets its firewall up anew."""

    @repeated_on_gateway_errors
    async def set_joined(self, container: str, is_joined: bool) -> None:
        """Connect or disconnect a container by its id, as a renamed one would pass for gone."""
        action = "connect" if is_joined else "disconnect"
        path, body = f"/networks/{self.id}/{action}", {"Container": container}
        try:
            await self.engine.post(path, body, timeout=self.timeout, repeatable=True)
        except EngineError:
            # It may be so already, as when a request got through and its answer did not.
            found = await self.engine.get(f"/containers/{container}/json")
            joined = found and {self.name, self.id} & {*found["NetworkSettings"]["Networks"]}
            if found and bool(joined) != is_joined:
                raise


async def shared_network(engine: Engine, timeout: float) -> EngineNetwork:
    network, default = await _find(engine, _NAME, _DEFAULT)
    network = network or await shared((engine.endpoint, _NAME), lambda: _make(engine))
    if (network.get("Options") or {}).get(_ISOLATION) != "false":
        raise StartFailed(
            f"The Docker network {_NAME!r} lets its containers reach one another. "
            f"Run `docker network rm {_NAME}`, and it will be made afresh."
        )
    return EngineNetwork(engine, _NAME, network["Id"], timeout, (default or network)["Id"])


async def _find(engine: Engine, *names: str) -> list[dict[str, Any] | None]:
    """Return the oldest network of each name, with one request."""
    listed = await engine.get("/networks", filters={"name": names}) or ()
    by_name = {n["Name"]: n for n in sorted(listed, key=lambda n: n["Created"], reverse=True)}
    return [by_name.get(name) for name in names]


async def default_bridge(engine: Engine) -> dict[str, Any]:
    """Describe the default bridge, which each start of the engine makes anew. It may be empty."""
    (found,) = await _find(engine, _DEFAULT)
    return found or {}


async def bridge_options(engine: Engine) -> dict[str, str]:
    """Return the options that give a bridge the engine's --mtu, which only the default gets."""
    mtu = ((await default_bridge(engine)).get("Options") or {}).get(_MTU)
    return {_MTU: mtu} if mtu else {}


async def taken_subnets(engine: Engine) -> list[str]:
    networks = await engine.get("/networks")
    pools = [pool for network in networks for pool in network["IPAM"].get("Config") or ()]
    return [pool["Subnet"] for pool in pools if "Subnet" in pool]


async def _make(engine: Engine) -> dict[str, Any]:
    options = {_ISOLATION: "false", **await bridge_options(engine)}
    body = {"Name": _NAME, "Driver": "bridge", "CheckDuplicate": True, "Options": options}
    cause = "it vanished"
    try:
        await engine.post("/networks/create", body)
    except EngineError as error:  # Another harness may have been first.
        cause = str(error)
    (network,) = await _find(engine, _NAME)
    if network:
        return network
    advice = "If the engine's address pools are used up, remove networks that you do not need"
    if "br_netfilter" in cause or "bridge-nf-call" in cause:
        advice = "Load the kernel module br_netfilter on the engine's host"
    raise StartFailed(
        f'The Docker network {_NAME!r} could not be made: {cause}. {advice}, or use network="none".'
    )
