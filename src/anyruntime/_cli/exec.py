"""`runtime exec` and `runtime attach`."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Annotated, NoReturn

import typer

from .._core.capabilities import Capability
from .._core.errors import ConfigError
from . import options, stdio
from .entering import UserOption, entered, search_to_enter
from .search import NameArgument, OnOption, Search

CwdOption = Annotated[
    str | None, typer.Option("--cwd", metavar="PATH", help="Run here, not in the workdir.")
]
EnvOption = Annotated[
    list[str] | None,
    typer.Option("--env", "-e", metavar="NAME=VALUE", help="Set a variable for this command."),
]


def exec_(
    name: NameArgument,
    command: stdio.CommandArgument,
    user: UserOption = None,
    cwd: CwdOption = None,
    env: EnvOption = None,
    spec: OnOption = None,
    settings: options.SetOption = None,
) -> None:
    """Run one command in a running sandbox, with live stdio, and exit with its exit code."""
    _exit_with(search_to_enter(spec, settings), name, command, user, cwd, _variables(env))


def attach(
    name: NameArgument,
    command: stdio.ShellArgument = None,
    user: UserOption = None,
    cwd: CwdOption = None,
    env: EnvOption = None,
    spec: OnOption = None,
    settings: options.SetOption = None,
) -> None:
    """Open an interactive shell in a running sandbox, which goes on afterwards."""
    search = search_to_enter(spec, settings)
    stdio.require_terminal("attach", instead="exec")
    _exit_with(search, name, command or stdio.BEST_SHELL, user, cwd, _variables(env), pty=True)


def _variables(given: list[str] | None) -> dict[str, str]:
    parts = [text.partition("=") for text in given or ()]
    if not all(name and equals for name, equals, _ in parts):
        raise ConfigError("--env takes NAME=VALUE, such as --env DEBUG=1.")
    return {name: value for name, _, value in parts}


def _exit_with(
    search: Search,
    name: str,
    command: list[str],
    user: str | None,
    cwd: str | None,
    env: dict[str, str],
    pty: bool = False,
) -> NoReturn:
    required = {Capability.PTY} if pty else set()
    with stdio.failures_as_exit_code(), entered(search, name, required) as rt, ExitStack() as kill:
        env = stdio.terminal_env(rt) | env if pty else env
        process = kill.enter_context(rt.spawn(command, user=user, cwd=cwd, env=env, pty=pty))
        exit_code = stdio.relay(process, pty)
        kill.pop_all()  # What a finished command has left in the background stays, as with `run()`.
    raise typer.Exit(exit_code)
