"""`runtime top`."""

from __future__ import annotations

import asyncio
import resource
import sys
import time
from contextlib import aclosing, suppress
from dataclasses import asdict
from typing import Annotated

import typer
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from .._core.arguments import parse_duration
from .._core.errors import ConfigError, printable
from . import options
from .inventory import (
    AnySpec,
    LabelOption,
    age_of,
    label_filter,
    sandbox_json,
    say_skipped,
    users_labels,
)
from .monitor import Meter, Monitor
from .output import brief_age, make_table, megabytes, print_json, print_table, say
from .search import unbilled_configs
from .stdio import exit_on_signals

IntervalOption = Annotated[
    str, typer.Option("--interval", metavar="DURATION", help="The time between two readings.")
]
OnceOption = Annotated[bool, typer.Option("--once", help="Print one table, and exit.")]

_HEADER = ["type", "name", "age", "cpu", "memory", "procs", "labels"]
_SHORTEST_INTERVAL = 0.1
_REDRAW_EVERY = 0.5
# The summary, the header and the rule below it take these.
_LINES_ABOVE_ROWS = 3
_WANTED_DESCRIPTORS = 65536


def top(
    spec: AnySpec = None,
    labels: LabelOption = None,
    interval: IntervalOption = "2s",
    once: OnceOption = False,
    settings: options.SetOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Show a live table of anyruntime's sandboxes, with their CPU, memory and labels."""
    seconds = parse_duration(interval, "--interval") or 0
    if seconds < _SHORTEST_INTERVAL:
        raise ConfigError(f"--interval must be at least {_SHORTEST_INTERVAL:g} s.")
    is_wanted, overrides = label_filter(labels), options.parse_overrides(None, settings)
    configs = (
        [options.configure(spec, overrides)] if spec else unbilled_configs(overrides, say_skipped)
    )
    _allow_many_connections()
    monitor, console = Monitor(configs, is_wanted), Console()
    has_screen = sys.stdout.isatty() and console.is_terminal and not console.is_dumb_terminal
    if has_screen and not (once or as_json):
        live = Live(console=console, screen=True, auto_refresh=False)
        with suppress(KeyboardInterrupt), exit_on_signals(), live:
            asyncio.run(_follow(monitor, seconds, live, is_named=bool(spec)))
    else:
        asyncio.run(_print_once(monitor, seconds, as_json, is_named=bool(spec)))


def _allow_many_connections() -> None:
    """Each sandbox takes a descriptor, and the usual soft limit is 1024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_DESCRIPTORS if hard < 0 else min(hard, _WANTED_DESCRIPTORS)
    if 0 <= soft < wanted:
        with suppress(OSError, ValueError):  # macOS has a further cap of its own.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


async def _print_once(monitor: Monitor, interval: float, as_json: bool, *, is_named: bool) -> None:
    async with aclosing(monitor):
        await monitor.refresh_and_wait()
        if monitor.meters:  # A rate takes two readings.
            await asyncio.sleep(interval)
            await monitor.refresh_and_wait()
        for backend, error in monitor.failures.items():
            if is_named:
                raise error
            say_skipped(backend, error)
        if as_json:
            print_json(sandboxes=[*map(_as_json, monitor.meters)])
        elif monitor.meters:
            print_table(_HEADER, [*map(_row, _busiest_first(monitor))])
        else:
            say("No sandboxes.")


async def _follow(monitor: Monitor, interval: float, live: Live, *, is_named: bool) -> None:
    """Draw on a clock of our own, so that the table never waits for an answer."""
    async with aclosing(monitor):
        while True:
            monitor.refresh()
            next_refresh = time.monotonic() + interval
            while (left := next_refresh - time.monotonic()) > 0:
                await asyncio.sleep(min(left, _REDRAW_EVERY))
                live.update(_screen(monitor, live.console.height, is_named), refresh=True)


def _screen(monitor: Monitor, height: int, is_named: bool) -> Group:
    meters, failures = _busiest_first(monitor), monitor.failures
    # The one backend that was asked for deserves its reason. Others are often just not installed.
    notes = [Text(printable(str(error)), style="red") for error in failures.values() if is_named]
    shown = meters[: max(0, height - _LINES_ABOVE_ROWS)]
    summary = f"{len(meters)} sandbox{'' if len(meters) == 1 else 'es'}"
    if len(shown) < len(meters):
        summary += f", of which the {len(shown)} busiest fit"
    if failures:
        summary += f". Skipped {', '.join(sorted(failures))}"
    table = make_table(_HEADER, [*map(_row, shown)])
    table.collapse_padding, table.pad_edge = True, False
    table.expand, table.columns[-1].ratio = True, 1  # Only the labels give way on a narrow screen.
    for column in table.columns:
        column.no_wrap, column.overflow = True, "ellipsis"
    return Group(Text(f"{summary}. Ctrl-C quits.", no_wrap=True), *notes, table)


def _busiest_first(monitor: Monitor) -> list[Meter]:
    """Whole percents are compared, so that idle sandboxes keep their places."""
    return sorted(monitor.meters, key=lambda meter: -round(meter.cpu_percent or 0))


def _row(meter: Meter) -> list[str]:
    sandbox, usage, cpu = meter.sandbox, meter.usage, meter.cpu_percent
    return [
        sandbox.type,
        sandbox.name,
        brief_age(age_of(sandbox)),
        "-" if cpu is None else f"{cpu:.0f}%",
        "-" if usage.memory_bytes is None else megabytes(usage.memory_bytes),
        "-" if usage.processes is None else str(usage.processes),
        users_labels(sandbox) or "-",
    ]


def _as_json(meter: Meter) -> dict[str, object]:
    cpu = None if meter.cpu_percent is None else round(meter.cpu_percent, 1)
    figures = {"cpu_percent": cpu, **asdict(meter.usage), "problem": meter.problem}
    return sandbox_json(meter.sandbox) | figures
