"""Snapshots as Prime's checkpoints. None is left whose id the caller did not get."""

from __future__ import annotations

import asyncio
import re
from contextlib import suppress

from prime_sandboxes import Sandbox, SandboxCheckpoint

from .. import BackendUnavailable, ConfigError, SandboxError, SandboxUnreachable, StartFailed
from ..utils import cancel_all, gather_or_cancel, printable
from ._account import Account, Credentials, PlatformError, repeated_on_500
from ._config import PrimeConfig
from ._helper import Helper
from ._resources import OURS, PrimeResource, no_such_snapshot

# The SDK pastes it into a path, which could then be the route that deletes them all.
_ID = re.compile(r"\w[\w.-]{0,63}", re.ASCII)
_CONFLICT = 409
_LONGEST_CONFLICT = 15.0

# Prime keeps a running sandbox's newest checkpoint. For each sandbox of this process that has
# taken one, these count as deleted, and go once they can.
_condemned: dict[str, set[str]] = {}
# For when the watchdog is lost too. It cannot be extended, so it must outlast any run.
_LIFE_OF_THE_UNKEPT = 30 * 24 * 3600
_LONGEST_SILENCE = 60.0


def _is_condemned(checkpoint_id: str) -> bool:
    return any(checkpoint_id in ids for ids in list(_condemned.values()))


@repeated_on_500
async def _find(account: Account, checkpoint_id: str, seconds: float) -> SandboxCheckpoint | None:
    request = account.client.get_checkpoint(checkpoint_id)
    return await account.call_if_exists("show a snapshot", request, seconds)


@repeated_on_500
async def _source(account: Account, sandbox_id: str, seconds: float) -> Sandbox | None:
    """None once Prime has archived its record, about a week after its end."""
    request = account.client.get(sandbox_id)
    return await account.call_if_exists("show a snapshot's sandbox", request, seconds)


@repeated_on_500
async def _ids_of(account: Account, sandbox_id: str, seconds: float) -> set[str]:
    request = account.client.list_checkpoints(sandbox_id)
    found = await account.call_if_exists("list a sandbox's snapshots", request, seconds)
    return {c.id for c in found or () if c.sandbox_id == sandbox_id and not c.has_memory}


@repeated_on_500
async def _labelled(
    account: Account, seconds: float, sandbox_id: str | None = None
) -> list[SandboxCheckpoint]:
    """A checkpoint has no labels, but Prime filters by those that its sandbox had."""
    team = account.credentials.team
    request = account.client.list_all_checkpoints(team, sandbox_id, labels=[OURS])
    # One with memory is that of a pause, which we never ask for.
    return [c for c in await account.call("list snapshots", request, seconds) if not c.has_memory]


async def list_snapshots(account: Account, seconds: float) -> list[tuple[SandboxCheckpoint, str]]:
    """Those that a sandbox can start from, each with the name of its source."""
    found = [
        checkpoint
        for checkpoint in await _labelled(account, seconds)
        if checkpoint.state == "DURABLE" and not _is_condemned(checkpoint.id)
    ]
    ids = list({checkpoint.sandbox_id for checkpoint in found})
    sources = await gather_or_cancel(_source(account, each, seconds) for each in ids)
    names = {
        each: source.name if source else each
        for each, source in zip(ids, sources, strict=True)
        if not source or OURS in source.labels
    }
    return [(c, names[c.sandbox_id]) for c in found if c.sandbox_id in names]


async def check_restorable(account: Account, snapshot: str, config: PrimeConfig) -> None:
    """Lookups are rationed, so it is left to the create to find most of those that are missing."""
    if not _ID.fullmatch(snapshot) or _is_condemned(snapshot):
        raise no_such_snapshot(snapshot)
    if config.disk_gb:
        found = await _find(account, snapshot, config.response_timeout)
        if found and 0 < (found.disk_size_bytes or 0) < config.disk_gb * 10**9:
            raise StartFailed(
                f"The disk of the snapshot {snapshot} is smaller than disk_gb={config.disk_gb:g}, "
                "and Prime cannot grow it. Take the snapshot of a sandbox with that `disk_gb`."
            )


async def remove_snapshot(account: Account, checkpoint_id: str, seconds: float) -> None:
    """For an id that a caller gave."""
    not_ours = ConfigError(
        f"{printable(checkpoint_id, 100)!r} is not the id of a snapshot of anyruntime's. "
        "See `runtime snapshots ls prime`."
    )
    if not _ID.fullmatch(checkpoint_id):
        raise not_ours
    found = await _find(account, checkpoint_id, seconds)
    if not found or found.state == "DELETING":
        Checkpoint(account.credentials, checkpoint_id, seconds).disown()
        return
    if source := await _source(account, found.sandbox_id, seconds):
        is_ours = OURS in source.labels and not found.has_memory
    else:
        is_ours = found.id in {c.id for c in await _labelled(account, seconds, found.sandbox_id)}
    if not is_ours:
        raise not_ours
    if _condemn(account, found.sandbox_id, checkpoint_id, seconds):
        await _delete_unless_kept(account, found.sandbox_id, checkpoint_id, seconds)
    elif not source or source.status != "RUNNING":
        checkpoint = Checkpoint(account.credentials, checkpoint_id, seconds)
        await checkpoint.delete()
        checkpoint.disown()
    elif not await _delete_unless_kept(account, found.sandbox_id, checkpoint_id, seconds):
        raise SandboxError(
            f"The snapshot {checkpoint_id} is in use: Prime keeps one that is still being taken, "
            f"or is the newest of a running sandbox. Stop sandbox {printable(source.name)}, and "
            "try again."
        )


def _condemn(account: Account, sandbox_id: str, checkpoint_id: str, seconds: float) -> bool:
    """Return whether the sandbox is this process's, so that its end will see to it."""
    if (ids := _condemned.get(sandbox_id)) is None:
        return False
    Checkpoint(account.credentials, checkpoint_id, seconds).own()
    ids.add(checkpoint_id)
    return True


@repeated_on_500
async def _delete(account: Account, checkpoint_id: str, seconds: float) -> bool:
    if not _ID.fullmatch(checkpoint_id):
        raise BackendUnavailable(
            "Prime gave a snapshot no usable id, so it cannot be deleted. Report this."
        )
    request = account.client.delete_checkpoint(checkpoint_id)
    try:
        await account.call_if_exists(f"delete snapshot {checkpoint_id}", request, seconds)
    except PlatformError as error:
        if error.status != _CONFLICT:
            raise
        return False
    return True


async def _delete_unless_kept(
    account: Account, sandbox_id: str, checkpoint_id: str, seconds: float
) -> bool:
    """False if Prime keeps it for now."""
    if is_deleted := await _delete(account, checkpoint_id, seconds):
        _condemned.get(sandbox_id, set()).discard(checkpoint_id)
        Checkpoint(account.credentials, checkpoint_id, seconds).disown()
    return is_deleted


class _InUse(SandboxError):
    """Prime keeps a running sandbox's newest checkpoint, and may for a moment after its end."""


class _Checkpoints(PrimeResource):
    def __init__(self, credentials: Credentials, name: str, seconds: float) -> None:
        super().__init__(credentials, name, min(seconds, _LONGEST_CONFLICT))
        self._seconds = seconds

    def _is_transient(self, error: Exception) -> bool:
        return isinstance(error, _InUse)


class Checkpoint(_Checkpoints):
    kind = "snapshot"

    async def _delete(self) -> bool:
        async with Account.using(self._credentials) as account:
            if not await _delete(account, self.name, self._seconds):
                raise _InUse(
                    "it is in use, as Prime keeps one that is being taken or that a sandbox needs"
                )
        return True


class Unclaimed(_Checkpoints):
    """The checkpoints of one sandbox that nobody was told of, as after a lost reply."""

    kind = "the unclaimed snapshots of sandbox"

    def __init__(self, credentials: Credentials, sandbox_id: str, timeout: float) -> None:
        super().__init__(credentials, sandbox_id, timeout)
        self.claimed: set[str] = set()

    async def _delete(self) -> bool:
        async with Account.using(self._credentials) as account:
            source = await _source(account, self.name, self._seconds)
            if source and source.status == "RUNNING":  # A request may still be on its way.
                raise _InUse("it still runs")
            for each in await _ids_of(account, self.name, self._seconds) - self.claimed:
                await Checkpoint(self._credentials, each, self._seconds)._delete()
        return True


class Snapshots:
    def __init__(self, helper: Helper) -> None:
        self._helper, self._box, self._account = helper, helper.box, helper.box.account
        self._seconds = self._box.config.response_timeout
        self._turn = asyncio.Lock()
        self._unclaimed = Unclaimed(self._account.credentials, self._box.id, self._seconds)
        self._left: list[Checkpoint] = []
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
        _condemned.setdefault(box.id, set())
        if not self._in_doubt:
            self._unclaimed.claimed |= await _ids_of(account, box.id, self._seconds)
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

    def _checkpoint(self, checkpoint_id: str) -> Checkpoint:
        return Checkpoint(self._account.credentials, checkpoint_id, self._seconds)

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
            found = await _ids_of(account, sandbox_id, self._seconds)
            for each in found - self._unclaimed.claimed - {but}:
                _condemn(account, sandbox_id, each, self._seconds)
            for each in list(_condemned[sandbox_id]):
                await _delete_unless_kept(account, sandbox_id, each, self._seconds)
            self._in_doubt = False

    async def _keep_awake(self) -> None:
        """The platform may not count a checkpoint as activity, and would lose it."""
        while idle_timeout := self._box.config.idle_timeout:
            with suppress(SandboxUnreachable):
                await self._helper.ask(self._helper.controller, "identify")
            await asyncio.sleep(min(_LONGEST_SILENCE, idle_timeout / 3))

    async def close(self) -> None:
        """Remove what had to wait until the sandbox was deleted."""
        for each in _condemned.pop(self._box.id, ()):
            self._left.append(self._checkpoint(each))
            self._left[-1].own()
        if not self._in_doubt:
            self._unclaimed.disown()
        removals = (resource.remove() for resource in (*self._left, self._unclaimed))
        for failure in filter(None, await asyncio.gather(*removals, return_exceptions=True)):
            raise failure
