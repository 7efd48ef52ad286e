"""What a backend does not declare, it refuses by name."""

from __future__ import annotations

import inspect
from collections.abc import Callable

from ..._core.capabilities import Capability
from ..._core.config import Network
from ..._core.errors import Unsupported
from .._check import Subject, check, exists, expect, raises


async def _refused(s: Subject, flag: Capability, *attempts: Callable[[], object]) -> None:
    async def make(attempt: Callable[[], object]) -> None:
        if inspect.isawaitable(outcome := attempt()):
            await outcome

    for number, attempt in enumerate(attempts, 1):
        message = str(await raises(Unsupported, make(attempt), f"use {number} of {flag}"))
        expect(flag in message, f"the refusal does not name {flag}")
        expect(s.rt.config.type in message, "the refusal does not name the backend")


@check(refuses=Capability.TASK_IMAGES)
async def images_are_refused(s: Subject) -> None:
    await _refused(s, Capability.TASK_IMAGES, lambda: s.fresh(image="some-image"))


@check(refuses=Capability.USER_SWITCHING)
async def other_users_are_refused(s: Subject) -> None:
    user = "someone-else"
    await _refused(
        s,
        Capability.USER_SWITCHING,
        lambda: s.rt.shell(": > ran", user=user),
        lambda: s.rt.spawn(["sh", "-c", ": > ran"], user=user),
        lambda: s.rt.start_job(["sh", "-c", ": > ran"], user=user),
        lambda: s.rt.write_text("ran", "", user=user),
        lambda: s.rt.read_bytes(".keep", user=user),
        lambda: s.rt.bind(user=user),
    )
    expect(not await exists(s.rt, "ran"), "something ran as the wrong user")


@check(refuses=Capability.PORT_EXPOSURE)
async def exposing_is_refused(s: Subject) -> None:
    await _refused(s, Capability.PORT_EXPOSURE, lambda: s.rt.expose(8000))


@check(refuses=Capability.COMPOSE)
async def compose_is_refused(s: Subject) -> None:
    await _refused(
        s,
        Capability.COMPOSE,
        lambda: s.fresh(compose="compose.yaml"),
        lambda: s.rt.service("main"),
        lambda: s.rt.services,
    )


@check(refuses=Capability.HOST_ACCESS)
async def reaching_the_host_is_refused(s: Subject) -> None:
    await _refused(s, Capability.HOST_ACCESS, lambda: s.rt.reach_host(8000))


@check(refuses=Capability.NETWORK_POLICY)
async def network_policies_are_refused(s: Subject) -> None:
    await _refused(
        s,
        Capability.NETWORK_POLICY,
        lambda: s.fresh(network=Network(allow=("example.com",))),
        lambda: s.fresh(network=Network(block=("example.com",))),
        lambda: s.rt.set_network("none"),
    )


@check(refuses=Capability.RESOURCE_LIMITS)
async def limits_are_refused(s: Subject) -> None:
    await _refused(
        s,
        Capability.RESOURCE_LIMITS,
        lambda: s.fresh(cpus=1),
        lambda: s.fresh(memory_gb=1),
        lambda: s.fresh(disk_gb=1),
        lambda: s.fresh(gpu="A100:2"),
    )


@check(refuses=Capability.SNAPSHOTS)
async def snapshots_are_refused(s: Subject) -> None:
    await _refused(s, Capability.SNAPSHOTS, s.rt.snapshot, lambda: s.fresh(snapshot="some-id"))


@check(refuses=Capability.PTY)
async def terminals_are_refused(s: Subject) -> None:
    await _refused(s, Capability.PTY, lambda: s.rt.spawn(["true"], pty=True))
