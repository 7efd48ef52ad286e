"""`runtime run` and `runtime shell`."""

from __future__ import annotations

from contextlib import ExitStack
from typing import NoReturn

import typer

from .. import sync
from .._core.capabilities import Capability
from . import options, stdio
from .output import progress


def run(
    spec: options.SpecArgument,
    command: stdio.CommandArgument,
    image: options.ImageOption = None,
    settings: options.SetOption = None,
) -> None:
    """Run one command in a new sandbox, with live stdio, and exit with its exit code."""
    rt = sync.create(options.configure(spec, options.parse_overrides(image, settings)))
    _exit_with(spec, rt, command)


def shell(
    spec: options.SpecArgument,
    command: stdio.ShellArgument = None,
    image: options.ImageOption = None,
    settings: options.SetOption = None,
) -> None:
    """Open an interactive shell in a new sandbox, which ends with it."""
    config = options.configure(spec, options.parse_overrides(image, settings))
    stdio.require_terminal("shell", instead="run")
    rt = sync.create(config, require={Capability.PTY})
    _exit_with(spec, rt, command or stdio.BEST_SHELL, pty=True)


def _exit_with(spec: str, rt: sync.Runtime, command: list[str], pty: bool = False) -> NoReturn:
    with stdio.failures_as_exit_code(), ExitStack() as stack:
        with progress(f"Starting {spec}"):
            stack.enter_context(rt)
        env = stdio.terminal_env(rt) if pty else None
        exit_code = stdio.relay(stack.enter_context(rt.spawn(command, env=env, pty=pty)), pty)
    raise typer.Exit(exit_code)
