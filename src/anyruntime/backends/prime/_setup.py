"""Getting to know a fresh sandbox, and giving it the helper."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from .. import Result, SandboxUnreachable, StartFailed, Unsupported, UnsupportedOption
from ..options import GIB
from ..utils import printable
from ._config import PrimeConfig
from ._helper import Helper, Identity, Reply
from ._lanes import Value
from ._users import Users

_PARENTS = ("/var/lib", "/var/tmp", "/tmp")
_MOUNT_SHM = 'mkdir -p /dev/shm && mount -t tmpfs -o "size=$1,mode=1777,nosuid,nodev" shm /dev/shm'
_MOUNT_HOSTS = """
: >>/etc/hosts && copy=$(mktemp /tmp/hosts.XXXXXX) && chmod 644 "$copy" &&
    cat /etc/hosts >"$copy" && printf '\\n%s\\n' "$1" >>"$copy" &&
    mount -o bind "$copy" /etc/hosts && rm "$copy"
"""
_MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}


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


async def apply_options(config: PrimeConfig, as_root: Callable[..., Awaitable[Result]]) -> None:
    """Give a running VM the options of a container.

    They are mounts, so they hold for every command and stay out of a snapshot, as on Docker.
    """

    async def apply(option: str, script: str, *args: str) -> str:
        try:
            result = await as_root(script, config.start_timeout, *args)
            if result.ok:
                return result.stdout.strip()
            cause = printable(result.stderr.strip(), 300) or "it took too long"
        except Unsupported as error:
            cause = str(error)
        raise UnsupportedOption(
            f"Prime could not honour {option!r} in {config._origin()}: {cause.rstrip('.')}. "
            "Drop it, or use an image that has a root user and `mount`.",
            option,
        )

    if config.shm_gb:
        # A size of 0 would mean no limit.
        await apply("shm_gb", _MOUNT_SHM, str(max(1, round(config.shm_gb * GIB))))
    if hosts := config.extra_hosts:
        await apply("extra_hosts", _MOUNT_HOSTS, "\n".join(f"{hosts[h]}\t{h}" for h in hosts))
    if config.snapshot and config.platform:  # A restore cannot ask for an architecture.
        machine = await apply("platform", "uname -m")
        if machine != _MACHINES[str(config._arch())]:
            raise StartFailed(
                f"The snapshot {config.snapshot} is for {printable(machine, 20)}, not for "
                f"{config.platform}. Leave `platform` out."
            )
