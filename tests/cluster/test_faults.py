"""Each fault is a typed error with the cluster's reason, and never an exit code."""

import asyncio

import pytest

import anyruntime as ar
from anyruntime.backends.kubernetes._client import ExecLink
from anyruntime.backends.kubernetes._pod import Pod

from ..support.cuts import resumes_of
from ..support.killing_python import check_only_own_pythons_die
from ..support.relay import Relay
from ..support.specs import BUSYBOX, DEBIAN
from ..support.waiting import started
from .cluster import POD, apply, kubectl, pods, soon

# An error that waited for this `response_timeout` would fail its test.
NEVER = 3600
ABSENT = "anyruntime-test:absent"
START_FAULTS = {
    "too_large": ({"cpus": 500}, "Unschedulable.*Insufficient cpu"),
    "no_gpu": ({"gpu": "A100"}, "Unschedulable"),
    "no_such_node": ({"node_selector": {"pool": "none"}}, "didn't match Pod's node affinity"),
    "absent_image": ({"image": ABSENT}, "absent could not be pulled: ErrImageNeverPull"),
    "absent_guest_image": ({"image": BUSYBOX, "guest_image": ABSENT}, "absent could not be pulled"),
    "no_python_to_lend": ({"image": BUSYBOX, "guest_image": BUSYBOX}, "python3"),
    "no_runtime_class": ({"runtime_class": "none"}, 'RuntimeClass "none" not found'),
    "misspelt_overlay": ({"pod_overlay": {"spec": {"hostnam": "a"}}}, "unknown field.*hostnam"),
}


@pytest.mark.parametrize(("options", "reason"), START_FAULTS.values(), ids=START_FAULTS)
async def test_a_start_that_cannot_succeed(options, reason):
    with pytest.raises(ar.StartFailed, match=reason):
        await ar.create(POD, schedule_timeout=0.5, **options).start()


async def test_a_start_over_quota(namespace):
    apply("v1", "ResourceQuota", "one", namespace.name, spec={"hard": {"pods": "1"}})
    counted = "--for=jsonpath={.status.used.pods}=0"
    kubectl("wait", "--namespace", namespace.name, counted, "resourcequota/one")
    spec = namespace.spec()
    async with ar.create(spec) as rt:
        with pytest.raises(ar.StartFailed, match=r"exceeded quota: one.*raise the quota"):
            await ar.create(spec, schedule_timeout=0.5).start()
        assert (await rt.run(["true"])).ok


async def test_a_namespace_that_the_role_does_not_cover():
    with pytest.raises(ar.AuthError, match=r"cannot create resource.*kubernetes-rbac"):
        await ar.create(POD, namespace="default").start()


async def test_a_cancelled_start_leaves_no_pod(namespace):
    rt = ar.create(namespace.spec(cpus=500, schedule_timeout=100))
    starting = asyncio.create_task(rt.start())
    await soon(lambda: pods(namespace.name))
    starting.cancel()
    with pytest.raises(asyncio.CancelledError):
        await starting
    assert pods(namespace.name) == []


async def resume(rt):
    """Leave the first stream behind, which alone tells the guest's exit code."""
    with resumes_of(rt) as resumes:
        await resumes.after(rt._link._carrier.close)


def evict(name):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    path = f"/api/v1/namespaces/sandboxes/pods/{name}/eviction"
    kubectl("create", "--raw", path, "--filename", "-", input=eviction)


def delete(name):
    kubectl("delete", "pod", name, "--wait=false")


@pytest.mark.parametrize(("end", "reason"), [(evict, "Eviction"), (delete, "was deleted")])
@pytest.mark.parametrize("is_resumed", [False, True])
async def test_a_pod_that_is_taken_away(end, reason, is_resumed):
    async with ar.create(POD, response_timeout=NEVER) as rt:
        running = await started(rt, "sleep 600")
        if is_resumed:
            await resume(rt)
        end(rt.name)
        with pytest.raises(ar.SandboxGone, match=reason) as gone:
            await running
        assert (gone.value.reason, await rt.alive()) == ("lost", False)


async def test_a_pod_that_its_node_evicts():
    async with ar.create(POD, disk_gb=0.005) as rt:
        with pytest.raises(ar.SandboxGone, match=r"Evicted.*ephemeral"):
            await rt.shell("head -c 20000000 /dev/zero > large; sleep 200")


@pytest.mark.parametrize("case", ["plain", "loses_exit_code", "resumed"])
async def test_out_of_memory(monkeypatch, case):
    if case == "loses_exit_code":  # That happens by chance: the API server reports a success.
        monkeypatch.setattr(ExecLink, "exit_code", 0)
    async with ar.create(POD, memory_gb=0.06, response_timeout=NEVER) as rt:
        if case == "resumed":
            await resume(rt)
        assert (await rt.run(["python3", "-c", "b'x' * 2**28"])).exit_code == 137
        assert await rt.alive()
        # Pages of a file in memory belong to no command, so in the end the guest is killed.
        with pytest.raises(ar.SandboxGone) as gone:
            await rt.write_bytes("/dev/shm/large", b"x" * 63 * 2**20)
        assert gone.value.reason == "out_of_memory"


@pytest.mark.parametrize("image", [DEBIAN, BUSYBOX], ids=["debian", "busybox"])
@pytest.mark.parametrize("has_other_init", [False, True])
async def test_killing_python_by_name_spares_the_pod(image, has_other_init):
    overlay = {"spec": {"shareProcessNamespace": has_other_init}}
    async with ar.create(POD, image=image, memory_gb=0.125, pod_overlay=overlay) as rt:
        await check_only_own_pythons_die(rt)


async def test_a_cut_during_the_start_is_not_blamed_on_the_image(namespace, monkeypatch):
    async def exec_and_cut(pod, argv, real=Pod.exec):
        link = await real(pod, argv)
        relay.cut()
        return link

    monkeypatch.setattr(Pod, "exec", exec_and_cut)
    async with Relay() as relay:
        with pytest.raises(ar.StartFailed, match="its stream was cut"):
            await ar.create(namespace.spec(server=relay.url)).start()
