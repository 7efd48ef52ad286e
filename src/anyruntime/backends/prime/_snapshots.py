"""Snapshots as Prime's checkpoints. None is left whose id the caller did not get."""

from __future__ import annotations

import asyncio
import re
from contextlib import suppress

from prime_sandboxes import Sandbox as SandboxRecord
from prime_sandboxes import SandboxCheckpoint

from .. import Provider, Runtime, Snapshot
from ..errors import (
    BackendUnavailable,
    ConfigError,
    SandboxError,
    StartFailed,
    printable,
)
from ..utils import gather_all, gather_or_cancel, log, timestamp_of
from ._account import Account, Credentials, PlatformError, repeated_on_500
from ._config import PrimeConfig
from ._resources import MARKER_LABEL, PrimeResource, is_running, no_such_snapshot
from ._sandbox import Sandbox

# The SDK pastes an id into a path, which could become the route that deletes them all.
_ID = re.compile(r"\w[\w.-]{0,63}", re.ASCII)
_CONFLICT = 409
_LONGEST_CONFLICT = 15.0

# Prime refuses to delete a running sandbox's newest checkpoint, so its deletion is deferred. These
# count as deleted already. Each sandbox of this process that has taken a snapshot has an entry.
_deferred: dict[str, dict[str, _Checkpoint]] = {}
# A snapshot with keep=False expires after this long, in case the watchdog is lost too. Prime
# cannot extend that time, so it must outlast any run.
_TEMPORARY_LIFETIME = 30 * 24 * 3600


def _is_deferred(checkpoint_id: str) -> bool:
    return any(checkpoint_id in ids for ids in list(_deferred.values()))


@repeated_on_500
async def _find(account: Account, checkpoint_id: str, seconds: float) -> SandboxCheckpoint | None:
    request = account.client.get_checkpoint(checkpoint_id)
    return await account.call_if_exists("show a snapshot", request, seconds)


@repeated_on_500
async def _source(account: Account, sandbox_id: str, seconds: float) -> SandboxRecord | None:
    """Return None once Prime has archived the sandbox's record, about a week after its end."""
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
    request = account.client.list_all_checkpoints(team, sandbox_id, labels=[MARKER_LABEL])
    # A checkpoint with memory comes from a pause, which we never ask for.
    return [c for c in await account.call("list snapshots", request, seconds) if not c.has_memory]


async def list_snapshots(account: Account, provider: Provider) -> list[Snapshot]:
    """Return our checkpoints that a sandbox can start from."""
    seconds = provider.config.response_timeout
    found = [
        checkpoint
        for checkpoint in await _labelled(account, seconds)
        if checkpoint.state == "DURABLE" and not _is_deferred(checkpoint.id)
    ]
    ids = list({checkpoint.sandbox_id for checkpoint in found})
    sources = await gather_or_cancel(_source(account, each, seconds) for each in ids)
    names = {
        each: source.name if source else each
        for each, source in zip(ids, sources, strict=True)
        if not source or MARKER_LABEL in source.labels
    }
    return [_snapshot(provider, c, names[c.sandbox_id]) for c in found if c.sandbox_id in names]


def _snapshot(owner: Runtime | Provider, checkpoint: SandboxCheckpoint, source: str) -> Snapshot:
    created = timestamp_of(checkpoint.created_at)
    return Snapshot(owner, id=checkpoint.id, created=created, source=source)


async def check_restorable(account: Account, snapshot: str, config: PrimeConfig) -> None:
    """Lookups are rate-limited, so most missing snapshots are left for the create to report."""
    if not _ID.fullmatch(snapshot) or _is_deferred(snapshot):
        raise no_such_snapshot(snapshot)
    if config.disk_gb:
        found = await _find(account, snapshot, config.response_timeout)
        if found and 0 < (found.disk_size_bytes or 0) < config.disk_gb * 10**9:
            raise StartFailed(
                f"The disk of the snapshot {snapshot} is smaller than disk_gb={config.disk_gb:g}, "
                "and Prime cannot grow it. Take the snapshot of a sandbox with that `disk_gb`."
            )


async def remove_snapshot(account: Account, checkpoint_id: str, seconds: float) -> None:
    """Delete the snapshot with an id that a caller gave, after checking that it is ours."""
    not_ours = ConfigError(
        f"{printable(checkpoint_id, 100)!r} is not the id of a snapshot of anyruntime's. "
        "See `runtime snapshots ls prime`."
    )
    if not _ID.fullmatch(checkpoint_id):
        raise not_ours
    checkpoint = _Checkpoint(account.credentials, checkpoint_id, seconds)
    found = await _find(account, checkpoint_id, seconds)
    if not found or found.state == "DELETING":
        checkpoint.disown()
        return
    if source := await _source(account, found.sandbox_id, seconds):
        is_ours = MARKER_LABEL in source.labels and not found.has_memory
    else:
        is_ours = found.id in {c.id for c in await _labelled(account, seconds, found.sandbox_id)}
    if not is_ours:
        raise not_ours
    if found.sandbox_id in _deferred:
        checkpoint.defer(found.sandbox_id)
        await checkpoint.delete_unless_in_use(wait=False)
        return
    runs = source is not None and source.status == "RUNNING"
    if not await checkpoint.delete_unless_in_use(wait=not runs):
        user = f"sandbox {printable(source.name)}" if source and runs else "its sandboxes"
        raise SandboxError(
            f"The snapshot {checkpoint_id} is in use: Prime keeps one that is still being taken, "
            f"or is the newest of a running sandbox. Stop {user}, and try again."
        )


class _InUse(SandboxError):
    """Prime keeps a running sandbox's newest checkpoint, and may for a moment after its end."""


class _CheckpointResource(PrimeResource):
    async def delete(self, *, timeout: float | None = None) -> bool:
        """Wait only briefly for a checkpoint that is in use, as a copy may need it for long."""
        seconds = self.timeout if timeout is None else timeout
        return await super().delete(timeout=min(seconds, _LONGEST_CONFLICT))

    def _is_transient(self, error: Exception) -> bool:
        return isinstance(error, _InUse)


class _Checkpoint(_CheckpointResource):
    """One checkpoint, whose `name` is its id."""

    kind = "snapshot"
    source = ""
    """The id of its sandbox, which Prime keeps it for while that lingers."""

    async def _is_running(self) -> bool:
        async with Account.using(self._credentials) as account:
            return await is_running(account, self.source, self.timeout)

    @repeated_on_500
    async def _delete(self) -> bool:
        if not _ID.fullmatch(self.name):
            raise BackendUnavailable(
                "Prime gave a snapshot no usable id, so it cannot be deleted. Report this."
            )
        async with Account.using(self._credentials) as account:
            request = account.client.delete_checkpoint(self.name)
            try:
                await account.call_if_exists(f"delete snapshot {self.name}", request, self.timeout)
            except PlatformError as error:
                if error.status != _CONFLICT:
                    raise
                raise _InUse(
                    "it is in use, as Prime keeps one that is being taken or that a sandbox needs"
                ) from None
        return True

    def defer(self, sandbox_id: str) -> None:
        """Count it as deleted, and delete it at the latest when that sandbox stops."""
        self.own()
        _deferred[sandbox_id][self.name] = self

    async def delete_unless_in_use(self, *, wait: bool) -> bool:
        """Return whether it was deleted. Without `wait`, Prime is asked only once."""
        try:
            await self.delete(timeout=None if wait else 0)
        except BackendUnavailable as error:
            if isinstance(error.__cause__, _InUse):
                return False
            raise
        for checkpoints in list(_deferred.values()):
            checkpoints.pop(self.name, None)
        self.disown()
        return True


class _UnclaimedCheckpoints(_CheckpointResource):
    """The checkpoints of one sandbox whose ids no caller got, as after a lost reply."""

    kind = "the unclaimed snapshots of sandbox"
    sandbox_is_deleted = False

    def __init__(self, credentials: Credentials, sandbox_id: str, seconds: float) -> None:
        super().__init__(credentials, sandbox_id, seconds)
        self.claimed: set[str] = set()

    async def outlast(self) -> bool:
        """Those of a lingering sandbox cannot be told from what its next owner takes."""
        return not self.linger

    async def _delete(self) -> bool:
        async with Account.using(self._credentials) as account:
            if not self.sandbox_is_deleted:
                source = await _source(account, self.name, self.timeout)
                if source and source.status == "RUNNING":  # A request may still be on its way.
                    raise _InUse("it still runs")
            ids = await _ids_of(account, self.name, self.timeout) - self.claimed
            checkpoints = (_Checkpoint(self._credentials, each, self.timeout) for each in ids)
            await gather_all(checkpoint._delete() for checkpoint in checkpoints)
        return True


class Snapshots:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox, self._account = sandbox, (account := sandbox.account)
        self._seconds = sandbox.config.response_timeout
        self._taking = asyncio.Lock()
        self._unclaimed = _UnclaimedCheckpoints(account.credentials, sandbox.id, self._seconds)
        self._remove_at_close: list[PrimeResource] = [self._unclaimed]
        self._in_doubt = False
        """Whether a request of ours may have made a checkpoint that is not claimed."""

    async def take(self, runtime: Runtime, keep: bool) -> Snapshot:
        sandbox = self._sandbox
        self._unclaimed.let_linger(sandbox.config.linger)
        try:
            async with sandbox.while_running(), self._taking:
                return _snapshot(runtime, await self._take(keep), sandbox.name)
        except SandboxError:
            if not sandbox.ended:
                with suppress(BackendUnavailable):
                    await sandbox.check_running()
            if sandbox.ended:
                raise sandbox.end(sandbox.ended) from None
            raise

    async def _take(self, keep: bool) -> SandboxCheckpoint:
        account, sandbox = self._account, self._sandbox
        _deferred.setdefault(sandbox.id, {})
        if not self._in_doubt:
            self._unclaimed.claimed |= await _ids_of(account, sandbox.id, self._seconds)
        self._in_doubt = True
        self._unclaimed.own()
        request = account.client.checkpoint(sandbox.id, None if keep else _TEMPORARY_LIFETIME)
        try:
            made = await account.call("take a snapshot", request, self._seconds)
        except PlatformError as error:
            # Unless Prime refused it, the request may still take effect. The next snapshot or
            # the sandbox's end then cleans up.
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

    def _checkpoint(self, checkpoint_id: str) -> _Checkpoint:
        checkpoint = _Checkpoint(self._account.credentials, checkpoint_id, self._seconds)
        checkpoint.source = self._sandbox.id
        checkpoint.let_linger(self._sandbox.config.linger or self._sandbox.config.keep_on_error)
        return checkpoint

    @repeated_on_500
    async def _until_durable(self, checkpoint_id: str) -> SandboxCheckpoint:
        account, seconds = self._account, self._sandbox.config.build_timeout

        async def wait() -> SandboxCheckpoint:
            try:
                return await account.client.wait_for_checkpoint(checkpoint_id, seconds)
            except TimeoutError:
                cause = f" in {seconds:g} s. Try again, or raise `build_timeout`"
            except RuntimeError as error:
                cause = f": {account.redact(error)}. Check the account's storage, and try again"
            raise SandboxError(f"Prime could not store a snapshot of {self._sandbox.name}{cause}.")

        return await account.call("store a snapshot", wait(), seconds + self._seconds)

    async def _tidy_up(self, but: str = "") -> None:
        """Delete the unclaimed and the deferred checkpoints, or leave them to `close`.

        The SDK repeats a request whose reply was cut, which makes a second checkpoint.
        """
        account, sandbox_id = self._account, self._sandbox.id
        with suppress(BackendUnavailable):
            found = await _ids_of(account, sandbox_id, self._seconds)
            for each in found - self._unclaimed.claimed - {but}:
                self._checkpoint(each).defer(sandbox_id)
            for checkpoint in list(_deferred[sandbox_id].values()):
                await checkpoint.delete_unless_in_use(wait=False)
            self._in_doubt = False

    def leave(self, linger: float) -> None:
        """The sandbox runs on, so what Prime keeps for it must wait for its end elsewhere."""
        self._unclaimed.disown()
        for checkpoint in _deferred.pop(self._sandbox.id, {}).values():
            checkpoint.source = self._sandbox.id
            checkpoint.let_linger(linger)
            checkpoint.hand_over()

    async def close(self) -> None:
        """Remove what had to wait until the sandbox was deleted."""
        self._remove_at_close += _deferred.pop(self._sandbox.id, {}).values()
        self._unclaimed.sandbox_is_deleted = True
        if not self._in_doubt:
            self._unclaimed.disown()
        try:
            await gather_all(resource.remove() for resource in self._remove_at_close)
        except BackendUnavailable as error:  # The sandbox is gone, and a copy may need this yet.
            log.warning("A snapshot of %s stays for now. %s", self._sandbox.name, error)
