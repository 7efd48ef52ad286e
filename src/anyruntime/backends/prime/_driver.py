"""Starts one sandbox, and holds the parts that talk to it. Importing this imports the SDK."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from prime_sandboxes import Sandbox as SandboxRecord
from prime_sandboxes import SandboxNotRunningError

from .. import (
    CommandRequest,
    Endpoint,
    PortRequest,
    Process,
    ReadRequest,
    Result,
    TransferRequest,
    WriteRequest,
)
from ..errors import (
    BackendUnavailable,
    CommandTimeout,
    SandboxError,
    SandboxGone,
    SandboxUnreachable,
    StartFailed,
    Unsupported,
    UnsupportedOption,
    printable,
)
from ..options import GIB, NetworkPolicy
from ..utils import as_tasks, progress
from . import _files as files
from ._account import Account, Credentials, PlatformError, repeated_on_500
from ._command import Command
from ._config import PrimeConfig
from ._helper import Helper, Identity, Reply
from ._jobs import PrimeJob
from ._lanes import Value
from ._network import PublicPorts, await_policy, set_policy
from ._process import PrimeProcess
from ._relay import Relay
from ._resources import SandboxResource
from ._sandbox import Sandbox
from ._snapshots import Snapshots, check_restorable
from ._users import Users

T = TypeVar("T")
R = TypeVar("R", ReadRequest, WriteRequest, TransferRequest)

_WAIT_FOR_STREAMS = 0.5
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


def _file_method(
    call: Callable[[Helper, Identity, R], Awaitable[T]],
) -> Callable[[Driver, R], Awaitable[T]]:
    """Make a method that does a file operation as the request's user, and counts as activity."""

    async def method(self: Driver, request: R) -> T:
        with self.sandbox.activity():
            return await call(self.helper, await self._identity(request.user), request)

    return method


class Driver:
    """It has the hooks of `Runtime` that act on the VM itself."""

    def __init__(self, config: PrimeConfig, name: str, credentials: Credentials) -> None:
        self._config, self._name, self._credentials = config, name, credentials
        self._resource = SandboxResource(credentials, name, config.start_timeout)
        self._account: Account | None = None

    async def start(self, on_end: Callable[[SandboxGone], None]) -> None:
        config = self._config
        self._account = account = await Account.acquire(self._credentials)
        if config.snapshot:
            await check_restorable(account, config.snapshot, config)
        created = await self._resource.create_from(account, config)
        await wait_until_running(account, created, config)
        self.sandbox = sandbox = Sandbox(account, created.id, self._name, config, on_end)
        self.helper = Helper(sandbox)
        self.snapshots, self.image = Snapshots(self.helper), created.docker_image
        self.relay, self.public_ports = Relay(self.helper), PublicPorts(sandbox, self._resource)
        # With Compose, the user and the workdir are the main service's.
        user, workdir = (None, "/") if config.compose else (config.user, config.workdir)
        try:
            self._users, self.workdir = await set_up(self.helper, user, workdir)
            await apply_options(config, self.as_root)
            if config.network != "open" and not config.compose:
                await await_policy(sandbox)
        except (SandboxGone, SandboxUnreachable) as error:
            raise StartFailed(f"Sandbox {self._name} could not be set up. {error}") from None
        self._default_user = user

    async def stop(self, why: SandboxGone) -> None:
        disconnecting = asyncio.create_task(self._disconnect(why))
        account, self._account = self._account, None
        try:
            # A stream that is still attached would take the delete for a fault, and reconnect.
            await asyncio.wait([disconnecting], timeout=_WAIT_FOR_STREAMS)
            await self._resource.remove()
            await disconnecting
            if hasattr(self, "sandbox"):
                await self.snapshots.close()
        finally:
            try:
                await disconnecting  # A loop that ends cancels this too.
            finally:
                if account:
                    await account.release()

    async def _disconnect(self, why: SandboxGone) -> None:
        if hasattr(self, "sandbox"):
            self.sandbox.end(why)
            await self.relay.close()
            await self.sandbox.close()

    async def _alive(self) -> bool:
        """The platform is asked first, as it would count a call to the sandbox as activity."""
        with suppress(BackendUnavailable):
            return await self.sandbox.check_running()
        with suppress(SandboxError):
            return (await self.helper.ask(self.helper.controller, "identify")).is_whole
        return False

    async def _identity(self, user: str | None) -> Identity:
        return await self._users.identity(user or self._default_user)

    async def _command(self, request: CommandRequest) -> Command:
        with self.sandbox.activity():
            return Command(self.helper, await self._identity(request.user), request)

    async def _run(self, request: CommandRequest) -> Result:
        return await (await self._start_job(request)).finish()

    async def as_root(self, script: str, timeout: float, *args: str) -> Result:
        """Run a script of ours. One that times out gives a failed result."""
        request = CommandRequest(
            argv=("sh", "-c", script, "sh", *args),
            cwd="/",
            env={},
            user="0",
            timeout=timeout,
            max_output=1024 * 1024,
        )
        try:
            return await self._run(request)
        except CommandTimeout as error:
            return error.result

    async def _start_job(self, request: CommandRequest) -> PrimeJob:
        return await PrimeJob(await self._command(request)).launch()

    async def _spawn(self, request: CommandRequest) -> Process:
        if request.pty:
            with self.sandbox.activity():
                identity = await self._identity(request.user)
            user = request.user or self._default_user
            return await self.relay.spawn(replace(request, user=user), identity)
        return await PrimeProcess(await self._command(request)).launch()

    _read = _file_method(files.read)
    _write = _file_method(files.write)
    _upload = _file_method(files.upload)
    _download = _file_method(files.download)

    async def _expose(self, request: PortRequest) -> Endpoint:
        return await self.relay.expose(request.port)

    async def _reach_host(self, request: PortRequest) -> Endpoint:
        return await self.relay.reach_host(request.port, request.at)

    async def set_network(self, policy: NetworkPolicy) -> None:
        with self.sandbox.activity():
            await set_policy(self.sandbox, policy)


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
