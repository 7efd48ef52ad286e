"""What becomes of pods whose harness is gone."""

import asyncio
import json
import os
import signal

import pytest

import anyruntime as ar

from ..support import cli
from ..support.waiting import allowing_for_load
from .cluster import phases, pods, running_containers, soon

HOLD = """
async def main():
    options = {"kubeconfig": os.environ["CONFIG"], "pull": "never", **%r}
    options["image"] = "anyruntime-test:debian"
    runtimes = [ar.create("kubernetes", **options) for _ in range(%d)]
    await asyncio.gather(*(rt.start() for rt in runtimes))
    await asyncio.gather(*(rt.start_job(["sleep", "600"]) for rt in runtimes))
    print("started")
    await asyncio.to_thread(sys.stdin.readline)
    try:
        await runtimes[0].run(["true"])
    except ar.SandboxError as error:
        print(type(error).__name__)
    await runtimes[0].stop()
asyncio.run(main())
"""
NEVER_CONNECT = """
from anyruntime.backends.kubernetes._pod import Pod
async def stall(*_):
    print("started")
    await asyncio.Event().wait()
Pod.exec = stall
"""


@pytest.fixture
def spec(namespace):
    return namespace.spec()


@pytest.fixture
def hold(namespace, spec, harness):
    """A harness whose pods are shown to be running.

    It ends before the namespace does, as its watchdog needs the namespace's role.
    """

    async def start(count=1, before="", **options):
        started = harness(before + HOLD % (options, count), CONFIG=str(spec.kubeconfig))
        assert await started.line() == "started"
        assert len(running_containers(namespace.name)) == count
        return started

    return start


def runtime(command, spec, *words):
    setting = f"kubeconfig={spec.kubeconfig}"
    return cli.runtime(command, "kubernetes", "--set", setting, *words).stdout.decode()


async def test_a_pod_ends_itself_and_gc_removes_it_alone(hold, namespace, spec):
    doomed = await hold(response_timeout=allowing_for_load(4))  # Its guest waits that out.
    (orphan,) = await ar.list_sandboxes(spec)
    async with ar.create(spec, labels={"task": "any text/é"}) as rt:
        await doomed.kill(helpers_too=True)
        await soon(lambda: sorted(phases(namespace.name)) == ["Running", "Succeeded"])
        listed = {found.name: found for found in await ar.list_sandboxes(spec)}
        states = {name: found.owner_state for name, found in listed.items()}
        assert states == {orphan.name: "dead", rt.name: "alive"}
        assert listed[rt.name].labels["task"] == "any text/é"
        shown = json.dumps(json.loads(runtime("ls", spec, "--json")))
        assert orphan.name in shown and rt.name in shown
        assert orphan.name in runtime("gc", spec)
        assert [pod["metadata"]["name"] for pod in pods(namespace.name)] == [rt.name]
        assert (await rt.run(["true"])).ok


async def test_the_watchdog_removes_the_pod(hold, namespace):
    await (await hold()).kill()
    await soon(lambda: not pods(namespace.name) and not running_containers(namespace.name))


async def test_a_pod_ends_itself_when_its_harness_goes_silent(hold, namespace):
    silent = await hold(orphan_timeout=5)
    await asyncio.sleep(6)
    assert running_containers(namespace.name), "it ended while its harness was only idle"
    os.kill(silent.pid, signal.SIGSTOP)
    await soon(lambda: phases(namespace.name) == ["Succeeded"])
    os.kill(silent.pid, signal.SIGCONT)
    print(file=silent.process.stdin, flush=True)
    assert await silent.line() in ("SandboxUnreachable", "SandboxGone")
    assert await silent.wait() == 0
    assert pods(namespace.name) == []


async def test_a_pod_ends_itself_when_its_harness_never_connects(hold, namespace):
    await hold(before=NEVER_CONNECT, orphan_timeout=8)
    await soon(lambda: phases(namespace.name) == ["Succeeded"])


@pytest.mark.alone
@pytest.mark.timeout(600)
async def test_50_pods_end_within_a_minute_of_a_sigkill(hold, namespace, spec):
    await (await hold(50)).kill(helpers_too=True)
    await soon(lambda: phases(namespace.name) == ["Succeeded"] * 50, seconds=60)
    assert running_containers(namespace.name) == []
    runtime("gc", spec)
    assert pods(namespace.name) == []
