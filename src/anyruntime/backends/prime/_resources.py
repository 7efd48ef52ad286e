"""Creating, listing and deleting sandboxes, and their labels. Deletion is only ever by id."""

from __future__ import annotations

import asyncio
import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import AbstractAsyncContextManager, suppress

from prime_sandboxes import CreateSandboxRequest, VolumeMount
from prime_sandboxes import Sandbox as SandboxRecord

from .. import NAME_LABEL, OWNER_LABEL, HostedRuntime, OwnedResource, SandboxInfo, owner_labels
from ..errors import AuthError, BackendUnavailable, StartFailed, printable
from ..utils import timestamp_of
from ._account import Account, Credentials, PlatformError, repeated_on_500
from ._config import PrimeConfig, create_fields

_PAGE_SIZE = 100
# A guest ends this soon after its `linger`, unless another harness has claimed it.
_TIME_TO_END = 90.0
# Whoever has paused a sandbox wants its files, so one that lingers is spared.
_LIVE = ("RUNNING", "PAUSED")
# Every sandbox of ours has this label.
MARKER_LABEL = "anyruntime"


class PrimeResource(OwnedResource):
    """This is anything in an account that is paid for until it is deleted."""

    patience = 300.0
    pauses = (0.2, 2.0)  # Prime limits the rate of requests.

    def __init__(self, credentials: Credentials, name: str, timeout: float) -> None:
        super().__init__(name, timeout=timeout, location=credentials)
        self._credentials = credentials

    def _was_refused(self, error: Exception) -> bool:
        status = error.status if isinstance(error, PlatformError) else None
        return isinstance(error, AuthError) or 400 <= (status or 0) < 500

    def _in_watchdog(self) -> AbstractAsyncContextManager[Account]:
        """Return the client that all of its tries share."""
        # Given no team, the SDK would use whichever one is configured.
        os.environ["PRIME_TEAM_ID"] = ""
        os.environ.pop("PRIME_CONTEXT", None)
        return Account.using(self._credentials)

    async def outlast(self) -> bool:
        if not self.linger:
            return True
        async with self._in_watchdog():
            return await super().outlast()

    async def remove_orphan(self) -> None:
        async with self._in_watchdog():
            await super().remove_orphan()


async def is_running(account: Account, sandbox_id: str, seconds: float) -> bool:
    found = await account.call_if_exists("show it", account.client.get(sandbox_id), seconds)
    return bool(found and found.status in _LIVE)


class SandboxResource(PrimeResource):
    kind = "sandbox"

    id: str | None = None
    has_network = False
    """Whether it may have a LAN network, which must be deleted with it."""
    network_id: str | None = None
    guest: tuple[str | None, str, str] = (None, "", "")
    """The guest's account, a command that says farewell to it, and one that asks if it runs."""
    _has_said_farewell = _look_failed = False

    async def outlast(self) -> bool:
        """Each look counts as activity, which would keep a VM with a stuck guest for ever.

        So a sandbox that still runs after its `linger` is left to its new owner, or to idle out.
        """
        if not self.linger:
            return True
        with suppress(TimeoutError):
            async with asyncio.timeout(self.linger + self.patience) as self._deadline:
                return await super().outlast()
        return False

    async def _is_running(self) -> bool:
        user, farewell, ask = self.guest
        async with Account.using(self._credentials) as account:
            if not (self.id and await is_running(account, self.id, self.timeout)):
                return False
            if self.network_id:  # Its public ports close with their harness.
                deleting = account.client.delete_lan_network(self.network_id)
                await account.call_if_exists("delete a LAN network", deleting, self.timeout)
                self.network_id = None
            command = ask if self._has_said_farewell else farewell
            request = account.client.execute_command(self.id, command, "/", user=user)
            code = (await account.call("ask its guest", request, self.timeout)).exit_code
        if not self._has_said_farewell:
            self._has_said_farewell, now = True, asyncio.get_running_loop().time()
            self._deadline.reschedule(now + (self.linger or 0) + _TIME_TO_END)
        return code != HostedRuntime.NO_GUEST

    async def create_from(
        self, account: Account, config: PrimeConfig, labels: Mapping[str, str]
    ) -> SandboxRecord:
        async def post() -> SandboxRecord:
            request = _create_request(config, self.name, self._credentials.team, labels)
            try:
                created = await account.call(
                    "create a sandbox", account.client.create(request), self.timeout
                )
            except BackendUnavailable as error:
                if self._was_refused(error):  # That may have answered the SDK's second try.
                    try:
                        await self._delete()
                    except BackendUnavailable as later:
                        # A rejected key could not delete one either, but an unpaid account may.
                        is_bad_key = type(error) is AuthError and type(later) is AuthError
                        self._look_failed = not is_bad_key
                raise
            self.id = created.id or None
            return created

        if config.creates_per_min:
            await account.pacer.wait_for_turn(config.creates_per_min)
        try:
            return await self.create(post)
        except PlatformError as error:
            if error.status == 404 and config.snapshot and not config.volumes:
                raise no_such_snapshot(config.snapshot) from None
            if super()._was_refused(error) and error.status != 429:
                raise StartFailed(str(error)) from None
            raise

    def _was_refused(self, error: Exception) -> bool:
        return not self._look_failed and super()._was_refused(error)

    async def _delete(self) -> bool:
        async with Account.using(self._credentials) as account:
            if self.id is None:
                found = await _list_labelled(account, _name_label(self.name), self.timeout)
                ids = [sandbox.id for sandbox in found]
            else:
                ids = [self.id]
            for each in ids:
                await _delete_sandbox(account, each, self.timeout)
            if self.has_network:
                await delete_networks(account, self.name, self.timeout)
        return bool(ids)


async def list_sandboxes(account: Account, config: PrimeConfig) -> list[SandboxInfo]:
    return [
        SandboxInfo.from_labels(
            config.type,
            {NAME_LABEL: found.name, **from_labels(found.labels)},
            timestamp_of(found.created_at),
            found.id,
            is_running=found.status in _LIVE,
        )
        for found in await _list_labelled(account, MARKER_LABEL, config.response_timeout)
    ]


@repeated_on_500
async def _list_labelled(account: Account, label: str, seconds: float) -> list[SandboxRecord]:
    found: dict[str, SandboxRecord] = {}
    cursors: list[str | None] = [None]
    while True:
        request = account.client.list(
            team_id=account.credentials.team,
            labels=[label],
            per_page=_PAGE_SIZE,
            exclude_terminated=True,
            cursor=cursors[-1],
        )
        page = await account.call("list sandboxes", request, seconds)
        # What is deleted must not rest on the server's filter alone.
        found.update({s.id: s for s in page.sandboxes if label in s.labels})
        if not page.next_cursor and not page.has_next:
            return list(found.values())
        if page.next_cursor in cursors:
            raise BackendUnavailable(
                "Prime's list of sandboxes does not lead to its next page. Try again later."
            )
        cursors.append(page.next_cursor)


@repeated_on_500
async def _delete_sandbox(account: Account, sandbox_id: str, seconds: float) -> None:
    # The SDK pastes the id into a path, which could become the route that deletes them all.
    if not re.fullmatch(r"\w[\w.-]*", sandbox_id):
        raise BackendUnavailable(
            "Prime gave a sandbox no usable id, so it cannot be deleted. Report this."
        )
    await account.poller.release(sandbox_id)
    request = account.client.delete(sandbox_id)
    await account.call_if_exists(f"delete sandbox {sandbox_id}", request, seconds)


async def delete_networks(account: Account, name: str, seconds: float, but: str = "") -> None:
    """Delete every network of this name, as a create whose reply was cut can make two."""
    client = account.client
    request = client.list_lan_networks(account.credentials.team)
    for network in await account.call_if_exists("list LAN networks", request, seconds) or ():
        if network.name == name and network.id != but:
            deleting = client.delete_lan_network(network.id)
            await account.call_if_exists("delete a LAN network", deleting, seconds)


def _create_request(
    config: PrimeConfig, name: str, team: str | None, labels: Mapping[str, str]
) -> CreateSandboxRequest:
    """`env` is left out, as the platform would show it to anyone who can list the sandbox."""
    gpu_type, gpu_count = config._gpu_request()
    disk = {
        "docker_image": config._vm_image(),
        "disk_size_gb": config.disk_gb,
        "arch": config._arch(),
    }
    fields = {
        "name": name,
        "idempotency_key": name,
        "labels": to_labels(name, {**config.labels, **labels}),
        **({"checkpoint_id": config.snapshot} if config.snapshot else disk),
        "timeout_minutes": config._lifetime_minutes(),
        "idle_timeout_minutes": config._idle_minutes(),
        "cpu_cores": config.cpus,
        "memory_gb": config.memory_gb,
        "gpu_type": gpu_type,
        "gpu_count": gpu_count,
        "team_id": team,
        "region": config.region,
        "volumes": [
            VolumeMount(name=volume.name, mount_path=volume.target, read_only=volume.read_only)
            for volume in config.volumes
        ]
        or None,
        **create_fields(config.network),
    }
    return CreateSandboxRequest.model_validate({k: v for k, v in fields.items() if v is not None})


def no_such_snapshot(snapshot: str) -> StartFailed:
    return StartFailed(
        f"This Prime account has no snapshot {printable(snapshot, 100)!r}. "
        "See `runtime snapshots ls prime`; the name of an image goes in `image`."
    )


def _name_label(name: str) -> str:
    return f"{NAME_LABEL}={name}"


def to_labels(name: str, labels: Mapping[str, str]) -> list[str]:
    """Prime's labels are plain strings of unknown greatest length, so the owner takes several."""
    fields = json.loads(owner_labels(name)[OWNER_LABEL])
    owner = {f"{OWNER_LABEL}.{key}": value for key, value in fields.items()}
    return [MARKER_LABEL, _name_label(name), *(f"{k}={v}" for k, v in {**owner, **labels}.items())]


def from_labels(labels: Iterable[str]) -> dict[str, str]:
    """Turn Prime's labels into the mapping that other backends hold."""
    found = {key: value for key, _, value in (label.partition("=") for label in labels)}
    found.pop(MARKER_LABEL, None)
    prefix = f"{OWNER_LABEL}."
    owner: dict[str, object] = {
        key.removeprefix(prefix): found.pop(key) for key in list(found) if key.startswith(prefix)
    }
    pid = str(owner.get("pid"))
    if pid.isdecimal() and len(pid) <= 10:
        found[OWNER_LABEL] = json.dumps({**owner, "pid": int(pid)}, separators=(",", ":"))
    return found
