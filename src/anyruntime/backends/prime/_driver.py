"""Starts one sandbox, and holds the parts that talk to it. Importing this imports the SDK."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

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
)
from ..options import NetworkPolicy
from . import _files as files
from ._account import Account, Credentials
from ._command import Command
from ._config import PrimeConfig
from ._helper import Helper, Identity
from ._jobs import PrimeJob
from ._network import PublicPorts, await_policy, set_policy
from ._process import PrimeProcess
from ._relay import Relay
from ._resources import SandboxResource
from ._sandbox import Sandbox
from ._setup import apply_options, set_up, wait_until_running
from ._snapshots import Snapshots, check_restorable

T = TypeVar("T")
R = TypeVar("R", ReadRequest, WriteRequest, TransferRequest)

_WAIT_FOR_STREAMS = 0.5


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
            await disconnecting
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
