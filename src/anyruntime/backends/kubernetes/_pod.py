"""One pod: its creation, its start, why it ended, and its removal."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from .. import GuestExit, NoUsablePython, OwnedResource
from ..errors import BackendUnavailable, StartFailed, gone
from ..utils import progress, unless_status
from . import _status as status
from ._client import ApiError, Client, ExecLink, Refusal, with_retries
from ._config import CONTAINER, KubernetesConfig
from ._credentials import Source
from ._manifest import argv_later

# The kubelet may take this many seconds to report an exit that the stream has shown already.
_EXIT_REPORT_WAIT = 10.0
_KILLED = 137
# The kubelet pauses for 10, 20 and 40 s between its attempts to pull an image.
_PULL_ATTEMPTS = 4


class NeedsRestricting(StartFailed):
    """The namespace enforces the restricted Pod Security Standard."""


class PodResource(OwnedResource):
    kind = "pod"

    def __init__(self, source: Source, pods: str, name: str, timeout: float) -> None:
        super().__init__(name, timeout=timeout, location=(source, pods))
        self._source, self.path = source, f"{pods}/{name}"

    async def _delete(self) -> bool:
        """With no grace period, the name is free at once. The client does its own retries."""
        async with Client.using(self._source) as client:
            reply = client.call("DELETE", self.path, self.timeout, gracePeriodSeconds="0")
            return await unless_status(404, reply) is not None

    async def _is_running(self) -> bool:
        async with Client.using(self._source) as client:
            pod = await unless_status(404, client.call("GET", self.path, self.timeout))
        return bool(pod and not status.has_ended(pod))

    async def outlast(self) -> bool:
        async with Client.using(self._source):
            return await super().outlast()

    async def remove_orphan(self) -> None:
        async with Client.using(self._source):  # Each new client would run the login plugin again.
            await super().remove_orphan()

    def _was_refused(self, error: Exception) -> bool:
        return isinstance(error, ApiError) and error.status is not None and error.status < 500


class Pod:
    def __init__(self, client: Client, pods: str, name: str, config: KubernetesConfig) -> None:
        self._client, self._pods, self._name, self._config = client, pods, name, config
        self.resource = PodResource(client.source, pods, name, config.start_timeout)
        self._path = self.resource.path
        self._link: ExecLink | None = None
        """This is the first stream, which alone tells the guest's exit code."""
        self._later_links: list[ExecLink] = []
        self._has_seen_exit = False
        """Whether a later stream has ended by itself, as it does when the guest dies."""
        self._pull_error: str | None = None
        self._last_pull_error: str | None = None
        self._failed_pulls = 0

    async def create(self, manifest: dict[str, Any]) -> None:
        room_by = time.monotonic() + self._config.schedule_timeout

        async def attempt() -> None:
            try:
                await self.resource.create(lambda: self._post(manifest))
            except ApiError as error:
                # A quota goes on counting a deleted pod for a moment, such as the one we replace.
                if "exceeded quota" in error.cause and time.monotonic() < room_by:
                    error.retry_after = 0
                raise

        try:
            await with_retries(attempt, self._config.start_timeout)
        except ApiError as error:
            if not self.resource._was_refused(error):
                raise
            raise _refusal(error, self._name) from None

    async def _post(self, manifest: dict[str, Any]) -> None:
        seconds = self._config.start_timeout
        try:
            # Without strict validation, a misspelt key of the overlay would be dropped.
            await self._client.call_once(
                "POST", self._pods, seconds, manifest, fieldValidation="Strict"
            )
        except ApiError as error:
            # A pod that already exists is our own, from an attempt whose reply was lost.
            if not (error.status == 409 and error.cause.endswith("already exists")):
                raise

    async def until_running(self, python: str) -> None:
        config, loop = self._config, asyncio.get_running_loop()
        give_up_at, no_node = loop.time() + config.pull_timeout, None
        selector = f"metadata.name={self._name}"
        try:
            async with asyncio.timeout_at(give_up_at) as deadline:
                while True:
                    watching = self._client.watch(
                        self._pods, config.response_timeout, fieldSelector=selector
                    )
                    async with watching as events:
                        async for event in events:
                            if event["type"] == "ERROR":
                                break
                            if self._has_started(event, python):
                                return
                            had_none, no_node = no_node, status.unschedulable(event["object"])
                            if not (had_none and no_node):
                                soon = loop.time() + config.schedule_timeout
                                deadline.reschedule(soon if no_node else give_up_at)
                    if await self._get() is None:  # It was deleted while no watch was open.
                        raise self._failed("its pod was deleted. Try again")
                    await asyncio.sleep(0.2)
        except TimeoutError:
            why = f": {self._last_pull_error}" if self._last_pull_error else ""
            raise self._failed(
                f"{no_node}. Ask for less, or raise `schedule_timeout` to wait for a node"
                if no_node
                else f"it was pending for {config.pull_timeout:g} s (`pull_timeout`){why}. "
                "See `kubectl get events`"
            ) from None

    def _has_started(self, event: dict[str, Any], python: str) -> bool:
        pod = event["object"]
        if event["type"] == "DELETED":
            raise self._failed(f"{status.disruption(pod) or 'its pod was deleted'}. Try again")
        if status.lacks_program(pod, python):
            raise NoUsablePython(f"{python} cannot be found or run")
        if status.exit_of(pod) and not (status.is_out_of_memory(pod) or status.disruption(pod)):
            raise NoUsablePython(status.exit_of(pod))
        if failure := status.start_failure(pod):
            raise self._failed(failure)
        self._count_failed_pulls(pod)
        return status.is_running(pod)

    def _count_failed_pulls(self, pod: dict[str, Any]) -> None:
        """Give up after a few failed pulls, as the kubelet would retry for ever."""
        before, self._pull_error = self._pull_error, status.pull_error(pod)
        if not (error := self._pull_error) or error == before:
            return
        self._last_pull_error = error
        self._failed_pulls += not status.is_throttled(error)
        if self._failed_pulls >= _PULL_ATTEMPTS:
            raise self._failed(f"{error}. Check that the node can reach the registry")
        progress.info("%s. The node will try again", error)

    def _failed(self, cause: str) -> StartFailed:
        return StartFailed(f"Sandbox {self._name} could not start: {cause}.")

    async def exec(self, argv: Sequence[str]) -> ExecLink:
        try:
            seconds = self._config.response_timeout
            self._link = ExecLink(await self._client.exec(self._path, seconds, CONTAINER, argv))
        except ApiError as error:
            if error.status is None or isinstance(error, Refusal):
                raise
            failure = (pod := await self._get()) and status.start_failure(pod)
            raise self._failed(failure or f"exec got {error.status}. Check its node") from None
        return self._link

    async def exec_again(self, python_args: Sequence[str]) -> ExecLink:
        client, seconds = self._client, self._config.response_timeout
        pod = await unless_status(404, client.get_afresh(self._path, seconds))
        if not pod or status.has_ended(pod) or status.disruption(pod):
            raise gone(self._name, "lost", "its pod has ended")
        argv = [*argv_later(pod), *python_args]
        self._has_seen_exit |= any(old.exit_code is not None for old in self._later_links)
        link = ExecLink(await client.exec(self._path, seconds, CONTAINER, argv, afresh=True))
        self._later_links = [*(old for old in self._later_links if not old.sending.done()), link]
        return link

    async def _get(self) -> Any:
        seconds = self._config.response_timeout
        return await unless_status(404, self._client.call("GET", self._path, seconds))

    async def inspect_exit(self) -> GuestExit:
        code = self._link.exit_code if self._link else None
        if (end := GuestExit(exit_code=code)).expiry:
            return end
        # The guest never exits with 0. The API server reports that when it has lost the node's own
        # report, as it can if the guest dies while we are still writing to it.
        may_be_killed = code in (_KILLED, 0) or (code is None and self._has_seen_exit)
        give_up_at = time.monotonic() + (_EXIT_REPORT_WAIT if may_be_killed else 0)
        with suppress(BackendUnavailable):
            while pod := await self._get():
                if cause := status.disruption(pod):
                    return GuestExit(cause=cause)
                if status.exit_of(pod) or time.monotonic() >= give_up_at:
                    if (may_be_killed or code is None) and status.is_out_of_memory(pod):
                        return GuestExit(out_of_memory=True)
                    if not code and status.exit_of(pod):
                        return GuestExit()
                    break
                await asyncio.sleep(0.2)
            else:
                return GuestExit(cause="its pod was deleted")
        if not code:  # A pod ends with its guest, so that may well be running.
            return GuestExit(confirmed=False, cause="its stream was cut")
        return GuestExit(exit_code=code, cause=f"its guest exited with code {code}")

    async def remove(self) -> None:
        for link in filter(None, (self._link, *self._later_links)):
            link.close()
            await asyncio.wait([link.sending])
        await self.resource.remove()


def _refusal(error: ApiError, name: str) -> Exception:
    if isinstance(error, Refusal):
        return error
    kind = NeedsRestricting if 'PodSecurity "restricted' in error.cause else StartFailed
    advice = "Check the config against the cluster's reason."
    if "exceeded quota" in error.cause:
        advice = "Run fewer at once, ask for less, or raise the quota."
    elif error.is_busy:
        advice = "Start fewer at once, or raise `start_timeout`."
    return kind(f"The cluster refused sandbox {name}: {error.cause}. {advice}")
