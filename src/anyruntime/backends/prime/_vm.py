"""A runtime on one of Prime's VMs. It imports the SDK only on first use."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from .. import (
    AdoptRequest,
    Capability,
    Connection,
    ConnectRequest,
    Door,
    Endpoint,
    GuestExit,
    GuestPython,
    HostedRuntime,
    Link,
    NetworkRequest,
    OwnedResource,
    PortRequest,
    SandboxInfo,
    Snapshot,
    SnapshotRequest,
    with_guest_python,
)
from ..errors import BackendUnavailable, SandboxError, SandboxGone, SandboxUnreachable, StartFailed
from ..utils import as_tasks
from ._config import ORPHAN_TIMEOUT, PrimeConfig, egress_lists
from ._options import apply_options
from ._provider import PrimeProvider
from ._python import python_archive

if TYPE_CHECKING:
    from ._driver import Driver

_OF_ACCOUNT = ("HOME", "USER", "LOGNAME")
_NOT_ROOT = "Prime runs nothing as root in this image. Use one whose USER is root."


class VirtualMachine(HostedRuntime):
    config_class = PrimeConfig
    config: PrimeConfig
    provider_class = PrimeProvider
    _own_provider: PrimeProvider
    capabilities = frozenset(Capability) - {Capability.COMPOSE}

    _driver: Driver
    _vm_image: str | None = None

    def __init__(self, config: PrimeConfig) -> None:
        super().__init__(config)
        egress_lists(config.network)  # It refuses what Prime cannot enforce.

    def _image_in_use(self) -> str | None:
        return self._vm_image if self.config.snapshot else self.config._vm_image()

    def _platform_url(self) -> str | None:
        credentials = self._own_provider.credentials
        return credentials.endpoint if credentials else None

    def _is_default_user(self, user: str) -> bool:
        return user in self._guest_account

    async def _make_driver(self) -> Driver:
        credentials = await self._own_provider.load()
        from ._driver import Driver

        self._driver = Driver(self.config, self.name, credentials, self._on_vm_end)
        return self._driver

    def _on_vm_end(self, why: SandboxGone) -> None:
        if hasattr(self, "_channel"):
            self._channel.fail(why)

    async def _start(self) -> None:
        try:
            await super()._start()
            user = "0" if self._driver.launcher.is_root else None
            await apply_options(self.config, partial(self._run_while_starting, user=user))
        except (SandboxGone, SandboxUnreachable) as error:
            raise StartFailed(f"Sandbox {self.name} could not be set up. {error}") from None

    async def _connect(self, request: ConnectRequest) -> Connection:
        config, driver = self.config, await self._make_driver()
        self._vm_image = image = await driver.create(self._reconnect_labels())
        self.id, survey = driver.sandbox.id, await driver.survey()
        if not driver.launcher.is_root:
            self._narrow(Capability.USER_SWITCHING, _NOT_ROOT)
            self._guest_account = str(survey.uid), survey.env.get("USER", "")
            self._user(config.user)  # This refuses a user that the guest cannot act as.
        if config.network != "open":
            from ._network import await_policy

            await await_policy(driver.sandbox)

        async def launch(python: GuestPython) -> Link:
            if not python.is_copy:
                return await driver.start_guest(request.python_args, survey)
            async with as_tasks(driver.keep_awake()):  # Prime may have an image to build first.
                archive = await python_archive(config, VirtualMachine)
            return await driver.start_guest(request.python_args, survey, archive)

        key = self._platform_url(), config._origin(), config._arch()
        return Connection(
            link=await with_guest_python(
                launch, image=config._origin(), guest_image=config.guest_image, key=key
            ),
            workdir=config.workdir or survey.workdir or config.fallback_workdir,
            image_user=survey.user if driver.launcher.is_root else None,
            base_env={name: text for name, text in survey.env.items() if name not in _OF_ACCOUNT},
            image_env={name: survey.env[name] for name in _OF_ACCOUNT if name in survey.env},
            has_own_cgroup=True,
            orphan_timeout=ORPHAN_TIMEOUT if config.linger else None,
            door=Door(resumes=True, facts={"image": image}),
        )

    async def _find_sandbox(self, sandbox: SandboxInfo) -> Door:
        await (await self._make_driver()).find(sandbox)
        return Door(resumes=True)

    async def _adopt(self, request: AdoptRequest) -> None:
        self._vm_image, self._driver.sandbox.config = request.facts["image"], self.config

    async def _dial_guest(self, request: ConnectRequest) -> Link:
        return await self._driver.dial(request.python_args)

    async def _run_python(self, python_args: Sequence[str]) -> int:
        return await self._driver.run_python(python_args)

    async def _wait_for_python(self, python_args: Sequence[str], quiet_since: float) -> None:
        await self._driver.wait_for_python(python_args, quiet_since)

    def _sandbox_resources(self) -> Sequence[OwnedResource]:
        resource, launcher = self._driver.resource, self._driver.launcher
        resource.guest = (
            launcher.account,
            launcher.ask(self._farewell_args()),
            launcher.ask(self._ask_args()),
        )
        return [resource]

    async def _alive(self) -> bool:
        with suppress(BackendUnavailable):
            if not await self._driver.sandbox.check_running():
                return False
        return await super()._alive()

    async def _inspect_exit(self) -> GuestExit:
        return await self._driver.inspect_exit(self._ask_args())

    def _on_end(self, error: SandboxError, loop_closing: bool) -> None:
        """The stream is closing now. A VM that is about to be deleted is sent no more signals."""
        self._driver.sandbox.is_being_deleted = self.is_owner and not self._may_linger
        super()._on_end(error, loop_closing)

    async def _destroy(self) -> None:
        if hasattr(self, "_driver"):
            await self._driver.close(self._lifecycle.why_gone())

    async def _change_lifetime(self, seconds: float) -> None:
        await self._driver.sandbox.set_lifetime(seconds)
        await super()._change_lifetime(seconds)

    async def _expose_publicly(self, request: PortRequest) -> Endpoint:
        self._require_owner(Capability.PORT_EXPOSURE, "A public port")
        await self._confirm_ownership()
        return await self._driver.public_ports.expose(request.port)

    async def _enforce_policy(self, request: NetworkRequest) -> None:
        from ._network import set_policy

        await set_policy(self._driver.sandbox, request.policy)

    async def _restore_policy(self) -> None:
        from ._network import apply_policy

        await apply_policy(self._driver.sandbox, self.config.network)

    async def _snapshot(self, request: SnapshotRequest) -> Snapshot:
        async with self._kept_awake():
            return await self._driver.snapshots.take(self, request.keep)
