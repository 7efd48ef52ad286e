from __future__ import annotations

import os
import sys

import typer

from .._core.errors import ConfigError, SandboxError
from .cache import cache
from .cp import cp
from .exec import attach, exec_
from .images import images
from .inventory import gc, ls, snapshots
from .output import say
from .probe import matrix, probe
from .rm import rm
from .run import run, shell
from .top import top

BAD_USAGE = 2

app = typer.Typer(
    help="Run commands in sandboxes, and prove what each backend can do.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    # Its tracebacks can show local variables, and so the values of `env`.
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (probe, matrix, run, shell, exec_, attach, cp, ls, top, rm, gc):
    app.command(_command.__name__.removesuffix("_"))(_command)
app.add_typer(snapshots, name="snapshots")
app.add_typer(images, name="images")
app.add_typer(cache, name="cache")


def main() -> None:
    # If one of 0 to 2 is closed, the next socket would otherwise be taken for stdio.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(spare)
    try:
        app(prog_name="runtime")
    except (SandboxError, OSError) as error:
        say(f"error: {error}", "red", to_stderr=True)
        sys.exit(BAD_USAGE if isinstance(error, ConfigError) else 1)
