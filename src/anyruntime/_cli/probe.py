"""`runtime probe` and `runtime matrix`."""

from __future__ import annotations

import asyncio
from collections import Counter
from dataclasses import asdict
from typing import Annotated

import typer

from .._core.capabilities import Capability, parse_capabilities
from .._core.config import RuntimeConfig
from .._core.errors import BackendUnavailable
from .._core.factory import backend_class
from .._core.registry import backend_names
from ..testing import CHECKS, CheckResult, Report
from ..testing import probe as probe_runtime
from ..testing._probe import unavailable
from . import options
from .output import print_json, print_table, progress, say

# Each name has a config to probe, or a report of why it cannot be.
_Targets = list[tuple[str, RuntimeConfig | Report]]


def probe(
    specs: Annotated[
        list[str] | None, typer.Argument(metavar="[SPEC]...", help=options.SPEC_HELP)
    ] = None,
    require: Annotated[
        list[str] | None, typer.Option(metavar="CAP", help="Fail unless this is verified.")
    ] = None,
    image: options.ImageOption = None,
    settings: options.SetOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Start each runtime and prove its capabilities by using them.

    With no SPEC, probes every backend that is free to start, and pulls nothing.
    """
    required = parse_capabilities(name for names in require or () for name in names.split(","))
    overrides = options.parse_overrides(image, settings)
    targets = _named(specs, overrides) if specs else _every_backend(overrides)
    reports = [
        (name, target if isinstance(target, Report) else _probe(name, target))
        for name, target in targets
    ]
    # Of backends that were not named, one that is not there is no failure.
    judged = [(name, report) for name, report in reports if specs or report.available]
    unmet = [
        f"{name}: {flag} is required, but is {report.capabilities[flag]}."
        for name, report in judged
        for flag in sorted(required)
        if report.capabilities[flag] != "verified"
    ]
    if as_json:
        print_json(runtimes=[{**asdict(report), "spec": name} for name, report in reports])
    else:
        _print_reports(reports)
    for line in unmet:
        say(line, "red", to_stderr=True)
    raise typer.Exit(0 if not unmet and all(report.ok for _, report in judged) else 1)


def _named(specs: list[str], overrides: options.Overrides) -> _Targets:
    targets: _Targets = []
    for spec in specs:
        try:
            targets.append((spec, options.configure(spec, overrides)))
        except BackendUnavailable as error:
            targets.append((spec, unavailable(spec, frozenset(), str(error))))
    return targets


def _every_backend(overrides: options.Overrides) -> _Targets:
    targets: _Targets = []
    for name in backend_names():
        try:
            backend = backend_class(name)
        except BackendUnavailable as error:
            targets.append((name, unavailable(name, frozenset(), str(error))))
            continue
        if backend.billed:
            reason = f"Its sandboxes are billed, so none was started. Run `runtime probe {name}`."
            targets.append((name, unavailable(name, backend.capabilities, reason)))
        else:
            offline = [("pull", None, "never"), *overrides]
            targets.append((name, options.configure_where_possible(name, offline)))
    options.check_all_taken(overrides, [t for _, t in targets if not isinstance(t, Report)])
    return targets


def _probe(name: str, config: RuntimeConfig) -> Report:
    finished: list[CheckResult] = []
    with progress(f"{name}: starting") as show:

        def on_result(result: CheckResult) -> None:
            finished.append(result)
            show(f"{name}: {len(finished)} of {len(CHECKS)} checks ({result.name})")

        return asyncio.run(probe_runtime(config, on_result=on_result))


def _print_reports(reports: list[tuple[str, Report]]) -> None:
    columns = [report for _, report in reports]
    rows = [[flag.value, *(r.capabilities[flag] for r in columns)] for flag in Capability]
    rows.append(["start", *(_milliseconds(r.start_seconds, 0) for r in columns)])
    rows.append(["command", *(_milliseconds(r.command_seconds, 1) for r in columns)])
    rows.append(["checks", *map(_tally, columns)])
    print_table(["", *(name for name, _ in reports)], rows)
    for name, report in reports:
        if report.endpoint:
            say(f"{name}: probed {report.endpoint}")
        if not report.available:
            say(f"{name} is unavailable. {report.reason}", "yellow")
        for check in report.checks:
            if check.status == "failed":
                say(f"{name}: {check.name} failed: {check.detail}", "red")
        for detail, count in _left_out(report).items():
            say(f"{name}: skipped {count} of the checks: {detail}", "yellow")


def _left_out(report: Report) -> Counter[str | None]:
    """Why checks that apply to this runtime were skipped."""
    declared = frozenset(f for f in Capability if report.capabilities[f] != "unsupported")
    applying = {check.name for check in CHECKS if not check.skip_reason(declared)}
    return Counter(c.detail for c in report.checks if c.status == "skipped" and c.name in applying)


def _tally(report: Report) -> str:
    counts = Counter(check.status for check in report.checks)
    parts = [f"{counts[status]} {status}" for status in ("passed", "failed") if counts[status]]
    return ", ".join(parts) or "-"


def _milliseconds(seconds: float | None, digits: int) -> str:
    return "-" if seconds is None else f"{seconds * 1000:.{digits}f} ms"


def matrix(as_json: options.JsonOption = False) -> None:
    """Show the capabilities that each backend declares. Starts nothing."""
    declared = {}
    for name in backend_names():
        try:
            declared[name] = backend_class(name).capabilities
        except BackendUnavailable as error:
            say(str(error), "yellow", to_stderr=True)
    if as_json:
        print_json(
            runtimes=[
                {"type": name, "capabilities": {flag.value: flag in flags for flag in Capability}}
                for name, flags in declared.items()
            ]
        )
    else:
        rows = [
            [f.value, *("yes" if f in d else "no" for d in declared.values())] for f in Capability
        ]
        print_table(["", *declared], rows)
