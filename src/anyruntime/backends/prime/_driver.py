"""One VM: making or finding it, and running programs in it. Importing this imports the SDK."""

from __future__ import annotations

import asyncio
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress

from .. import GuestExit, HostedRuntime, Link, NoUsablePython, SandboxInfo, boot_guest
from ..errors import BackendUnavailable, SandboxError, SandboxGone, SandboxUnreachable, StartFailed
from ..utils import retrying
from ._account import Account, Credentials
from ._config import PrimeConfig
from ._network import PublicPorts
from ._programs import PREAMBLE, SAFE_ENV, SURVEY, WHO, Launcher, Survey, Who, parse_stored
from ._provisioning import wait_until_running
from ._resources import SandboxResource
from ._sandbox import Sandbox
from ._snapshots import Snapshots, check_restorable
from ._streams import LiveProcessLink

_LARGEST_UPLOAD = 16 * 1024 * 1024
_EXIT_NEWS_WAIT = 5.0
_KEEP_AWAKE_EVERY = 20.0


class Driver:
    sandbox: Sandbox
    launcher: Launcher

    def __init__(
        self,
        config: PrimeConfig,
        name: str,
        credentials: Credentials,
        on_end: Callable[[SandboxGone], None],
    ) -> None:
        self._config, self._name, self._credentials = config, name, credentials
        self._on_end = on_end
        self.resource = SandboxResource(credentials, name, config.start_timeout)
        self._account: Account | None = None
        self._links: list[LiveProcessLink] = []
        self._last_job = ""

    async def create(self, labels: Mapping[str, str]) -> str:
        """Return the name of its image, once it runs."""
        config = self._config
        self._account = account = await Account.acquire(self._credentials)
        if config.snapshot:
            await check_restorable(account, config.snapshot, config)
        created = await self.resource.create_from(account, config, labels)
        await wait_until_running(account, created, config)
        self._stand_for(account, created.id)
        return created.docker_image

    async def find(self, listed: SandboxInfo) -> None:
        self._account = await Account.acquire(self._credentials)
        self.resource.id, self.resource.has_network = listed.id, True
        self._stand_for(self._account, listed.id)
        default = await self._who()
        # A guest that began as the default user stays so, even if root can be had by now.
        root = None if default.root_guest == "no" else await self._try_root(default)
        self.launcher = _launcher(default, as_root=bool(root and root.root_guest == "yes"))

    def _stand_for(self, account: Account, sandbox_id: str) -> None:
        self.sandbox = Sandbox(account, sandbox_id, self._name, self._config, self._on_end)
        self.snapshots = Snapshots(self.sandbox)
        self.public_ports = PublicPorts(self.sandbox, self.resource)

    async def _execute(
        self, command: str, user: str | None = None, env: dict[str, str] | None = None
    ) -> tuple[int, str]:
        """With an `env`, even an empty one, it runs in the image's folder, and not in SAFE_ENV."""
        sandbox, folder = self.sandbox, "/" if env is None else None
        async with sandbox.calling():
            done = await sandbox.client.execute_command(sandbox.id, command, folder, env, user=user)
        return done.exit_code, done.stdout

    async def survey(self) -> Survey:
        """The users of a snapshot may have planted what the image's variables would have bash run.

        They may also have moved its WORKDIR. So both are read from where its source put them.
        """
        stored = launcher = None
        if self._config.snapshot:
            launcher = await self._choose_user(await self._who())
            stored = parse_stored(
                (await self._execute(launcher.show_stored(), launcher.account))[1]
            )
        said = (await self._execute(SURVEY, env={} if stored is None else None))[1]
        if not (survey := Survey.parse(said)):
            raise StartFailed(f"The bash of sandbox {self._name} does not work. Check its image.")
        self.launcher = launcher or await self._choose_user(Who(is_root=survey.uid == 0))
        return survey if stored is None else survey.with_own_values(stored)

    async def keep_awake(self) -> None:
        while True:
            await asyncio.sleep(_KEEP_AWAKE_EVERY)
            with suppress(SandboxUnreachable):
                await self._execute(":")

    async def _who(self, user: str | None = None) -> Who:
        code, said = await self._execute(WHO, user)
        if not (who := Who.parse(said)):
            raise await self.sandbox.explain(f"its bash exited with code {code} and gave no answer")
        return who

    async def _choose_user(self, default: Who) -> Launcher:
        return _launcher(default, as_root=bool(await self._try_root(default)))

    async def _try_root(self, default: Who) -> Who | None:
        """Return root's answer, if the default user is another and root can be had.

        The image may have no account for root, and the platform may ignore the request. A refusal
        looks like any failed request, so it is believed only if it lasts and the disk suggests that
        root has never run. A command can fake that where the default user cannot search /var/lib.
        """
        if not default.is_root:
            retry = retrying(SandboxUnreachable, attempts=3, pause=0.2)
            may_lack_root = default.root_guest in ("no", "own")
            with suppress(SandboxUnreachable) if may_lack_root else nullcontext():
                root: Who = await retry(self._who, "root")
                return root if root.is_root else None
        return None

    async def start_guest(
        self, python_args: Sequence[str], survey: Survey, python: bytes = b""
    ) -> Link:
        """`python` is the archive of one to use in place of the image's."""
        sandbox, seconds, parts = self.sandbox, self._config.start_timeout, []
        for at in range(0, len(python), _LARGEST_UPLOAD):
            parts.append(path := f"/var/tmp/{self._name}-python-{at}")
            async with sandbox.calling(seconds):
                piece = python[at : at + _LARGEST_UPLOAD]
                await sandbox.client.upload_bytes(sandbox.id, path, piece, "python")
        # The image's own PATH leads to its Python, and is safe only while no command has run.
        is_restored = bool(self._config.snapshot)
        command = self.launcher.start(python_args, survey, parts, is_restored)
        link = await self._open(command, SAFE_ENV if is_restored else {})
        try:
            await boot_guest(link, sandbox=self._name, timeout=seconds, preamble=PREAMBLE)
        except NoUsablePython:
            link.close()
            if link.process.returncode is None:
                raise await sandbox.explain("its stream was cut") from None
            raise
        return link

    async def dial(self, python_args: Sequence[str]) -> Link:
        return await self._open(f"exec {self.launcher.python(python_args)}", SAFE_ENV)

    async def _open(self, command: str, env: dict[str, str]) -> LiveProcessLink:
        sandbox, user = self.sandbox, self.launcher.account
        async with sandbox.calling():
            process = await sandbox.client.open_process(sandbox.id, command, "/", env, user)
            link = LiveProcessLink(sandbox, process)
            self._links = [*(old for old in self._links if not old.sending.done()), link]
        return link

    async def run_python(self, python_args: Sequence[str]) -> int:
        return (await self._execute(self.launcher.ask(python_args), self.launcher.account))[0]

    async def wait_for_python(self, python_args: Sequence[str], quiet_since: float) -> None:
        sandbox, user = self.sandbox, self.launcher.account
        # The SDK never removes a job's files.
        command = f"{self._last_job}exec {self.launcher.python(python_args)}"
        async with sandbox.calling():
            job = await sandbox.client.start_background_job(sandbox.id, command, "/", user=user)
        self._last_job = f"rm -rf /tmp/job_{shlex.quote(job.job_id)}.*; "
        await sandbox.account.poller.wait(job, quiet_since, self._config.response_timeout)

    async def inspect_exit(self, ask_args: Sequence[str]) -> GuestExit:
        """If the VM itself has ended, the calls in flight have been failed with Prime's reason."""
        with suppress(SandboxError, TimeoutError):
            with suppress(BackendUnavailable):
                await self.sandbox.check_running()
            async with asyncio.timeout(_EXIT_NEWS_WAIT):
                look = self.launcher.show_exit(ask_args)
                code, said = await self._execute(look, self.launcher.account)
            if re.fullmatch("[0-9]{1,3}", said):
                return GuestExit(exit_code=int(said), cause=f"its guest exited with code {said}")
            if code == HostedRuntime.NO_GUEST:
                return GuestExit(cause="its guest was killed")
        return GuestExit(confirmed=False, cause="its stream was cut")

    async def close(self, why: SandboxGone) -> None:
        """Delete the VM if it is owned, and let go of it."""
        account, self._account = self._account, None
        sandbox = getattr(self, "sandbox", None)
        try:
            if sandbox:
                sandbox.is_being_deleted |= self.resource.is_owned
                sandbox.end(why)
                await sandbox.close()
                for link in (link for link in self._links if not link.sending.done()):
                    link.close()
                    await asyncio.wait([link.sending])
            await self.resource.remove()
            if sandbox and self.resource.linger:
                self.snapshots.leave(self.resource.linger)
            elif sandbox and sandbox.is_being_deleted:
                await self.snapshots.close()
        finally:
            if account:
                await account.release()


def _launcher(default: Who, *, as_root: bool) -> Launcher:
    return Launcher(is_root=as_root or default.is_root, account="root" if as_root else None)
