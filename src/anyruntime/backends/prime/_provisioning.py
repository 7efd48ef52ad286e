"""Waiting for Prime to build an image and start a VM."""

from __future__ import annotations

import asyncio
from contextlib import suppress

from prime_sandboxes import Sandbox as SandboxRecord
from prime_sandboxes import SandboxNotRunningError

from ..errors import StartFailed
from ..utils import as_tasks, progress
from ._account import Account, PlatformError, repeated_on_500
from ._config import PrimeConfig

# The pause between checks on an image's build grows from the first of these to the second.
_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 15.0


async def wait_until_running(account: Account, created: SandboxRecord, config: PrimeConfig) -> None:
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
    async def wait_with_retries() -> None:
        await account.call("start the sandbox", wait(), longest)

    began = counted_from = now()
    latest, pause = created, _FIRST_PAUSE
    async with as_tasks(wait_with_retries()) as (waiting,):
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
            pause = min(2 * pause, _LONGEST_PAUSE)
            with suppress(PlatformError):
                latest = await account.call("show it", client.get(created.id), pause)


def _too_slow(config: PrimeConfig, action: str, option: str) -> StartFailed:
    return StartFailed(
        f"Prime did not {action} of {config._origin()} in {getattr(config, option):g} s. "
        f"Try again, or raise `{option}`."
    )
