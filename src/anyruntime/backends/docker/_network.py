"""One bridge for every sandbox, on which containers cannot reach one another.

A network for each sandbox would use up a stock engine's address pools at about thirty.
"""

from __future__ import annotations

from typing import Any

from ..._core.errors import StartFailed
from ._engine import Engine, EngineError
from ._shared import shared

NETWORK = "anyruntime"
_ISOLATION = "com.docker.network.bridge.enable_icc"
_MTU = "com.docker.network.driver.mtu"


async def ensure_network(engine: Engine) -> str:
    """Return the network's id: before Engine 25, a race can give two networks one name."""
    network = await _find(engine) or await shared((engine.endpoint, NETWORK), lambda: _make(engine))
    if (network.get("Options") or {}).get(_ISOLATION) != "false":
        raise StartFailed(
            f"The Docker network {NETWORK!r} lets its containers reach one another. "
            f"Run `docker network rm {NETWORK}`, and it will be made afresh."
        )
    return str(network["Id"])


async def _find(engine: Engine, name: str = NETWORK) -> dict[str, Any] | None:
    listed = await engine.get("/networks", filters={"name": [name]})
    named = [network for network in listed or () if network["Name"] == name]
    return min(named, key=lambda network: network["Created"], default=None)


async def _make(engine: Engine) -> dict[str, Any]:
    options = {_ISOLATION: "false"}
    # The engine applies its --mtu to the default bridge alone.
    default = await _find(engine, "bridge") or {}
    if mtu := (default.get("Options") or {}).get(_MTU):
        options[_MTU] = mtu
    body = {"Name": NETWORK, "Driver": "bridge", "CheckDuplicate": True, "Options": options}
    cause = "it vanished"
    try:
        await engine.call("POST", "/networks/create", body, timeout=engine.timeout)
    except EngineError as error:  # Another harness may have been first.
        cause = str(error)
    if network := await _find(engine):
        return network
    raise StartFailed(
        f"The Docker network {NETWORK!r} could not be made: {cause}. If the engine's address "
        'pools are used up, remove networks that you do not need, or use network="none".'
    )
