"""A network for each sandbox.

Podman cannot keep the containers of one network apart, but it can keep networks apart, and its
stock address pools hold some 42,000 of them.
"""

from __future__ import annotations

from typing import Any

import tenacity

from ..._core.owner import NAME_LABEL, owner_labels
from ..docker._container import until_removed
from ..docker._engine import Engine, EngineError


async def create_network(engine: Engine, name: str, timeout: float) -> None:
    """Through Podman's own API, as the Docker one adds a resolver that no sandbox needs."""
    body = {
        "name": name,
        "driver": "bridge",
        "dns_enabled": False,
        "options": {"isolate": "strict"},
        "labels": owner_labels(name),
    }
    await engine.call("POST", "/libpod/networks/create", body, timeout=timeout)


async def remove_network(engine: Engine, name: str, timeout: float) -> bool:
    """Returns whether there was one. It is in use until Podman has removed its container."""
    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(
            lambda error: isinstance(error, EngineError) and "is being used" in str(error)
        ),
        wait=tenacity.wait_exponential(multiplier=0.02, max=0.5),
        stop=tenacity.stop_after_delay(timeout),
        reraise=True,
    )
    try:
        await retrying(engine.call, "DELETE", f"/networks/{name}", timeout=timeout)
    except EngineError as error:
        if error.status != 404:
            raise
        return False
    return True


async def list_networks(engine: Engine) -> list[dict[str, Any]]:
    listed = await engine.get("/libpod/networks/json", filters={"label": [NAME_LABEL]})
    return [found for found in listed if found["labels"][NAME_LABEL] == found["name"]]


async def remove_orphan(at: dict[str, Any], name: str, in_doubt: bool) -> None:
    """Run by the watchdog. A network in doubt may be on its way still."""

    async def attempt(engine: Engine) -> bool:
        return await remove_network(engine, name, engine.timeout) or not in_doubt

    await until_removed(at, attempt)
