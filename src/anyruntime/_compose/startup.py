"""Wait for a project to come up. Compose's own `--wait` would fail a one-shot's exit."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from .._core.errors import StartFailed, printable
from .._core.programs import ProgramFailed
from .._core.tasks import cancel_all, gather_or_cancel, start_task
from .._engine.attach import Demultiplexer
from .._engine.client import Engine, EngineError
from .plan import Plan

Inspected = dict[str, Any]
Containers = dict[str, Inspected]

_DEFAULT_CHECK_NS = 30 * 10**9
_DEFAULT_RETRIES = 3
# With the engine's back-off, that leaves some 25 s for a service that waits for another.
_TOO_MANY_RESTARTS = 9
_QUOTED_LINES = 30
_POLL_INTERVAL = 0.1
# A service with no health check has started if it lasts this long, or exits with 0.
_SETTLING_TIME = 1.0
# These never end, so a service that is seen to run one need not be watched for that long.
_IDLE_COMMANDS = ("tail -f /dev/null", "sleep infinity")


def _health_status(container: Inspected) -> str | None:
    status: str | None = (container["State"].get("Health") or {}).get("Status")
    return status


def health_budget(container: Inspected) -> float:
    """Return the most seconds that a container's health check can take to reach a verdict."""
    check = container["Config"].get("Healthcheck") or {}
    if (check.get("Test") or ["NONE"])[0] == "NONE":
        return 0.0
    one_try = sum(check.get(key) or _DEFAULT_CHECK_NS for key in ("Interval", "Timeout"))
    tries = 1 + (check.get("Retries") or _DEFAULT_RETRIES)
    return float(check.get("StartPeriod", 0) + tries * one_try) / 1e9


def _why_failed(container: Inspected, is_main: bool) -> str | None:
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
    elif _health_status(container) == "unhealthy" and state["Status"] == "running":
        last = (state["Health"].get("Log") or [{}])[-1].get("Output", "")
        return f"is unhealthy ({printable(last, 500) or 'its check printed nothing'})"
    return None


def _is_ready(container: Inspected) -> bool:
    status = container["State"]["Status"]
    return status == "exited" or (status == "running" and _health_status(container) != "starting")


async def _start_failed(engine: Engine, name: str, container: Inspected, why: str) -> StartFailed:
    query = {"stdout": 1, "stderr": 1, "tail": _QUOTED_LINES}
    path = f"/containers/{container['Id']}/logs"
    try:
        log = (await engine.request("GET", path, query)).content
    except EngineError:  # Its log driver keeps none.
        log = b""
    if not container["Config"]["Tty"]:
        log = Demultiplexer().feed(log)
    quoted = printable(log.decode(errors="replace"), 4000)
    ending = f"Its log ends:\n{quoted}" if quoted else "Its log is empty."
    return StartFailed(f"Service {name} {why}. Mend it in the Compose file. {ending}")


async def inspect_services(engine: Engine, plan: Plan, timeout: float) -> Containers:
    """An engine describes a starting container only after the start, so `timeout` covers that."""
    paths = (f"/containers/{plan.container_name(name)}/json" for name in plan.services)
    answers = await gather_or_cancel(engine.get(path, timeout=timeout) for path in paths)
    found = dict(zip(plan.services, answers, strict=True))
    for name in (name for name in found if found[name] is None):
        raise StartFailed(f"The container of service {name} was removed. Start again.")
    return found


async def bring_up(
    engine: Engine,
    plan: Plan,
    compose_start: Coroutine[Any, Any, None],
    on_poll: Callable[[Containers], Awaitable[None]],
    allowed: float,
) -> Containers:
    now = asyncio.get_running_loop().time
    give_up_at = settled_at = now() + allowed
    settling: dict[str, str] = {}
    starting = start_task(compose_start)
    try:
        while True:
            has_started_all = starting.done()
            patience = max(give_up_at - now(), engine.timeout)
            containers = await inspect_services(engine, plan, patience)
            for name, container in containers.items():
                if why := _why_failed(container, is_main=name == plan.main):
                    raise await _start_failed(engine, name, container, why)
            if has_started_all:  # This comes second, as a service's own failure says more.
                starting.result()
            await on_poll(containers)
            waiting = [name for name, found in containers.items() if not _is_ready(found)]
            # A service that has restarted must settle afresh.
            starts = {name: found["State"]["StartedAt"] for name, found in containers.items()}
            if waiting or not has_started_all or starts != settling:
                settling, settled_at = starts, now() + _SETTLING_TIME
            is_ready = has_started_all and not waiting
            if is_ready and (now() >= settled_at or await _need_no_settling(engine, containers)):
                return containers
            if now() > give_up_at:
                states = {name: containers[name]["State"] for name in waiting or containers}
                name = min(states, key=lambda name: states[name]["Status"] == "created")
                why = f"was not ready in {allowed:g} s (`start_timeout` and the health checks)"
                raise await _start_failed(engine, name, containers[name], why)
            if has_started_all:
                await asyncio.sleep(_POLL_INTERVAL)
            else:
                await asyncio.wait([starting], timeout=_POLL_INTERVAL)
    except ProgramFailed as error:
        raise StartFailed(f"Compose could not start the project: {error}. Mend the file.") from None
    finally:
        await cancel_all([starting])


async def _need_no_settling(engine: Engine, containers: Containers) -> bool:
    """Return whether each running service has a health check, or runs an idle command."""
    commands = {
        c["Id"]: re.sub(r"^(/bin/)?(ba)?sh -c ", "", " ".join([c["Path"], *c["Args"]]))
        for c in containers.values()
        if c["State"]["Running"] and not _health_status(c)
    }
    if not all(command in _IDLE_COMMANDS for command in commands.values()):
        return False
    return all(await gather_or_cancel(_runs(engine, *pair) for pair in commands.items()))


async def _runs(engine: Engine, container: str, command: str) -> bool:
    """A container with an init counts as running before its own command has been found."""
    try:
        listing = await engine.get(f"/containers/{container}/top") or {}
    except EngineError:  # It has exited, or the engine's host has no `ps`.
        return False
    return any(process[-1] == command for process in listing.get("Processes") or ())
