"""Getting to know a fresh sandbox, and giving it the helper."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from .. import SandboxUnreachable, StartFailed
from ..utils import printable
from ._helper import Helper, Identity, Reply
from ._lanes import Value
from ._users import Users

_PARENTS = ("/var/lib", "/var/tmp", "/tmp")


async def set_up(helper: Helper, user: str | None, workdir: str | None) -> tuple[Users, str]:
    """Also returns the workdir."""
    box = helper.box
    survey = await helper.ask(Identity(uid=None), "survey")
    helper.abilities = frozenset(survey.header[2:])
    default = helper.controller = _identity(survey)
    if default.uid is None or not helper.abilities >= {"bash4", "tag"}:
        raise StartFailed(
            f"Sandbox {box.name} lacks what commands take on Prime. "
            "Use an image with bash 4 or newer, and coreutils or BusyBox."
        )
    if default.uid != 0:
        with suppress(SandboxUnreachable):  # The image may have no such account.
            root = _identity(await helper.ask(Identity(uid=None, account="root"), "survey"))
            helper.controller = replace(root, account="root") if root.uid == 0 else default
    admission: dict[str, Value] = {
        "owner": helper.controller.uid,
        "secret": helper.secret(helper.controller),
    }
    if box.config.snapshot and not (await helper.ask(helper.controller, "disinherit")).is_whole:
        raise StartFailed(
            f"Sandbox {box.name} could not be rid of what anyruntime's helper left in its "
            "snapshot, under /var/lib/anyruntime-*. Take the snapshot again, of a new sandbox."
        )
    installed = await helper.ask(helper.controller, "install", {"name": box.name, **admission})
    if not installed.is_whole or installed.word(0) not in _PARENTS:
        raise StartFailed(
            f"Sandbox {box.name} cannot be written to under any of {', '.join(_PARENTS)}. "
            "Raise `disk_gb`, or use another image."
        )
    helper.base = f"{installed.word(0)}/{box.name}"
    users = Users(helper, default)
    await users.admit(default)
    owner = await users.identity(user)
    found = survey.stdout.decode(errors="surrogateescape")
    fallback = box.config.fallback_workdir
    workdir = workdir or (found if found.startswith("/") and "\0" not in found else fallback)
    arguments = {"path": workdir, "owner": f"{owner.uid}:{owner.gid}"}
    made = await helper.ask(helper.controller, "make_workdir", arguments)
    if not made.is_whole:
        raise StartFailed(
            f"The workdir {printable(workdir)} could not be created: "
            f"{made.os_error(workdir).strerror}. "
            "Set `workdir` to a folder that exists or can be made."
        )
    return users, workdir


def _identity(survey: Reply) -> Identity:
    ids = [int(word) for word in survey.header[:2] if word.isdecimal()]
    return Identity(uid=ids[0], gid=ids[1]) if len(ids) == 2 else Identity(uid=None)
