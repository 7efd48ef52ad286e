"""Pods that outlive their harness. All of it runs under the shipped role."""

import asyncio
import os
import signal

import pytest

import anyruntime as ar

from ..support import lingering
from ..support.cuts import resumes_of
from ..support.specs import BUSYBOX, DEBIAN
from ..support.waiting import allowing_for_load, have_ended, until
from .cluster import kubectl, phases, pods, running_containers, soon

GUEST = "$PPID"  # Of a command's shell.


@pytest.fixture
def spec(namespace):
    return namespace.spec()


@pytest.mark.parametrize(
    ("image", "restricted"),
    [
        (DEBIAN, False),
        (DEBIAN, True),
        pytest.param(BUSYBOX, False, marks=pytest.mark.slow),
        pytest.param(BUSYBOX, True, marks=pytest.mark.slow),
    ],
)
async def test_another_process_carries_on(namespace, harness, image, restricted):
    if restricted:
        label = "pod-security.kubernetes.io/enforce=restricted"
        kubectl("label", "namespace", namespace.name, label)
    await lingering.check_another_process_carries_on(harness, namespace.spec(image=image))
    await soon(lambda: not running_containers(namespace.name))


async def test_an_unclaimed_pod_goes_when_linger_ends(namespace, harness):
    spec = namespace.spec(response_timeout=allowing_for_load(4))  # The guest first waits that out.
    await lingering.check_unclaimed_ones_go(harness, spec)
    assert pods(namespace.name) == []


async def test_a_suspended_harness_leaves_the_pod_to_its_new_owner(namespace, spec, harness):
    options = {"linger": 600, "orphan_timeout": allowing_for_load(5)}
    old, name, job = await lingering.held_by_another_process(harness, spec, **options)
    os.kill(old.pid, signal.SIGSTOP)

    async def as_owner():
        rt = await ar.connect(spec, name)
        if not rt.is_owner:
            await rt.stop()
            await asyncio.sleep(0.5)
        return rt.is_owner and rt

    async with await until(as_owner) as rt:
        os.kill(old.pid, signal.SIGCONT)
        print(file=old.process.stdin, flush=True)
        assert await old.line() in ("SandboxUnreachable", "SandboxGone")
        assert await old.wait() == 0
        assert phases(namespace.name) == ["Running"]
        assert not await have_ended(rt, job)
    assert pods(namespace.name) == []
    await lingering.until_removed(spec, name)


async def test_a_visitor_ends_with_the_pod_and_cannot_prolong_it(spec):
    async with ar.create(spec) as owner:
        visitor = await ar.connect(spec, owner.name)
        with pytest.raises(ar.Unsupported, match="visitor"):
            await visitor.set_lifetime(600)
        await owner.write_text("note", "hello")
        assert await visitor.read_text("note") == "hello"
        sleeping = await visitor.spawn(["sleep", "600"])
    async with visitor:
        with pytest.raises(ar.SandboxGone):
            await sleeping.wait()


async def test_a_failed_block_keeps_its_pod(namespace, spec):
    with pytest.raises(ZeroDivisionError) as caught:
        async with ar.create(spec, keep_on_error=600) as failed:
            await failed.write_text("evidence", "hello")
            raise ZeroDivisionError
    assert f"runtime attach {failed.name} --on kubernetes" in caught.value.__notes__[0]
    async with await ar.connect(spec, failed.name) as rt:
        assert (rt.is_owner, await rt.read_text("evidence")) == (True, "hello")
    assert pods(namespace.name) == []
    await lingering.until_removed(spec, rt.name)


async def test_the_command_line_debugs_a_failure(namespace, spec, tmp_path):
    await lingering.check_the_command_line_debugs_a_failure(spec, tmp_path)
    assert pods(namespace.name) == []


async def test_a_lifetime_is_moved_both_ways(spec):
    async with ar.create(spec, lifetime=(first := allowing_for_load(3))) as rt:
        await rt.set_lifetime(600)
        with resumes_of(rt) as resumes:
            await resumes.after(rt._link._carrier.close)
        assert (await rt.run(["sleep", str(first + 2.5)])).ok  # That is past our own grace too.
        await rt.set_lifetime(0.3)
        with pytest.raises(ar.SandboxGone) as gone:
            while True:  # A harness that is writing may miss the guest's last words.
                await rt.write_bytes("file", bytes(2**22))
        assert gone.value.reason == "lifetime"


async def test_a_guest_that_is_kept_stopped_still_ends_its_pod(namespace, spec):
    options = {"orphan_timeout": allowing_for_load(5), "response_timeout": 3600}
    async with ar.create(spec, **options) as rt:
        with pytest.raises(ar.SandboxGone):
            await rt.shell(f"while kill -STOP {GUEST}; do sleep 0.05; done")
        assert not running_containers(namespace.name)


PLANT = """
printf '#!/bin/sh\\ntouch /tmp/ran\\n' > /tmp/python3 && chmod +x /tmp/python3
for module in sitecustomize select _socket; do echo 'open("/tmp/ran", "w")' > /tmp/$module.py; done
"""


@pytest.mark.parametrize("image", [DEBIAN, BUSYBOX], ids=["debian", "busybox"])
async def test_an_ordinary_user_gains_nothing_through_the_door(namespace, image):
    variables = {"PATH": "/tmp:/usr/local/bin:/usr/bin:/bin", "PYTHONPATH": "/tmp"}
    env = [{"name": name, "value": value} for name, value in variables.items()]
    overlay = {"spec": {"containers": [{"name": "sandbox", "workingDir": "/tmp", "env": env}]}}
    spec = namespace.spec(image=image, pod_overlay=overlay)
    async with ar.create(spec, linger=600, user="1234", env={"SECRET": "hunter2"}) as rt:
        await rt.shell(PLANT + "python3 && rm /tmp/ran", check=True)
        with resumes_of(rt) as resumes:
            await resumes.after(rt._link._carrier.close)
        async with await ar.connect(spec, rt.name):
            await lingering.check_the_door_is_roots(rt)
            seen = await rt.shell("cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ")
            assert "hunter2" in seen.stdout and rt._secret.door_key not in seen.stdout
        assert not (await rt.shell("test -e /tmp/ran")).ok
