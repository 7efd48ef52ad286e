"""The runtime of the Prime backend: a VM, or a Compose project in one."""

from __future__ import annotations

from contextlib import AsyncExitStack
from typing import TYPE_CHECKING

from ..._compose.support import ComposeSupport
from .. import Capability, Endpoint, NetworkRequest, PortRequest
from ..errors import Unsupported
from ._config import PrimeConfig
from ._provider import PrimeProvider
from ._vm import VirtualMachine

if TYPE_CHECKING:
    from ._engine_in_vm import EngineInVM


class PrimeRuntime(ComposeSupport, VirtualMachine):
    """Runs commands in a VM on Prime Intellect's platform, or in a Compose project in that VM."""

    config: PrimeConfig
    provider_class = PrimeProvider
    capabilities = frozenset(Capability)

    _engine_in_vm: EngineInVM | None = None

    async def _start(self) -> None:
        if not self.config.compose:
            return await super()._start()
        await self._own_provider.load()
        from ._engine_in_vm import EngineInVM

        self._engine_in_vm = engine = EngineInVM(self, self.config, self._own_provider)
        await self._start_compose_project(engine.project)
        self.id = engine.vm.id
        return await self._lifecycle.keep_deadlines(engine.project.last_active)

    async def _stop(self) -> None:
        if self._compose_project:
            self._compose_project.end(self._lifecycle.why_gone())
        async with AsyncExitStack() as later:
            if engine := self._engine_in_vm:
                later.push_async_callback(engine.vm.stop)
            later.push_async_callback(super()._stop)
            if engine:  # It comes first, so that Compose gives up if it is at work.
                await engine.close()

    async def _expose_publicly(self, request: PortRequest) -> Endpoint:
        if self.config.compose:
            raise Unsupported("A Compose service's port cannot be made public. Use plain expose().")
        return await super()._expose_publicly(request)

    async def _set_network(self, request: NetworkRequest) -> None:
        if self._engine_in_vm:
            await self._engine_in_vm.vm.set_network(request.policy)
        else:
            await super()._set_network(request)
