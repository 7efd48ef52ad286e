"""Making a sandbox, and waiting until it runs."""

from __future__ import annotations

import asyncio
import logging
from contextlib import suppress

from prime_sandboxes import CreateSandboxRequest, Sandbox, SandboxNotRunningError, VolumeMount

from .. import StartFailed
from ..utils import cancel_all, mark_retrieved, printable
from ._account import Account, PlatformError, repeated_on_500
from ._config import PrimeConfig
from ._egress import create_fields
from ._labels import to_labels

progress = logging.getLogger("anyruntime.progress")

_FIRST_LOOK, _LATER_LOOKS = 2.0, 15.0
# Prime's own defaults, 1 and 5, leave no room for an engine, its images and several services.
_COMPOSE_MEMORY_GB, _COMPOSE_DISK_GB = 4, 20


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
