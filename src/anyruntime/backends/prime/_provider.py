"""The calls to an account that start nothing."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING

from ..._compose.program import Program
from .. import Capability, Provider, SandboxInfo, Snapshot
from ..utils import import_sdk
from ._config import PrimeConfig

if TYPE_CHECKING:
    from ._account import Account


async def load_sdk() -> None:
    """Import the modules that use the SDK, which takes half a second, off the event loop."""
    advice = "Reinstall prime-sandboxes"
    await import_sdk(f"{__package__}._machine", name="Prime's SDK", advice=advice)


class PrimeProvider(Provider):
    config: PrimeConfig

    async def _account(self) -> AbstractAsyncContextManager[Account]:
        await load_sdk()
        from ._account import Account, Credentials

        return Account.using(Credentials.resolve(self.config))

    async def check_available(self) -> None:
        async with await self._account() as account:
            request = account.client.list(team_id=account.credentials.team, per_page=1)
            await account.call("check the key", request, self.config.response_timeout)

    async def check_tools(self, capability: Capability) -> None:
        if capability is Capability.COMPOSE:
            await Program.find()

    async def list_sandboxes(self) -> list[SandboxInfo]:
        async with await self._account() as account:
            from ._account import seconds_of
            from ._resources import OURS, from_labels, list_labelled

            listed = await list_labelled(account, OURS, self.config.response_timeout)
        return [
            SandboxInfo(
                type=self.config.type,
                id=sandbox.id,
                name=sandbox.name,
                created=seconds_of(sandbox.created_at),
                labels=from_labels(sandbox.labels),
            )
            for sandbox in listed
        ]

    async def remove_sandbox(self, sandbox: SandboxInfo) -> None:
        async with await self._account() as account:
            from ._resources import PaidSandbox

            paid = PaidSandbox(account.credentials, sandbox.name, self.config.start_timeout)
            paid.id, paid.has_network = sandbox.id, True
            await paid.delete()

    async def list_snapshots(self) -> list[Snapshot]:
        async with await self._account() as account:
            from ._account import seconds_of
            from ._snapshots import list_snapshots

            listed = await list_snapshots(account, self.config.response_timeout)
        return [
            Snapshot(self, id=found.id, created=seconds_of(found.created_at), source=source)
            for found, source in listed
        ]

    async def remove_snapshot(self, snapshot_id: str) -> None:
        async with await self._account() as account:
            from ._snapshots import remove_snapshot

            await remove_snapshot(account, snapshot_id, self.config.response_timeout)
