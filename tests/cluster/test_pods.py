"""What a pod is made of, and what runs on top of one."""

import asyncio
import json
import os
from contextlib import AsyncExitStack, suppress

import pytest
from mcp import Client

import anyruntime as ar
from anyruntime.backends.kubernetes._client import Client as ApiClient
from anyruntime.backends.kubernetes._client import ExecLink
from anyruntime.backends.kubernetes._credentials import Source

from ..support import packages
from ..support.specs import BUSYBOX, DEBIAN
from .cluster import POD, RUNTIMES, WITH_SETTINGS, apply, kubectl, pod_of, pods, soon


async def test_the_images_user_folder_and_variables_hold():
    async with ar.create(POD, image=WITH_SETTINGS) as rt:
        result = await rt.shell("echo $(id -u) $PWD $FROM_IMAGE $PATH")
        assert result.stdout == "1234 /tmp yes /bin\n"
        assert (await rt.run(["id", "-u"], user="0")).stdout == "0\n"


async def test_the_cluster_holds_no_secret_and_the_pod_no_token():
    secret = os.urandom(8).hex()
    options = {"image": DEBIAN, "pull": "never", "env": {"KEY": secret}}
    async with ar.create(RUNTIMES / "kubernetes.toml", **options) as rt:
        assert (await rt.shell("echo $KEY; echo $KEY >&2")).stdout == f"{secret}\n"
        assert secret not in json.dumps(pod := pod_of(rt))
        assert kubectl("logs", rt.name) == ""
        assert "volumes" not in pod["spec"]
        assert "serviceaccount" not in await rt.read_text("/proc/mounts")


async def test_options_reach_the_pod(namespace):
    apply("node.k8s.io/v1", "RuntimeClass", "plain", handler="runc")
    toleration = {"key": "sandboxes", "operator": "Exists", "effect": "NoSchedule"}
    mount = {"name": "extra", "mountPath": "/extra"}
    overlay = {
        "metadata": {"labels": {"team": "rl"}},
        "spec": {
            "volumes": [{"name": "extra", "emptyDir": {}}],
            "containers": [{"name": "sandbox", "volumeMounts": [mount]}],
        },
    }
    spec = namespace.spec(
        node_selector={"kubernetes.io/hostname": "node1"},
        tolerations=[toleration],
        runtime_class="plain",
        pull_secrets=["registry"],
        pod_overlay=overlay,
        labels={"team.example.com/job": "7", "empty": "", "Not.DNS/a": "b", "note": "two words"},
    )
    async with ar.create(spec) as rt:
        pod = pod_of(rt)
        assert " /extra " in await rt.read_text("/proc/mounts")
    labels = {"team": "rl", "team.example.com/job": "7", "empty": "", "anyruntime.name": rt.name}
    assert pod["metadata"]["labels"] == labels
    assert pod["metadata"]["annotations"]["karpenter.sh/do-not-disrupt"] == "true"
    assert pod["spec"]["nodeSelector"] == {"kubernetes.io/hostname": "node1"}
    assert toleration in pod["spec"]["tolerations"]
    assert pod["spec"]["runtimeClassName"] == "plain"
    assert pod["spec"]["imagePullSecrets"] == [{"name": "registry"}]


async def test_a_gpu_is_asked_for(namespace):
    """The node has none, so the pod waits."""
    rt = ar.create(namespace.spec(gpu="A100:2", schedule_timeout=100))
    starting = asyncio.create_task(rt.start())
    await soon(lambda: pods(namespace.name))
    spec = pod_of(rt)["spec"]
    starting.cancel()
    with suppress(asyncio.CancelledError):
        await starting
    assert spec["nodeSelector"] == {"nvidia.com/gpu.product": "A100"}
    assert spec["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "2"}


async def test_a_session_outlives_a_timeout():
    async with ar.create(POD) as rt, await rt.session() as session:
        await session.run("kept=yes")
        with pytest.raises(ar.CommandTimeout):
            await session.run("sleep 600", timeout=0.3)
        assert (await session.run("echo $kept")).stdout == "yes\n"


async def test_a_pool_lends_prepared_pods():
    async def prepare(rt):
        await rt.write_text("prepared", rt.name)

    async with ar.Pool(POD, size=2, setup=prepare) as pool:
        names = set()
        for _ in range(3):
            async with pool.acquire() as rt:
                names.add(await rt.read_text("prepared"))
    assert len(names) == 3


@pytest.mark.parametrize("restricted", [False, True])
async def test_an_mcp_server_is_installed_and_served(restricted, tmp_path, monkeypatch):
    for name, value in packages.offline_uv(tmp_path).items():
        monkeypatch.setenv(name, value)
    toolbox = packages.make_server(tmp_path)
    async with (
        ar.create(POD, restricted=restricted) as rt,
        ar.mcp.serve(rt, toolbox, ["toolbox", "{port}"]) as server,
        Client(server.url) as client,
    ):
        answer = await client.call_tool("shell", {"script": "cat /etc/hostname"})
        assert answer.content[0].text.strip() == rt.name


async def test_an_install_s_helper_pod_runs_where_the_user_s_do(namespace, tmp_path, monkeypatch):
    """The quota lets in no pod of the default class, and the rest would break the helper."""
    for name, value in packages.offline_uv(tmp_path).items():
        monkeypatch.setenv(name, value)
    apply("scheduling.k8s.io/v1", "PriorityClass", "rollouts", value=1)
    others = {"scopeName": "PriorityClass", "operator": "NotIn", "values": ["rollouts"]}
    quota = {"hard": {"pods": "0"}, "scopeSelector": {"matchExpressions": [others]}}
    apply("v1", "ResourceQuota", "none", namespace.name, spec=quota)
    own = {"name": "sandbox", "image": BUSYBOX, "env": [{"name": "PATH", "value": "/bin:/none"}]}
    overlay = {"spec": {"priorityClassName": "rollouts", "containers": [own]}}
    spec = namespace.spec(image=BUSYBOX, read_only=True, tmpfs="/var/lib", pod_overlay=overlay)
    async with ar.create(spec) as rt:
        installed = await ar.mcp.install(rt, packages.make_project(tmp_path / "tool", "print(7)"))
        assert (await rt.run(installed.command(["tool"]))).stdout == "7\n"
        with pytest.raises(ar.StartFailed, match="exceeded quota"):
            await ar.create(namespace.spec(schedule_timeout=0.5)).start()


async def test_a_client_with_120_streams_open_still_starts_a_pod():
    """The node has no room for so many pods, so the streams go to one."""

    async def close(link):
        link.close()
        await asyncio.wait([link.sending])

    source = Source.find(None, None)
    async with ar.create(POD) as rt, ApiClient.using(source) as client, AsyncExitStack() as stack:
        assert client is rt._client
        path, links = f"/api/v1/namespaces/sandboxes/pods/{rt.name}", []
        for _ in range(120):
            links.append(ExecLink(await client.exec(path, 60, "sandbox", ["cat"])))
            stack.push_async_callback(close, links[-1])
        async with ar.create(POD) as other:
            assert (await other.run(["true"])).ok
        for link in links:
            link.write(b"x")
            assert await link.read() == b"x"
