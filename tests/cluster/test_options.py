"""The options that shape a container, with the behaviour that they have on Docker."""

import platform

import pytest

import anyruntime as ar

from ..support.specs import BUSYBOX
from .cluster import POD, WITH_SETTINGS, pod_of


async def output(rt, script, **options):
    return (await rt.shell(script, check=True, **options)).stdout.split()


async def test_memory_folders_hosts_and_platform():
    options = {
        "shm_gb": 0.25,
        "tmpfs": {"/scratch": "size=2m", "/scratch/deep": "", "/sealed": "ro"},
        "extra_hosts": {"my-db": "10.1.2.3", "six.test": "fd00::1"},
        "platform": platform.machine(),
    }
    async with ar.create(POD, user="nobody", **options) as rt:
        assert "kubernetes.io/arch" in pod_of(rt)["spec"]["nodeSelector"]
        sizes = await output(rt, "df --output=fstype,size -m /dev/shm /scratch | tail -n 2")
        assert sizes == ["tmpfs", "256", "tmpfs", "2"]
        assert await output(rt, "stat -c %a /dev/shm /scratch /scratch/deep") == ["1777"] * 3
        assert await output(rt, "cp /bin/echo /scratch && /scratch/echo ran") == ["ran"]
        assert "No space" in (await rt.shell("head -c 3M /dev/zero > /scratch/large")).stderr
        assert "Read-only" in (await rt.run(["touch", "/sealed/a"], user=0)).stderr
        found = await output(rt, "getent hosts my-db six.test")
        assert found == ["10.1.2.3", "my-db", "fd00::1", "six.test"]


async def test_a_platform_that_no_node_has():
    with pytest.raises(ar.StartFailed, match="didn't match Pod's node affinity"):
        await ar.create(POD, platform="linux/s390x", schedule_timeout=0.5).start()


@pytest.mark.parametrize(
    ("options", "workdir", "is_writable"),
    [
        ({}, "/app", False),
        ({"image": BUSYBOX, "workdir": "/new/folder"}, "/new/folder", False),
        ({"image": WITH_SETTINGS}, "/tmp", False),
        ({"restricted": True}, "/sandbox", False),
        ({"workdir": "/scratch/work", "user": "nobody"}, "/scratch/work", True),
    ],
    ids=["fallback", "named", "the_image_s", "restricted", "on_a_tmpfs"],
)
async def test_a_read_only_root(options, workdir, is_writable):
    async with ar.create(POD, read_only=True, tmpfs="/scratch", **options) as rt:
        assert await output(rt, "touch /scratch/a /dev/shm/a && pwd") == [workdir]
        assert "Read-only" in (await rt.run(["touch", "/tmp/a"])).stderr
        assert (await rt.run(["touch", "a"])).ok == is_writable


async def test_ulimits_bind_every_user():
    async with ar.create(POD, ulimits={"nofile": "100:200", "core": 0}) as rt:
        for user in ("root", "nobody"):
            limits = await output(rt, "ulimit -Sn; ulimit -Hn; ulimit -Hc", user=user)
            assert limits == ["100", "200", "0"]
    with pytest.raises(ar.Unsupported, match="nofile"):
        await ar.create(POD, ulimits={"nofile": 2**40}).start()
