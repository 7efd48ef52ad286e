"""Whether a service has started, from the engine's description of its container."""

from __future__ import annotations

from typing import Any

from .._core.errors import StartFailed, printable
from .._engine.attach import Demultiplexer
from .._engine.client import Engine, EngineError

Inspected = dict[str, Any]

_DEFAULT_CHECK_NS = 30 * 10**9
_DEFAULT_RETRIES = 3
# With the engine's back-off, that leaves some 25 s for a service that waits for another.
_TOO_MANY_RESTARTS = 9
_QUOTED_LINES = 30


def health_status(container: Inspected) -> str | None:
    status: str | None = (container["State"].get("Health") or {}).get("Status")
    return status


def health_budget(container: Inspected) -> float:
    """The most seconds that its health check can take to reach a verdict."""
    check = container["Config"].get("Healthcheck") or {}
    if (check.get("Test") or ["NONE"])[0] == "NONE":
        return 0.0
    one_try = sum(check.get(key) or _DEFAULT_CHECK_NS for key in ("Interval", "Timeout"))
    tries = 1 + (check.get("Retries") or _DEFAULT_RETRIES)
    return float(check.get("StartPeriod", 0) + tries * one_try) / 1e9


def failure(container: Inspected, is_main: bool) -> str | None:
    state = container["State"]
    if state["Status"] in ("exited", "dead"):
        if state["ExitCode"] or is_main:
            cause = "ran out of memory" if state.get("OOMKilled") else "exited"
            advice = "" if state["ExitCode"] else ", and the main service must keep running"
            return f"{cause} with code {state['ExitCode']}{advice}"
    elif container["RestartCount"] >= _TOO_MANY_RESTARTS:
        return "keeps restarting"
    elif state.get("Error"):
        return f"could not start: {printable(state['Error'])}"
    elif health_status(container) == "unhealthy" and state["Status"] == "running":
        last = (state["Health"].get("Log") or [{}])[-1].get("Output", "")
        return f"is unhealthy ({printable(last, 500) or 'its check printed nothing'})"
    return None


def is_ready(container: Inspected) -> bool:
    status = container["State"]["Status"]
    return status == "exited" or (status == "running" and health_status(container) != "starting")


async def start_failed(engine: Engine, name: str, container: Inspected, why: str) -> StartFailed:
    query = {"stdout": 1, "stderr": 1, "tail": _QUOTED_LINES}
    path = f"/containers/{container['Id']}/logs"
    try:
        async with engine.deadline(), engine.exchange("GET", path, query) as response:
            log = await response.aread()
    except EngineError:  # Its log driver keeps none.
        log = b""
    if not container["Config"]["Tty"]:
        log = Demultiplexer(merge=True).feed(log)
    quoted = printable(log.decode(errors="replace"), 4000)
    ending = f"Its log ends:\n{quoted}" if quoted else "Its log is empty."
    return StartFailed(f"Service {name} {why}. Mend it in the Compose file. {ending}")
