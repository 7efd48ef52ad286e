"""Each declared capability is proved, and each other one is refused by name."""

from __future__ import annotations

import inspect
import os
import re
import tempfile
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from typing import Any

from ..._core.capabilities import Capability
from ..._core.config import Network
from ..._core.errors import StartFailed, UnknownUser, Unsupported
from ..._core.factory import backend_class
from ..._core.inventory import connect, list_snapshots
from ..._core.runtime import Runtime
from .._check import Check, MissingProgram, Subject, check, exists, expect, raises, same

_NOBODY_UID = "65534"
_OTHER_USER = "someone-else"
# Each of these options can put the workdir outside what a snapshot holds.
_ALL_SAVED: dict[str, Any] = {"mounts": (), "tmpfs": {}, "read_only": False}
# Prints the share of two seconds in which it ran. A step of 20 microseconds or more was a pause.
# A coarser measure would count the many short turns that it gets on a busy host as one long one.
_SHARE_OF_TIME_RUNNING = """
import time
ran, began = 0, time.monotonic()
last = began
while last - began < 2:
    now = time.monotonic()
    if now - last < 20e-6:
        ran += now - last
    last = now
print(ran / (last - began))
"""


async def _text(rt: Runtime, *paths: str) -> str:
    """The content of the first of these that exists."""
    for path in paths:
        with suppress(FileNotFoundError):
            return await rt.read_text(path, errors="replace")
    return ""


@check(needs=[Capability.TASK_IMAGES])
async def sandboxes_have_their_own_file_system(s: Subject) -> None:
    with tempfile.NamedTemporaryFile() as on_host:
        is_mounted = any(on_host.name.startswith(m.target) for m in s.rt.config.mounts)
        expect(is_mounted or not await exists(s.rt, on_host.name), "the host's files are visible")
    async with s.fresh(mounts=()) as other:
        expect(not await exists(other, f"{s.folder}/.keep"), "another sandbox's files are visible")


@check(needs=[Capability.TASK_IMAGES])
async def missing_image_fails_the_start(s: Subject) -> None:
    image = f"anyruntime.invalid/missing:{os.urandom(4).hex()}"
    rt = s.fresh_plain(image=image, pull="never", snapshot=None)
    try:
        error = await raises(StartFailed, rt.start(), "starting an image that does not exist")
    finally:
        await rt.stop()
    expect(image in str(error), "the error does not name the image")


async def _nobody(rt: Runtime) -> tuple[str, str, str | None]:
    """How to name an unprivileged user here, with its uid and home."""
    entry = re.search(
        r"^nobody:[^:]*:(\d+):\d+:[^:]*:([^:]*)", await _text(rt, "/etc/passwd"), re.M
    )
    return ("nobody", entry[1], entry[2]) if entry else (_NOBODY_UID, _NOBODY_UID, None)


async def _shared_folder(s: Subject) -> str:
    """A folder that any user can reach and write to. The workdir may be closed to them."""
    with tempfile.TemporaryDirectory() as local:
        os.chmod(local, 0o777)
        await s.rt.upload(local, folder := f"/dev/shm/{os.path.basename(s.folder)}-shared")
    s.litter.append(folder)
    return folder


@check(needs=[Capability.USER_SWITCHING])
async def files_are_accessed_as_the_user(s: Subject) -> None:
    nobody, _, _ = await _nobody(s.rt)
    await raises(UnknownUser, s.rt.read_bytes(".keep", user="no-such-user"), "an unknown user")
    rt = s.rt.bind(cwd=await _shared_folder(s))
    await rt.write_text("roots", "secret", user="root", mode=0o600)
    same(await rt.read_text("roots", user="root"), "secret", "root's file, to root")
    await raises(PermissionError, rt.read_bytes("roots", user=nobody), "reading root's file")
    await raises(PermissionError, rt.write_bytes("roots", b"", user=nobody), "writing root's file")
    await rt.write_text("sub/own", "mine", user=nobody, mode=0o600)
    same(await rt.bind(user=nobody).read_text("sub/own"), "mine", "the user's own private file")


@check("id", needs=[Capability.USER_SWITCHING])
async def commands_run_as_the_user(s: Subject) -> None:
    nobody, uid, home = await _nobody(s.rt)
    folder = await _shared_folder(s)
    argv = ["sh", "-c", 'id -u; id -G; echo "$HOME" > /dev/stdout']
    rt = s.rt.bind(cwd=folder)
    seen = (await rt.run(argv, user=nobody)).stdout
    seen_uid, groups, seen_home = seen.splitlines()
    same(seen_uid, uid, "the uid")
    expect("0" not in groups.split(), "the user is in root's group")
    if home and "HOME" not in rt.config.env and rt.config.user != nobody:
        same(seen_home, home, "HOME")
    same((await rt.run(argv, user=int(uid))).stdout, seen, "the same user by uid")
    same((await (await rt.start_job(argv, user=nobody)).wait()).stdout, seen, "a job")
    async with await rt.bind(user=nobody).spawn(argv) as process:
        same("".join([text async for text in process.stdout_text()]), seen, "a live process")
    same((await rt.run(["id", "-u"], user="root")).stdout, "0\n", "root's uid")
    await rt.write_text("roots", "secret", user="root", mode=0o600)
    expect(not (await rt.shell(": < roots", user=nobody)).ok, "a command read root's private file")
    await raises(UnknownUser, rt.shell(": > ran", user="no-such-user"), "an unknown user")
    expect(not await exists(rt, "ran"), "the unknown user's command ran as someone else")


@check(needs=[Capability.SNAPSHOTS])
async def snapshots_hold_the_files_of_their_moment(s: Subject) -> None:
    async with s.fresh(**_ALL_SAVED) as source:
        await source.write_text("state", "early")
        snapshot = await source.snapshot(keep=False)
        await source.write_text("state", "late")
    try:
        listed = [found.id for found in await list_snapshots(s.rt.config)]
        expect(snapshot.id in listed, "the snapshot is not listed")
        for _ in range(2):
            async with s.fresh(**_ALL_SAVED, snapshot=snapshot.id) as copy:
                same(await copy.read_text("state"), "early", "a file from the snapshot")
                await copy.write_text("state", "a copy's own")
    finally:
        await snapshot.delete()
    await snapshot.delete()
    async with AsyncExitStack() as stack:
        starting = stack.enter_async_context(s.fresh(snapshot=snapshot.id))
        await raises(StartFailed, starting, "starting from a deleted snapshot")


@check(needs=[Capability.SNAPSHOTS])
async def copies_from_a_fork_are_apart_and_leave_no_snapshot(s: Subject) -> None:
    """It catches copies that run together on one set of files, or that need their source."""
    async with AsyncExitStack() as stack:
        async with s.fresh(**_ALL_SAVED) as source:
            await source.write_text("state", "early")
            first, second = await source.fork(2)
            for copy in (first, second):
                stack.push_async_exit(copy)
            await source.write_text("state", "late")
            same(await first.read_text("state"), "early", "a copy's file, after its source wrote")
        await first.write_text("state", "the first's own")
        same(await second.read_text("state"), "early", "a copy's file, after another wrote")
        await first.stop()
        same(await second.read_text("state"), "early", "a copy's file, after another stopped")
    listed = [found.id for found in await list_snapshots(s.rt.config)]
    expect(first.config.snapshot not in listed, "the snapshot is left after its copies stopped")


@check(needs=[Capability.RESOURCE_LIMITS])
async def limits_reach_the_kernel(s: Subject) -> None:
    """A container shows its limits in its cgroup, and a virtual machine in its size."""
    limit, cgroup = 512 * 1024 * 1024, "/sys/fs/cgroup"
    async with s.fresh(memory_gb=0.5, cpus=1, gpu=None) as rt:
        memory = await _text(rt, f"{cgroup}/memory.max", f"{cgroup}/memory/memory.limit_in_bytes")
        quota = await _text(rt, f"{cgroup}/cpu.max", f"{cgroup}/cpu/cpu.cfs_quota_us")
        period = await _text(rt, f"{cgroup}/cpu/cpu.cfs_period_us")
        total = re.search(r"MemTotal:\s*(\d+)", await _text(rt, "/proc/meminfo"))
        processors = len(re.findall(r"^processor", await _text(rt, "/proc/cpuinfo"), re.M))
    is_small = total and int(total[1]) * 1024 <= limit
    expect(memory.strip() == str(limit) or is_small, "the memory limit is not in force")
    shares = f"{quota} {period}".split()
    is_one_cpu = len(shares) == 2 and shares[0] == shares[1]
    is_limited = is_one_cpu or processors == 1 or await _is_throttled(s)
    expect(is_limited, "the CPU limit is not in force")


async def _is_throttled(s: Subject) -> bool:
    """gVisor shows no CPU limit, so try one: with a quarter of a CPU, a loop mostly stands."""
    async with s.fresh(memory_gb=0.5, cpus=0.25, gpu=None) as rt:
        result = await rt.run(["python3", "-I", "-S", "-c", _SHARE_OF_TIME_RUNNING], timeout=60)
    if result.exit_code == 127:
        raise MissingProgram(
            "the kernel shows no CPU limit, and the image has no python3 to try it"
        )
    return result.ok and float(result.stdout) < 0.5


def _refusal(name: str, flag: Capability, *uses: Callable[[Subject], object]) -> Check:
    """A check that each use raises Unsupported, on a backend that does not declare the flag."""

    async def attempt(use: Callable[[Subject], object], s: Subject) -> None:
        if inspect.isawaitable(outcome := use(s)):
            await outcome

    async def body(s: Subject) -> None:
        for number, use in enumerate(uses, 1):
            message = str(await raises(Unsupported, attempt(use, s), f"use {number} of {flag}"))
            expect(flag in message, f"the refusal does not name {flag}")
            expect(s.rt.config.type in message, "the refusal does not name the backend")
        if flag is Capability.USER_SWITCHING:
            expect(not await exists(s.rt, "ran"), "something ran as the wrong user")

    return Check(name, needs=frozenset(), refuses=flag, programs=(), _body=body)


def _lingering(option: str) -> Callable[[Subject], object]:
    """A sandbox that lost the flag only at its start can have it with this option, or not start."""

    def use(s: Subject) -> object:
        if Capability.RECONNECT in s.fresh().capabilities:
            return s.rt.detach()
        options: dict[str, Any] = {option: 1}
        return s.fresh(**options)

    return use


def _connecting(s: Subject) -> object:
    """Where only this sandbox lacks the flag, `connect` serves the backend's others."""
    if Capability.RECONNECT in backend_class(s.rt.config.type).capabilities:
        return s.rt.detach()
    return connect(s.rt.config, s.rt.name)


REFUSALS = (
    _refusal("images_are_refused", Capability.TASK_IMAGES, lambda s: s.fresh(image="some-image")),
    _refusal(
        "other_users_are_refused",
        Capability.USER_SWITCHING,
        lambda s: s.rt.shell(": > ran", user=_OTHER_USER),
        lambda s: s.rt.spawn(["sh", "-c", ": > ran"], user=_OTHER_USER),
        lambda s: s.rt.start_job(["sh", "-c", ": > ran"], user=_OTHER_USER),
        lambda s: s.rt.write_text("ran", "", user=_OTHER_USER),
        lambda s: s.rt.read_bytes(".keep", user=_OTHER_USER),
        lambda s: s.rt.bind(user=_OTHER_USER),
    ),
    _refusal("exposing_is_refused", Capability.PORT_EXPOSURE, lambda s: s.rt.expose(8000)),
    _refusal(
        "compose_is_refused",
        Capability.COMPOSE,
        lambda s: s.fresh(compose="compose.yaml"),
        lambda s: s.rt.service("main"),
        lambda s: s.rt.services,
    ),
    _refusal(
        "reaching_the_host_is_refused", Capability.HOST_ACCESS, lambda s: s.rt.reach_host(8000)
    ),
    _refusal(
        "network_policies_are_refused",
        Capability.NETWORK_POLICY,
        lambda s: s.fresh(network=Network(allow=("example.com",))),
        lambda s: s.fresh(network=Network(block=("example.com",))),
        lambda s: s.rt.set_network("none"),
    ),
    _refusal(
        "limits_are_refused",
        Capability.RESOURCE_LIMITS,
        lambda s: s.fresh(cpus=1),
        lambda s: s.fresh(memory_gb=1),
        lambda s: s.fresh(disk_gb=1),
        lambda s: s.fresh(gpu="A100:2"),
    ),
    _refusal(
        "snapshots_are_refused",
        Capability.SNAPSHOTS,
        lambda s: s.rt.snapshot(),
        lambda s: s.rt.fork(1),
        lambda s: s.fresh(snapshot="some-id"),
    ),
    _refusal("terminals_are_refused", Capability.PTY, lambda s: s.rt.spawn(["true"], pty=True)),
    _refusal(
        "reconnecting_is_refused",
        Capability.RECONNECT,
        lambda s: s.rt.detach(),
        lambda s: s.rt.set_lifetime("1h"),
        _lingering("linger"),
        _lingering("keep_on_error"),
        _connecting,
    ),
)
