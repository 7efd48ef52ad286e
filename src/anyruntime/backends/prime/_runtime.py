"""The provider and the runtime of the Prime backend. They import its SDK only on first use."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING

from ..._compose.support import ComposeSupport
from .. import (
    Capability,
    Endpoint,
    NetworkRequest,
    PortRequest,
    Provider,
    SandboxInfo,
    Snapshot,
    SnapshotRequest,
)
from ..errors import SandboxGone, Unsupported
from ..utils import import_sdk
from ._config import PrimeConfig, egress_lists

if TYPE_CHECKING:
    from ._account import Account, Credentials
    from ._driver import Driver
    from ._engine_in_vm import EngineInVM


class PrimeProvider(Provider):
    config: PrimeConfig
    credentials: Credentials | None = None
    """They are read once, so a later change of the environment cannot switch the account."""

    async def load(self) -> Credentials:
        """Import the SDK, which takes half a second, and read the credentials. Send no request."""
        if not self.credentials:
            advice = "Reinstall prime-sandboxes"
            await import_sdk(f"{__package__}._driver", name="Prime's SDK", advice=advice)
            from ._account import Credentials

            self.credentials = Credentials.resolve(self.config)
        return self.credentials

    @asynccontextmanager
    async def _account(self) -> AsyncIterator[Account]:
        credentials = await self.load()
        from ._account import Account

        async with Account.using(credentials) as account:
            yield account

    async def check_available(self) -> None:
        async with self._account() as account:
            request = account.client.list(team_id=account.credentials.team, per_page=1)
            await account.call("check the key", request, self.config.response_timeout)

    async def list_sandboxes(self) -> list[SandboxInfo]:
        async with self._account() as account:
            from ._resources import list_sandboxes

            return await list_sandboxes(account, self.config)

    async def remove_sandbox(self, sandbox: SandboxInfo) -> None:
        async with self._account() as account:
            from ._resources import SandboxResource

            resource = SandboxResource(account.credentials, sandbox.name, self.config.start_timeout)
            resource.id, resource.has_network = sandbox.id, True
            await resource.delete()

    async def list_snapshots(self) -> list[Snapshot]:
        async with self._account() as account:
            from ._snapshots import list_snapshots

            return await list_snapshots(account, self)

    async def remove_snapshot(self, snapshot_id: str) -> None:
        async with self._account() as account:
            from ._snapshots import remove_snapshot

            await remove_snapshot(account, snapshot_id, self.config.response_timeout)


class PrimeRuntime(ComposeSupport):
    """Runs commands in a VM on Prime Intellect's platform, or in a Compose project in that VM."""

    config_class = PrimeConfig
    config: PrimeConfig
    provider_class = PrimeProvider
    _own_provider: PrimeProvider
    capabilities = frozenset(Capability) - {Capability.RECONNECT}
    billed = True

    _driver: Driver
    _engine_in_vm: EngineInVM | None = None
    _has_started = False

    def __init__(self, config: PrimeConfig) -> None:
        super().__init__(config)
        egress_lists(config.network)  # It refuses what Prime cannot enforce.

    def _without_compose(self) -> Driver:
        return self._driver

    def _image_in_use(self) -> str | None:
        if self.config.compose:
            return super()._image_in_use()
        return self._driver.image if self.config.snapshot else self.config._vm_image()

    def _platform_url(self) -> str | None:
        credentials = self._own_provider.credentials
        return credentials.endpoint if credentials else None

    async def _start(self) -> None:
        credentials = await self._own_provider.load()
        from ._driver import Driver

        self._driver = driver = Driver(self.config, self.name, credentials)
        if self.config.compose:
            from ._engine_in_vm import EngineInVM

            self._engine_in_vm = EngineInVM(self.config, driver, self._on_end)
            await self._start_compose_project(self._engine_in_vm.project(self))
        else:
            await driver.start(self._on_end)
            self.workdir = driver.workdir
        self.id, self._has_started = driver.sandbox.id, True
        await self._lifecycle.keep_deadlines(self._last_active)  # Prime counts only whole minutes.

    def _on_end(self, why: SandboxGone) -> None:
        if self._has_started:  # A start that is under way fails by itself.
            if self._compose_project:  # It comes first, or the services would blame their engine.
                self._compose_project.end(why)
            self._lifecycle.end(why)

    def _last_active(self) -> float:
        if self._compose_project:
            return self._compose_project.last_active()
        return max(self._driver.sandbox.last_active(), self._driver.relay.last_active())

    async def _stop(self) -> None:
        if self._compose_project:
            self._compose_project.end(self._lifecycle.why_gone())
        async with AsyncExitStack() as later:
            if hasattr(self, "_driver"):
                later.push_async_callback(self._driver.stop, self._lifecycle.why_gone())
            later.push_async_callback(super()._stop)
            if self._engine_in_vm:  # It comes first, so that Compose gives up if it is at work.
                await self._engine_in_vm.close()

    async def _expose_publicly(self, request: PortRequest) -> Endpoint:
        if self._compose_project:
            raise Unsupported("A Compose service's port cannot be made public. Use plain expose().")
        return await self._driver.public_ports.expose(request.port)

    async def _set_network(self, request: NetworkRequest) -> None:
        await self._driver.set_network(request.policy)

    async def _snapshot(self, request: SnapshotRequest) -> Snapshot:
        return await self._driver.snapshots.take(self, request.keep)
