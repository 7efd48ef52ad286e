"""One bridge for every plain sandbox, on which containers cannot reach one another.

A network for each sandbox would use up a stock engine's address pools at about thirty.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..._core.errors import StartFailed
from ..._core.shared import shared
from ._engine import Engine, EngineError, repeated_on_gateway_errors

_NAME = "anyruntime"
_ISOLATION = "com.docker.network.bridge.enable_icc"
_MTU = "com.docker.network.driver.mtu"


@dataclass(frozen=True)
class EngineNetwork:
    engine: Engine
    name: str
    id: str
    """Before Engine 25, a race can give two networks one name."""
    timeout: float

    async def add(self, container: str) -> None:
        await self._set_membership(container, "connect")

    async def remove(self, container: str) -> None:
        await self._set_membership(container, "disconnect")

    @repeated_on_gateway_errors
    async def _set_membership(self, container: str, action: str) -> None:
        path = f"/networks/{self.id}/{action}"
        try:
            await self.engine.call("POST", path, {"Container": container}, timeout=self.timeout)
        except EngineError:
            # It may be so already, as when a request got through and its answer did not.
            found = await self.engine.get(f"/containers/{container}/json")
            joined = found and {self.name, self.id} & {*found["NetworkSettings"]["Networks"]}
            if found and bool(joined) != (action == "connect"):
                raise


async def shared_network(engine: Engine, timeout: float) -> EngineNetwork:
    network = await _find(engine) or await shared((engine.endpoint, _NAME), lambda: _make(engine))
    if (network.get("Options") or {}).get(_ISOLATION) != "false":
        raise StartFailed(
            f"The Docker network {_NAME!r} lets its containers reach one another. "
            f"Run `docker network rm {_NAME}`, and it will be made afresh."
        )
    return EngineNetwork(engine, _NAME, network["Id"], timeout)


async def _find(engine: Engine, name: str = _NAME) -> dict[str, Any] | None:
    listed = await engine.get("/networks", filters={"name": [name]})
    named = [network for network in listed or () if network["Name"] == name]
    return min(named, key=lambda network: network["Created"], default=None)


async def bridge_options(engine: Engine) -> dict[str, str]:
    """The engine applies its --mtu to the default bridge alone."""
    default = await _find(engine, "bridge") or {}
    mtu = (default.get("Options") or {}).get(_MTU)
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
        await engine.call("POST", "/networks/create", body, timeout=engine.timeout)
    except EngineError as error:  # Another harness may have been first.
        cause = str(error)
    if network := await _find(engine):
        return network
    raise StartFailed(
        f"The Docker network {_NAME!r} could not be made: {cause}. If the engine's address "
        'pools are used up, remove networks that you do not need, or use network="none".'
    )
