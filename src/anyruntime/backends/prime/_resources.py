"""Paid sandboxes, from before their create until their delete. They are deleted only by id."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

from prime_sandboxes import CreateSandboxRequest, Sandbox, SandboxNotRunningError, VolumeMount

from .. import (
    NAME_LABEL,
    OWNER_LABEL,
    AuthError,
    BackendUnavailable,
    OwnedResource,
    SandboxInfo,
    StartFailed,
    owner_labels,
)
from ..utils import cancel_all, mark_retrieved, printable
from ._account import Account, Credentials, PlatformError, repeated_on_500, seconds_of
from ._config import PrimeConfig
from ._egress import create_fields

_PAGE_SIZE = 100
_WATCHDOG_CALL_TIMEOUT = 60.0
progress = logging.getLogger("anyruntime.progress")

_FIRST_LOOK, _LATER_LOOKS = 2.0, 15.0
# Prime's own defaults, 1 and 5, leave no room for an engine, its images and several services.
_COMPOSE_MEMORY_GB, _COMPOSE_DISK_GB = 4, 20
OURS = "anyruntime"


class PrimeResource(OwnedResource):
    """Anything in an account that is paid for until it is deleted."""

    patience = 300.0

    def __init__(self, credentials: Credentials, name: str, timeout: float) -> None:
        super().__init__(name, timeout=timeout, location=credentials)
        self._credentials = credentials

    def _was_refused(self, error: Exception) -> bool:
        status = error.status if isinstance(error, PlatformError) else None
        return isinstance(error, AuthError) or 400 <= (status or 0) < 500

    async def remove_orphan(self) -> None:
        os.environ["PRIME_TEAM_ID"] = (
            ""  # The SDK would take no team for the one that is configured.
        )
        os.environ.pop("PRIME_CONTEXT", None)
        self.timeout = _WATCHDOG_CALL_TIMEOUT
        async with Account.using(self._credentials):  # All of its tries share one client.
            await super().remove_orphan()


class PaidSandbox(PrimeResource):
    kind = "sandbox"

    id: str | None = None
    has_network = False
    """Whether it may have a LAN network, which goes with it."""

    async def create_from(self, account: Account, config: PrimeConfig) -> Sandbox:
        async def post() -> Sandbox:
            request = create_request(config, self.name, self._credentials.team)
            created = await account.call(
                "create a sandbox", account.client.create(request), self.timeout
            )
            self.id = created.id
            return created

        if config.creates_per_min:
            await account.pacer.wait_for_turn(config.creates_per_min)
        try:
            return await self.create(post)
        except PlatformError as error:
            if error.status == 404 and config.snapshot and not config.volumes:
                raise no_such_snapshot(config.snapshot) from None
            if self._was_refused(error) and error.status != 429:
                raise StartFailed(str(error)) from None
            raise

    async def _delete(self) -> bool:
        async with Account.using(self._credentials) as account:
            if self.id is None:
                found = await _list_labelled(account, name_label(self.name), self.timeout)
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
        SandboxInfo(
            type=config.type,
            id=found.id,
            name=found.name,
            created=seconds_of(found.created_at),
            labels=from_labels(found.labels),
        )
        for found in await _list_labelled(account, OURS, config.response_timeout)
    ]


@repeated_on_500
async def _list_labelled(account: Account, label: str, seconds: float) -> list[Sandbox]:
    found: dict[str, Sandbox] = {}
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
    # The SDK pastes it into a path, which could then be the route that deletes them all.
    if not re.fullmatch(r"\w[\w.-]*", sandbox_id):
        raise BackendUnavailable(
            "Prime gave a sandbox no usable id, so it cannot be deleted. Report this."
        )
    await account.poller.release(sandbox_id)
    request = account.client.delete(sandbox_id)
    await account.call_if_exists(f"delete sandbox {sandbox_id}", request, seconds)


async def delete_networks(account: Account, name: str, seconds: float, but: str = "") -> None:
    """By name, as a create whose reply was cut can make two."""
    client = account.client
    request = client.list_lan_networks(account.credentials.team)
    for network in await account.call_if_exists("list LAN networks", request, seconds) or ():
        if network.name == name and network.id != but:
            deleting = client.delete_lan_network(network.id)
            await account.call_if_exists("delete a LAN network", deleting, seconds)


def create_request(config: PrimeConfig, name: str, team: str | None) -> CreateSandboxRequest:
    """`env` is left out, as the platform would show it to anyone who can list the sandbox."""
    gpu_type, gpu_count = config._gpu_request()
    disk = {
        "docker_image": config._vm_image(),
        "disk_size_gb": config.disk_gb or (_COMPOSE_DISK_GB if config.compose else None),
        "arch": config._arch(),
    }
    fields = {
        "name": name,
        "idempotency_key": name,
        "labels": to_labels(name, config.labels),
        **({"checkpoint_id": config.snapshot} if config.snapshot else disk),
        "timeout_minutes": config._lifetime_minutes(),
        "idle_timeout_minutes": config._idle_minutes(),
        "cpu_cores": config.cpus,
        "memory_gb": config.memory_gb or (_COMPOSE_MEMORY_GB if config.compose else None),
        "gpu_type": gpu_type,
        "gpu_count": gpu_count,
        "team_id": team,
        "region": config.region,
        "volumes": [
            VolumeMount(name=volume.name, mount_path=volume.target, read_only=volume.read_only)
            for volume in config.volumes
        ]
        or None,
        # A Compose host is closed once it has its engine and its images.
        **create_fields("open" if config.compose else config.network),
    }
    return CreateSandboxRequest.model_validate({k: v for k, v in fields.items() if v is not None})


async def wait_until_running(account: Account, created: Sandbox, config: PrimeConfig) -> None:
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
    async def wait_despite_blips() -> None:
        await account.call("start the sandbox", wait(), longest)

    waiting = asyncio.create_task(wait_despite_blips())
    waiting.add_done_callback(mark_retrieved)
    began = counted_from = now()
    latest, pause = created, _FIRST_LOOK
    try:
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
            pause = min(2 * pause, _LATER_LOOKS)
            with suppress(PlatformError):
                latest = await account.call("show it", client.get(created.id), pause)
    finally:
        await cancel_all([waiting])


def no_such_snapshot(snapshot: str) -> StartFailed:
    return StartFailed(
        f"This Prime account has no snapshot {printable(snapshot, 100)!r}. "
        "See `runtime snapshots ls prime`; the name of an image goes in `image`."
    )


def _too_slow(config: PrimeConfig, action: str, option: str) -> StartFailed:
    return StartFailed(
        f"Prime did not {action} of {config._origin()} in {getattr(config, option):g} s. "
        f"Try again, or raise `{option}`."
    )


def name_label(name: str) -> str:
    return f"{NAME_LABEL}={name}"


def to_labels(name: str, labels: Mapping[str, str]) -> list[str]:
    """Prime's labels are plain strings of unknown greatest length, so the owner takes several."""
    fields = json.loads(owner_labels(name)[OWNER_LABEL])
    owner = {f"{OWNER_LABEL}.{key}": value for key, value in fields.items()}
    return [OURS, name_label(name), *(f"{k}={v}" for k, v in {**owner, **labels}.items())]


def from_labels(labels: Iterable[str]) -> dict[str, str]:
    """As other backends hold them."""
    found = {key: value for key, _, value in (label.partition("=") for label in labels)}
    found.pop(OURS, None)
    prefix = f"{OWNER_LABEL}."
    owner: dict[str, object] = {
        key.removeprefix(prefix): found.pop(key) for key in list(found) if key.startswith(prefix)
    }
    pid = str(owner.get("pid"))
    if pid.isdecimal() and len(pid) <= 10:
        found[OWNER_LABEL] = json.dumps({**owner, "pid": int(pid)}, separators=(",", ":"))
    return found
