"""The provider of the Prime backend. It imports the SDK only on first use."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from .. import HostedRuntime, Provider, SandboxInfo, Snapshot
from ..errors import SandboxError, gone
from ..utils import import_sdk
from ._config import PrimeConfig

if TYPE_CHECKING:
    from ._account import Account, Credentials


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

    async def still_lingers(self, sandbox: SandboxInfo) -> bool:
        """Its guest is asked only if Prime would never end the VM, as asking counts as activity."""
        if not sandbox.lingers:
            return False
        credentials = await self.load()
        from ._driver import Driver

        driver = Driver(self.config, sandbox.name, credentials, lambda _: None)
        farewell = HostedRuntime._starters_farewell_args(sandbox.name)
        try:
            async with self._account() as account:
                showing = account.client.get(sandbox.id)
                found = await account.call("show it", showing, self.config.response_timeout)
            if found.idle_timeout_minutes:
                return True
            await driver.find(sandbox)
            # A guest that the farewell ends answers neither it, nor one that comes as it exits.
            for _ in range(3):
                if (code := await driver.run_python(farewell)) in (0, HostedRuntime.NO_GUEST):
                    break
        except SandboxError:
            return True
        finally:
            await driver.close(gone(sandbox.name, "stopped"))
        return code != HostedRuntime.NO_GUEST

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
