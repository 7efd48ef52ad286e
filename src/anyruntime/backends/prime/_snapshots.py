"""Taking checkpoints of one sandbox, and leaving none whose id the caller did not get."""

from __future__ import annotations

import asyncio
from contextlib import suppress

from prime_sandboxes import SandboxCheckpoint

from .. import BackendUnavailable, SandboxError, SandboxUnreachable
from ..utils import cancel_all
from . import _checkpoints as checkpoints
from ._account import PlatformError, repeated_on_500
from ._helper import Helper

# For when the watchdog is lost too. It cannot be extended, so it must outlast any run.
_LIFE_OF_THE_UNKEPT = 30 * 24 * 3600
_LONGEST_SILENCE = 60.0


class Snapshots:
    def __init__(self, helper: Helper) -> None:
        self._helper, self._box, self._account = helper, helper.box, helper.box.account
        self._seconds = self._box.config.response_timeout
        self._turn = asyncio.Lock()
        self._unclaimed = checkpoints.Unclaimed(
            self._account.credentials, self._box.id, self._seconds
        )
        self._left: list[checkpoints.Checkpoint] = []
        self._in_doubt = False
        """Whether a request of ours may have made a checkpoint that is not claimed."""

    async def take(self, keep: bool) -> SandboxCheckpoint:
        box = self._box
        with box.activity():
            try:
                async with box.while_running(), self._turn:
                    awake = box.in_background(self._keep_awake())
                    try:
                        return await self._take(keep)
                    finally:
                        await cancel_all([awake])
            except SandboxError:
                if not box.ended:
                    with suppress(BackendUnavailable):
                        await box.inquire()
                if box.ended:
                    raise box.end(box.ended) from None
                raise

    async def _take(self, keep: bool) -> SandboxCheckpoint:
        account, box = self._account, self._box
        checkpoints.condemned.setdefault(box.id, set())
        if not self._in_doubt:
            self._unclaimed.claimed |= await checkpoints.ids_of(account, box.id, self._seconds)
        self._in_doubt = True
        self._unclaimed.own()
        request = account.client.checkpoint(box.id, None if keep else _LIFE_OF_THE_UNKEPT)
        try:
            made = await account.call("take a snapshot", request, self._seconds)
        except PlatformError as error:
            # Any other may still land: the doubt lasts until the next, or the sandbox's end.
            if 400 <= (error.status or 0) < 500:
                await self._tidy_up()
            raise
        try:
            made = await self._until_durable(made.id)
        except SandboxError:
            await self._tidy_up()
            raise
        await self._tidy_up(but=made.id)
        if not keep:
            self._checkpoint(made.id).own()
        self._unclaimed.claimed.add(made.id)
        if self._in_doubt:
            self._unclaimed.own()
        else:
            self._unclaimed.disown()
        return made

    def _checkpoint(self, checkpoint_id: str) -> checkpoints.Checkpoint:
        return checkpoints.Checkpoint(self._account.credentials, checkpoint_id, self._seconds)

    @repeated_on_500
    async def _until_durable(self, checkpoint_id: str) -> SandboxCheckpoint:
        account, name, seconds = self._account, self._box.name, self._box.config.build_timeout

        async def wait() -> SandboxCheckpoint:
            try:
                return await account.client.wait_for_checkpoint(checkpoint_id, seconds)
            except TimeoutError:
                cause = f" in {seconds:g} s. Try again, or raise `build_timeout`"
            except RuntimeError as error:
                cause = f": {account.redact(error)}. Check the account's storage, and try again"
            raise SandboxError(f"Prime could not store a snapshot of {name}{cause}.")

        return await account.call("store a snapshot", wait(), seconds + self._seconds)

    async def _tidy_up(self, but: str = "") -> None:
        """The SDK repeats a request whose reply was cut, which makes two. `close` does the rest."""
        account, sandbox_id = self._account, self._box.id
        with suppress(BackendUnavailable):
            found = await checkpoints.ids_of(account, sandbox_id, self._seconds)
            for each in found - self._unclaimed.claimed - {but}:
                checkpoints.condemn(account, sandbox_id, each, self._seconds)
            for each in list(checkpoints.condemned[sandbox_id]):
                await checkpoints.delete(account, sandbox_id, each, self._seconds)
            self._in_doubt = False

    async def _keep_awake(self) -> None:
        """The platform may not count a checkpoint as activity, and would lose it."""
        while idle_timeout := self._box.config.idle_timeout:
            with suppress(SandboxUnreachable):
                await self._helper.ask(self._helper.controller, "identify")
            await asyncio.sleep(min(_LONGEST_SILENCE, idle_timeout / 3))

    async def close(self) -> None:
        """Remove what had to wait until the sandbox was deleted."""
        for each in checkpoints.condemned.pop(self._box.id, ()):
            self._left.append(self._checkpoint(each))
            self._left[-1].own()
        if not self._in_doubt:
            self._unclaimed.disown()
        removals = (resource.remove() for resource in (*self._left, self._unclaimed))
        for failure in filter(None, await asyncio.gather(*removals, return_exceptions=True)):
            raise failure
