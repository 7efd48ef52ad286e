"""From the guest's error codes to exceptions. The guest picks from a fixed set, and no more."""

from __future__ import annotations

import errno
import os

from .._core.arguments import command_too_long
from .._core.errors import (
    FileTooLarge,
    SandboxError,
    SandboxFull,
    UnknownUser,
    Unsupported,
    printable,
)
from .._core.files import too_large
from .._core.requests import CommandRequest
from .._guest.tree import max_entries
from .call import Refused
from .channel import Channel

_ERRNO_BY_NAME = {name: number for number, name in errno.errorcode.items()}
_DESCRIPTIONS = {errno.EINVAL: "Not a regular file, or an invalid name"}


def download_too_large(path: str, max_bytes: int | None) -> FileTooLarge:
    return FileTooLarge(
        f"{path!r} is larger than max_bytes ({max_bytes}), or holds more than the "
        f"{max_entries(max_bytes or 0):,} entries which that allows. "
        "Raise it, or pass None for no limit."
    )


def _who(user: str | None) -> str:
    return "its default user" if user is None else f"the user or group {user!r}"


def unknown_user(sandbox: str, user: str | None) -> UnknownUser:
    return UnknownUser(
        f"Sandbox {sandbox} does not have {_who(user)}, so nothing was done. "
        "Add it to the image, or pass a numeric id."
    )


def cannot_switch(sandbox: str, user: str | None) -> Unsupported:
    return Unsupported(
        f"Sandbox {sandbox} is not allowed to act as {_who(user)}, so nothing was done. "
        "user_switching needs a guest that is root, with the id mapped in its namespace."
    )


def unmapped_id(sandbox: str, user: str | None) -> Unsupported:
    return Unsupported(
        f"Sandbox {sandbox} cannot act as {_who(user)}: its uid or one of its gids is not mapped "
        "in the sandbox's user namespace. Without root, the ids up to 65536 are usually mapped. "
        "Use one of those, or widen an engine's ranges in /etc/subuid and /etc/subgid."
    )


def translate(
    refused: Refused,
    channel: Channel,
    *,
    path: str,
    user: str | None,
    max_bytes: int | None = None,
    command: CommandRequest | None = None,
) -> Exception:
    message = refused.message
    code = message.get("code")
    number = _ERRNO_BY_NAME.get(str(message.get("errno")), errno.EIO)
    if code == "os":
        # In a tree, the entry at fault says more than the root does.
        entry = str(message.get("path"))
        culprit = entry if entry.startswith(path.rstrip("/") + "/") else path
        return OSError(number, _DESCRIPTIONS.get(number) or os.strerror(number), culprit)
    if code == "unknown_user":
        return unknown_user(channel.name, user)
    if code == "unmapped_id":
        return unmapped_id(channel.name, user)
    if code == "cannot_switch":
        return cannot_switch(channel.name, user)
    if code == "too_large":
        return too_large(path, max_bytes)
    if code == "arguments_too_long" and command:
        return command_too_long(command.argv, command.env)
    if code == "exhausted":
        return SandboxFull(
            f"Sandbox {channel.name} could not start the command, which did not run: "
            f"{os.strerror(number)}. End some of its processes, or raise its limits."
        )
    detail = printable(str(message.get("detail", code)), 80)
    return SandboxError(
        f"The guest of sandbox {channel.name} failed the call ({detail}). "
        "Create a new sandbox, and report this if it happens again."
    )
