"""`runtime cp`."""

from __future__ import annotations

import os
import posixpath
from typing import Annotated

import typer

from .. import sync
from .._core.errors import ConfigError, SandboxError
from . import options
from .entering import UserOption, entered, search_to_enter
from .search import OnOption

_PATH_HELP = "A local path, or NAME:PATH in a sandbox."


def cp(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=_PATH_HELP)],
    target: Annotated[str, typer.Argument(metavar="TARGET", help=_PATH_HELP)],
    user: UserOption = None,
    spec: OnOption = None,
    settings: options.SetOption = None,
) -> None:
    """Copy a file or a folder out of a running sandbox, or into one."""
    (source_name, source), (target_name, target) = _split(source), _split(target)
    if bool(source_name) == bool(target_name):
        raise ConfigError(
            "Exactly one of the two paths must be in a sandbox, as NAME:PATH. "
            "Write a local path that holds a colon as ./a:b."
        )
    with entered(search_to_enter(spec, settings), source_name or target_name) as rt:
        (_download if source_name else _upload)(rt.bind(user=user), source, target)


def _split(argument: str) -> tuple[str, str]:
    """Return the sandbox's name, which is empty for a local path, and the path."""
    name, colon, path = argument.partition(":")
    return (name, path or ".") if name and colon and "/" not in name else ("", argument)


def _name_in_folder(source: str) -> str:
    """It comes from what the user typed, never from the sandbox. Empty is the folder itself."""
    name = posixpath.basename(source.rstrip("/"))
    return "" if name in (".", "..") else name


def _download(rt: sync.Runtime, source: str, target: str) -> None:
    if os.path.isdir(target) and (name := _name_in_folder(source)):
        target = os.path.join(target, name)
        # An earlier download may have left it, and this one would write wherever it leads.
        if os.path.islink(target) and os.path.isdir(target):
            raise SandboxError(
                f"{target} is a link to a folder. Remove it, or name the folder that you mean."
            )
    rt.download(source, target)


def _upload(rt: sync.Runtime, source: str, target: str) -> None:
    if (name := _name_in_folder(source)) and _is_folder(rt, target):
        target = posixpath.join(target, name)
    rt.upload(source, target)


def _is_folder(rt: sync.Runtime, path: str) -> bool:
    """An image need not have `test`. Only a folder has the entry ".", readable or not."""
    try:
        rt.read_bytes(posixpath.join(path, "."), max_bytes=1)
    except (IsADirectoryError, PermissionError):
        return True
    except OSError:  # The upload reports what matters of it.
        pass
    return False
