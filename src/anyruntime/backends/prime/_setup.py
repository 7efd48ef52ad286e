"""From a created sandbox to a usable one: the wait, the helper's install, and the options."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from prime_sandboxes import Sandbox as SandboxRecord
from prime_sandboxes import SandboxNotRunningError

from .. import Result
from ..errors import SandboxUnreachable, StartFailed, Unsupported, UnsupportedOption, printable
from ..options import GIB
from ..utils import as_tasks, progress
from ._account import Account, PlatformError, repeated_on_500
from ._config import PrimeConfig
from ._helper import Helper, Identity, Reply
from ._lanes import Value
from ._users import Users

# The pause between checks on an image's build grows from the first of these to the second.
_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 15.0
_PARENTS = ("/var/lib", "/var/tmp", "/tmp")
_MOUNT_SHM = 'mkdir -p /dev/shm && mount -t tmpfs -o "size=$1,mode=1777,nosuid,nodev" shm /dev/shm'
_MOUNT_HOSTS = """
: >>/etc/hosts && copy=$(mktemp /tmp/hosts.XXXXXX) && chmod 644 "$copy" &&
    cat /etc/hosts >"$copy" && printf '\\n%s\\n' "$1" >>"$copy" &&
    mount -o bind "$copy" /etc/hosts && rm "$copy"
"""
_MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}


async def wait_until_running(account: Account, created: SandboxRecord, config: PrimeConfig) -> None:
    """The first use of an image builds a VM image, which has a deadline of its own."""
    client, now = account.client, asyncio.get_running_loop().time
    longest = config.start_timeout + config.build_timeout

    async def wait() -> None:
        try:
            await client.wait_for_creation(
                created.id, max_attempts=int(longest) + 1, image_build_timeout_seconds=int(longest)
            )
        except SandboxNotRunningError as error:
            raise StartFailed(
                f"Prime could not start {config._origin()}: {account.redact(error)}. "
                "Check that the image exists, that Prime may pull it, and that it has /bin/bash."
            ) from None

    # One failed request for a status would otherwise fail all the starts in its batch.
    @repeated_on_500
    async def wait_with_retries() -> None:
        await account.call("start the sandbox", wait(), longest)

    began = counted_from = now()
    latest, pause = created, _FIRST_PAUSE
    async with as_tasks(wait_with_retries()) as (waiting,):
        while True:
            if latest.status == "PENDING" and latest.pending_image_build_id:
                counted_from = now()
                if now() - began > config.build_timeout:
                    raise _too_slow(config, "build a VM image", "build_timeout")
                progress.info(
                    "Prime is building a VM image of %s, which happens once and can take 10 "
                    "minutes (%.0f s so far)",
                    config._origin(),
                    now() - began,
                )
            elif now() - counted_from >= config.start_timeout:
                raise _too_slow(config, "start a sandbox", "start_timeout")
            await asyncio.wait([waiting], timeout=min(pause, config.start_timeout))
            if waiting.done():
                return waiting.result()
            pause = min(2 * pause, _LONGEST_PAUSE)
            with suppress(PlatformError):
                latest = await account.call("show it", client.get(created.id), pause)


def _too_slow(config: PrimeConfig, action: str, option: str) -> StartFailed:
    return StartFailed(
        f"Prime did not {action} of {config._origin()} in {getattr(config, option):g} s. "
        f"Try again, or raise `{option}`."
    )


async def set_up(helper: Helper, user: str | None, workdir: str | None) -> tuple[Users, str]:
    """Install the helper and make the workdir. Return the sandbox's users and that workdir."""
    sandbox = helper.sandbox
    survey = await helper.ask(Identity(uid=None), "survey")
    helper.abilities = frozenset(survey.header[2:])
    default = helper.controller = _identity(survey)
    if default.uid is None or not helper.abilities >= {"bash4", "tag"}:
        raise StartFailed(
            f"Sandbox {sandbox.name} lacks what commands take on Prime. "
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
    if sandbox.config.snapshot and not (await helper.ask(helper.controller, "disinherit")).is_whole:
        raise StartFailed(
            f"Sandbox {sandbox.name} could not be rid of what anyruntime's helper left in its "
            "snapshot, under /var/lib/anyruntime-*. Take the snapshot again, of a new sandbox."
        )
    installed = await helper.ask(helper.controller, "install", {"name": sandbox.name, **admission})
    if not installed.is_whole or installed.word(0) not in _PARENTS:
        raise StartFailed(
            f"Sandbox {sandbox.name} cannot be written to under any of {', '.join(_PARENTS)}. "
            "Raise `disk_gb`, or use another image."
        )
    helper.base = f"{installed.word(0)}/{sandbox.name}"
    users = Users(helper, default)
    await users.admit(default)
    owner = await users.identity(user)
    found = survey.stdout.decode(errors="surrogateescape")
    fallback = sandbox.config.fallback_workdir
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
