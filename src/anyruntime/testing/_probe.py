"""Proving a runtime's flags by running the checks on it."""

from __future__ import annotations

import asyncio
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from .._core.capabilities import Capability
from .._core.errors import BackendUnavailable, MachineLacks, printable
from .._core.factory import Spec, create
from .._core.runtime import Runtime
from ._check import Check, CheckFailed, MissingProgram
from ._checks import CHECKS

CapabilityStatus = Literal["verified", "failed", "unavailable", "unsupported"]

_CHECKS_AT_ONCE = 4
_TIMED_COMMANDS = 21


@dataclass(frozen=True)
class CheckResult:
    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str | None
    seconds: float


@dataclass(frozen=True, kw_only=True)
class Report:
    type: str
    available: bool
    reason: str | None = None
    capabilities: dict[str, CapabilityStatus]
    checks: list[CheckResult] = field(default_factory=list)
    start_seconds: float | None = None
    command_seconds: float | None = None
    endpoint: str | None = None
    """Of a hosted service."""

    @property
    def ok(self) -> bool:
        return self.available and not any(check.status == "failed" for check in self.checks)


async def probe(
    spec: Spec, *, on_result: Callable[[CheckResult], object] | None = None, **options: Any
) -> Report:
    """Start a runtime, use each capability that it declares, and try each that it does not."""
    rt = create(spec, **options)
    if not rt.billed:  # A short limit would end the sandbox under the checks.
        rt = create(rt.config, lifetime=None, idle_timeout=None)
    report = await _probe(rt, on_result)
    return replace(report, endpoint=rt._platform_url())


async def _probe(rt: Runtime, on_result: Callable[[CheckResult], object] | None) -> Report:
    began = time.monotonic()
    try:
        await rt._check_available()
        await rt.start()
    except BackendUnavailable as error:
        return unavailable(rt.config.type, rt.capabilities.union(rt._why_lacking), str(error))
    except Exception as error:
        return Report(
            type=rt.config.type,
            available=True,
            capabilities=_statuses(rt.capabilities, "failed")
            | {flag.value: "unavailable" for flag in rt._why_lacking},
            checks=[_failure("start", error, began)],
        )
    started = CheckResult("start", "passed", None, _since(began))
    try:
        command_seconds = await _time_a_command(rt)
        results = await _run_checks(rt, on_result or (lambda _: None))
    finally:
        stopped = await _stop(rt)
    return Report(
        type=rt.config.type,
        available=True,
        capabilities={flag.value: _status(flag, rt, results) for flag in Capability},
        checks=[started, *results.values(), stopped],
        start_seconds=started.seconds,
        command_seconds=command_seconds,
    )


def unavailable(backend: str, declared: frozenset[Capability], reason: str) -> Report:
    statuses = _statuses(declared, "unavailable")
    return Report(type=backend, available=False, reason=reason, capabilities=statuses)


def _statuses(
    declared: frozenset[Capability], status: CapabilityStatus
) -> dict[str, CapabilityStatus]:
    return {flag.value: status if flag in declared else "unsupported" for flag in Capability}


async def _time_a_command(rt: Runtime) -> float | None:
    seconds = []
    try:
        for _ in range(_TIMED_COMMANDS):
            began = time.monotonic()
            await rt.run(["true"], timeout=30, check=True)
            seconds.append(time.monotonic() - began)
    except Exception:  # The checks will report it.
        return None
    return round(statistics.median(seconds), 6)


async def _run_checks(
    rt: Runtime, on_result: Callable[[CheckResult], object]
) -> dict[Check, CheckResult]:
    slots = asyncio.Semaphore(_CHECKS_AT_ONCE)

    async def run(check: Check) -> CheckResult:
        async with slots:
            result = await _run_check(check, rt)
        on_result(result)
        return result

    async with asyncio.TaskGroup() as group:
        tasks = {check: group.create_task(run(check)) for check in CHECKS if not check._blocks_loop}
    # One that blocks the event loop would upset the timing of the others, so it runs alone.
    return {
        check: await run(check) if check._blocks_loop else tasks[check].result() for check in CHECKS
    }


async def _run_check(check: Check, rt: Runtime) -> CheckResult:
    if reason := check._skip_reason_for(rt):
        remedies = (why for flag, why in rt._why_lacking.items() if flag in check.needs)
        return CheckResult(check.name, "skipped", next(remedies, reason), 0.0)
    began = time.monotonic()
    try:
        reason = await check._run_in(rt)
    except MissingProgram as error:
        return CheckResult(check.name, "skipped", str(error), _since(began))
    except Exception as error:
        failure = _failure(check.name, error, began)
        # This machine lacks what the capability takes, and the backend says so.
        is_absent = check.needs and isinstance(error, MachineLacks)
        return replace(failure, status="skipped", detail=str(error)) if is_absent else failure
    return CheckResult(check.name, "skipped" if reason else "passed", reason, _since(began))


async def _stop(rt: Runtime) -> CheckResult:
    began = time.monotonic()
    try:
        await rt.stop()
    except Exception as error:
        return _failure("stop", error, began)
    return CheckResult("stop", "passed", None, _since(began))


def _status(flag: Capability, rt: Runtime, results: dict[Check, CheckResult]) -> CapabilityStatus:
    seen = {
        r.status for check, r in results.items() if flag in check.needs or flag is check.refuses
    }
    if "failed" in seen:
        return "failed"
    if flag not in rt.capabilities:
        return "unavailable" if flag in rt._why_lacking else "unsupported"
    return "verified" if "passed" in seen else "unavailable"


def _failure(name: str, error: Exception, began: float) -> CheckResult:
    detail = str(error) if isinstance(error, CheckFailed) else f"{type(error).__name__}: {error}"
    return CheckResult(name, "failed", printable(detail), _since(began))


def _since(began: float) -> float:
    return round(time.monotonic() - began, 3)
