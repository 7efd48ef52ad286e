"""The capability matrix, under the shipped role."""

import pytest

import anyruntime as ar
from anyruntime.testing import CHECKS

from ..support.specs import BUSYBOX, DEBIAN
from .cluster import POD, kubectl, pod_of

pytestmark = pytest.mark.timeout(900)


async def run_checks(rt, subtests):
    chosen = [check for check in CHECKS if not check.skip_reason(rt.capabilities)]
    assert chosen
    for check in chosen:
        with subtests.test(check.name):
            await check._run_in(rt)


@pytest.mark.parametrize("image", [DEBIAN, BUSYBOX], ids=["debian", "busybox"])
async def test_every_check(image, subtests):
    async with ar.create(POD, image=image) as rt:
        assert rt.capabilities == ar.KubernetesRuntime.capabilities
        assert ("initContainers" in pod_of(rt)["spec"]) == (image == BUSYBOX)
        await run_checks(rt, subtests)


async def test_every_check_under_the_restricted_standard(namespace, subtests):
    kubectl("label", "namespace", namespace.name, "pod-security.kubernetes.io/enforce=restricted")
    spec = namespace.spec()
    with pytest.raises(ar.Unsupported, match="user_switching"):
        await ar.create(spec, require={"user_switching"}).start()
    with pytest.raises(ar.StartFailed, match="violates PodSecurity"):
        await ar.create(spec, restricted=False).start()
    async with ar.create(spec, image=BUSYBOX) as rt:
        assert (await rt.shell("id -u && touch file")).stdout == "65534\n"
    async with ar.create(spec) as rt:
        assert ar.KubernetesRuntime.capabilities - rt.capabilities == {"user_switching"}
        await run_checks(rt, subtests)
