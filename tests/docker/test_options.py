"""Options reach the engine and the kernel, or are refused."""

import asyncio
import json

import pytest

import anyruntime as ar

from ..support.specs import DOCKER

pytestmark = pytest.mark.docker

CONNECT = "import socket, sys; socket.create_connection((sys.argv[1], 8000), 2)"


async def test_mounts_are_read_only_by_default(tmp_path):
    (tmp_path / "f").write_text("host")
    mounts = [f"{tmp_path}:/ro", ar.Mount(source=tmp_path, target="/rw", read_only=False)]
    async with ar.create(DOCKER, mounts=mounts) as rt:
        assert await rt.read_text("/ro/f") == "host"
        with pytest.raises(OSError, match="Read-only"):
            await rt.write_text("/ro/f", "")
        await rt.write_text("/rw/f", "sandbox")
    assert (tmp_path / "f").read_text() == "sandbox"


async def test_a_missing_mount_is_named_and_not_created(tmp_path):
    with pytest.raises(ar.StartFailed, match=str(tmp_path / "none")):
        await ar.create(DOCKER, mounts=f"{tmp_path}/none:/m").start()
    assert not (tmp_path / "none").exists()


async def test_network_none_leaves_only_loopback(rt):
    routes = "tail -n+2 /proc/net/route"
    assert "eth0" in (await rt.shell(routes)).stdout
    async with ar.create(DOCKER, network="none") as closed:
        assert (await closed.shell(routes)).stdout == ""


async def test_sandboxes_cannot_reach_one_another(rt):
    async with (
        ar.create(DOCKER) as other,
        await rt.spawn(["python3", "-um", "http.server"]) as server,
    ):
        await anext(server.stdout)
        address = (await rt.run(["hostname", "-I"])).stdout.split()[0]
        assert (await rt.run(["python3", "-c", CONNECT, address])).ok
        assert "TimeoutError" in (await other.run(["python3", "-c", CONNECT, address])).stderr
        raw = "import socket; socket.socket(socket.AF_PACKET, socket.SOCK_RAW)"
        assert "PermissionError" in (await other.run(["python3", "-c", raw])).stderr


async def test_a_sandbox_has_its_network_from_the_first_command():
    for _ in range(5):
        async with ar.create(DOCKER) as rt:
            routes = await rt.read_text("/proc/net/route")
            assert "eth0\t00000000" in routes
            assert (await rt.read_text("/etc/hostname")).strip() in await rt.read_text("/etc/hosts")
            assert "nameserver" in await rt.read_text("/etc/resolv.conf")


@pytest.mark.alone
async def test_40_sandboxes_share_one_network(engine):
    runtimes = [ar.create(DOCKER, response_timeout=120) for _ in range(40)]
    try:
        await asyncio.gather(*(rt.start() for rt in runtimes))
        results = await asyncio.gather(*(rt.run(["hostname", "-I"]) for rt in runtimes))
        attached = [engine.api.inspect_container(rt.id)["NetworkSettings"] for rt in runtimes]
    finally:
        await asyncio.gather(*(rt.stop() for rt in runtimes))
    assert len({result.stdout for result in results}) == 40
    assert {tuple(settings["Networks"]) for settings in attached} == {("anyruntime",)}


async def test_labels_stay_text_and_variables_stay_out_of_the_engine(engine):
    labels = {"team": 'a "b",c=d\n$(x) é'}
    async with ar.create(DOCKER, env={"TOKEN": "s3cret"}, labels=labels, name="Org/task_") as rt:
        assert (await rt.shell("echo $TOKEN")).stdout == "s3cret\n"
        inspected = engine.api.inspect_container(rt.id)
    assert "s3cret" not in json.dumps(inspected)
    assert inspected["Config"]["Labels"]["team"] == labels["team"]
    assert inspected["HostConfig"]["LogConfig"]["Type"] == "none"
    assert inspected["Name"].startswith("/anyruntime-org-task-")


async def test_an_oci_runtime_is_passed_on(engine):
    async with ar.create(DOCKER, oci_runtime="io.containerd.runc.v2") as rt:
        used = engine.api.inspect_container(rt.id)["HostConfig"]["Runtime"]
    assert used == "io.containerd.runc.v2"


@pytest.mark.parametrize(("option", "value"), [("oci_runtime", "no-such"), ("cpus", 100_000)])
async def test_what_the_engine_lacks_is_refused_before_a_create(proxy, option, value):
    with pytest.raises(ar.Unsupported, match=option):
        await ar.create(DOCKER, docker_host=proxy.host, **{option: value}).start()
    assert proxy.seen("POST .*") == []


async def test_gpus_are_asked_for_and_their_absence_is_explained(proxy):
    with pytest.raises(ar.StartFailed, match=r"NVIDIA Container Toolkit|nvidia"):
        await ar.create(DOCKER, docker_host=proxy.host, gpu="A100:999").start()
    body = json.loads(proxy.seen("POST /containers/create")[0].body)
    assert body["HostConfig"]["DeviceRequests"] == [{"Count": 999, "Capabilities": [["gpu"]]}]


async def test_the_model_of_a_gpu_is_checked(derive, monkeypatch):
    """The engine has no GPU, so it is asked for none, and a script stands in for nvidia-smi."""
    monkeypatch.setattr(ar.DockerConfig, "_gpu_request", lambda self: (self.gpu, 0))
    image = derive(files={"/usr/local/bin/nvidia-smi": "#!/bin/sh\necho NVIDIA A100-SXM4\n"})
    async with ar.create(DOCKER, image=image, gpu="A100", network="none") as rt:
        assert await rt.alive()
    with pytest.raises(ar.StartFailed, match="NVIDIA A100-SXM4, not A10"):
        await ar.create(DOCKER, image=image, gpu="A10", network="none").start()
