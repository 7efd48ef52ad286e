"""A pod's stream outlasts its cuts, and no cut leaves a pod behind."""

import asyncio
from contextlib import suppress

import pytest

import anyruntime as ar

from ..support.cuts import resumes_of, work_through_cuts
from ..support.relay import Relay
from ..support.waiting import allowing_for_load, started
from .cluster import POD, phases, pods, restart, running_containers, soon

WAIT_FOR_GO = "echo >> runs; echo before; until [ -e go ]; do sleep 0.05; done; wc -l < runs"


@pytest.fixture
async def relay():
    async with Relay() as relay:
        yield relay


@pytest.fixture
def spec(namespace, relay):
    return namespace.spec(server=relay.url)


@pytest.mark.timeout(600)
async def test_all_work_is_exact_through_200_cuts(spec, relay, tmp_path):
    async with ar.create(spec) as rt:
        await work_through_cuts(rt, relay.cut, tmp_path)


@pytest.mark.alone
@pytest.mark.parametrize("program", ["kube-apiserver", "kubelet"])
async def test_a_command_finishes_through_a_restart(program):
    async with ar.create(POD, response_timeout=120) as rt:
        running = await started(rt, WAIT_FOR_GO)
        with resumes_of(rt) as resumes:
            await resumes.after(lambda: restart(program))
        await rt.write_text("go", "")
        assert (await running).stdout == "before\n1\n"


async def test_a_stream_that_goes_silent_heals(spec, relay):
    async with ar.create(spec, response_timeout=allowing_for_load(8)) as rt:
        running = await started(rt, WAIT_FOR_GO)
        # A firewall that forgets the stream also forgets the client's idle connections.
        await asyncio.gather(*(ar.list_sandboxes(spec) for _ in range(8)))
        with resumes_of(rt) as resumes:
            relay.silence()
            await rt.write_text("go", "")
        assert ((await running).stdout, resumes.count) == ("before\n1\n", 1)
        relay.cut()


async def test_a_long_cut_is_unreachable_and_the_pod_ends_itself(namespace, spec, relay):
    async with ar.create(spec, response_timeout=allowing_for_load(4)) as rt:
        running = await started(rt, "sleep 600")
        relay.is_down = True
        relay.cut()
        with pytest.raises(ar.SandboxUnreachable):
            await running
        await soon(lambda: phases(namespace.name) == ["Succeeded"])
        relay.is_down = False
        with suppress(ar.RemovalFailed):  # It may report the try that was under way.
            await rt.stop()
    assert pods(namespace.name) == []


@pytest.mark.parametrize("linger", [None, 600])
async def test_a_cut_during_the_stop_leaves_nothing(namespace, spec, relay, linger):
    rt = await ar.create(spec, linger=linger).start()
    assert running_containers(namespace.name)
    relay.cut()
    stopping = asyncio.create_task(rt.stop())
    for _ in range(3):  # The client gives up on a request after five.
        await asyncio.sleep(0.01)
        relay.cut()
    await stopping
    assert pods(namespace.name) == []
    await soon(lambda: not running_containers(namespace.name))


@pytest.mark.parametrize("is_set_up", [False, True])
async def test_a_cut_during_the_start_leaves_nothing(namespace, spec, relay, is_set_up):
    class Cut(ar.KubernetesRuntime):
        async def _greet_guest(self, connection):
            if not is_set_up:
                relay.cut()
            answer = await super()._greet_guest(connection)
            relay.cut()
            return answer

    rt = Cut(ar.create(spec, linger=600).config)
    if is_set_up:
        async with rt:
            assert (await rt.run(["true"])).ok
    else:
        with pytest.raises((ar.StartFailed, ar.SandboxUnreachable), match="its stream was cut"):
            await rt.start()
    assert pods(namespace.name) == []
