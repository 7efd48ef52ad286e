import json
import shutil
import subprocess

import pytest
from kubernetes_asyncio.config import incluster_config

import anyruntime as ar

from ..support.cuts import resumes_of
from ..support.relay import Proxy
from .cluster import POD, STATE, apply, kubectl, pod_of, pods, soon, write_kubeconfig

PLUGIN = """printf '{"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential",
"status": {"token": "%s"}}' "$(cat "$0")"
"""


def is_accepted(kubeconfig):
    command = ["kubectl", "--kubeconfig", kubeconfig, "get", "pods"]
    return subprocess.run(command, capture_output=True).returncode == 0


async def test_tokens_are_renewed_under_running_sandboxes(namespace, tmp_path, monkeypatch):
    """From a file, from a plugin and in a pod. Each stop needs the new token."""
    apply("v1", "Secret", "lease", namespace.name)
    old = namespace.token("--bound-object-kind=Secret", "--bound-object-name=lease")
    (token := tmp_path / "token").write_text(old)
    (tmp_path / "namespace").write_text(namespace.name)
    shutil.copy(f"{STATE}/ca.crt", tmp_path)
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(token))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(tmp_path / "ca.crt"))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "6443")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("KUBECONFIG")
    plugin = {
        "apiVersion": "client.authentication.k8s.io/v1",
        "command": "sh",
        "args": ["-c", PLUGIN, str(token)],
    }
    specs = [namespace.spec({"tokenFile": str(token)}), namespace.spec({"exec": plugin}), POD]
    stale = namespace.spec({"token": old})
    assert is_accepted(stale.kubeconfig)

    async with ar.create(specs[0]), ar.create(specs[1]), ar.create(specs[2]) as rt:
        token.write_text(namespace.token())
        kubectl("delete", "secret", "lease", "--namespace", namespace.name)
        await soon(lambda: not is_accepted(stale.kubeconfig))
        for spec in specs:
            assert len(await ar.list_sandboxes(spec)) == 3
        assert (await rt.run(["true"])).ok
        with pytest.raises(ar.AuthError, match="401") as refused:
            await ar.create(stale).start()
        assert old not in str(refused.value)
    assert pods(namespace.name) == []


async def test_a_named_context(namespace, tmp_path):
    path = write_kubeconfig(tmp_path / "config", {"token": namespace.token()}, "default")
    content = json.loads(path.read_text())
    other = {**content["contexts"][0]["context"], "namespace": namespace.name}
    content["contexts"].append({"name": "other", "context": other})
    path.write_text(json.dumps(content))
    async with ar.create(POD, kubeconfig=path, context="other") as rt:
        assert pod_of(rt)["metadata"]["namespace"] == namespace.name
        with pytest.raises(ar.AuthError, match='namespace "default"'):
            await ar.list_sandboxes(POD, kubeconfig=path)
    with pytest.raises(ar.BackendUnavailable, match="misspelt"):
        await ar.create(POD, kubeconfig=path, context="misspelt").start()
    assert json.loads(path.read_text()) == content


async def test_a_client_certificate():
    async with ar.create(POD, kubeconfig=f"{STATE}/admin.kubeconfig") as rt:
        assert (await rt.run(["true"])).ok


async def test_a_kubeconfig_that_impersonates(namespace):
    """The admin acts as a user whom only the second group lets in."""
    binding = ("rolebinding", "team", "--role=anyruntime", "--group=team")
    kubectl("create", *binding, "--namespace", namespace.name)
    admin = {"client-certificate": f"{STATE}/cert.pem", "client-key": f"{STATE}/key.pem"}
    with pytest.raises(ar.AuthError, match='User "ann" cannot create'):
        await ar.create(namespace.spec({**admin, "as": "ann"})).start()
    with pytest.raises(ar.AuthError, match=r"cannot impersonate.*`as`"):
        await ar.create(namespace.spec({"token": namespace.token(), "as": "ann"})).start()
    with pytest.raises(ar.BackendUnavailable, match="need `as`"):
        await ar.create(namespace.spec({**admin, "as-groups": ["team"]})).start()

    extra = {"example.com/scope": ["a", "b"]}
    ann = {"as": "ann", "as-uid": "7", "as-groups": ["other", "team"], "as-user-extra": extra}
    async with ar.create(namespace.spec({**admin, **ann})) as rt:
        review = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
        path = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
        seen = (await rt._client.call("POST", path, 60, review))["status"]["userInfo"]
    groups = ["other", "team", "system:authenticated"]
    assert seen == {"username": "ann", "uid": "7", "groups": groups, "extra": extra}


async def test_https_proxy_and_no_proxy(namespace, monkeypatch):
    """The node's own address stands for a far one, as no proxy is used for the loopback."""
    spec = namespace.spec(server="https://10.200.0.1:6443")
    monkeypatch.setenv("NO_PROXY", "example.com")
    async with Proxy() as proxy, Proxy(status=407) as refusing:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("https://", "http://ann:secret@"))
        async with ar.create(spec) as rt:
            assert (await rt.run(["true"])).ok
            assert proxy.asked[0].startswith("CONNECT 10.200.0.1:6443 ")
            assert "Proxy-Authorization: Basic YW5uOnNlY3JldA==" in proxy.asked[0]
            tunnels = len(proxy.asked)
            with resumes_of(rt) as resumes:  # The stream goes through it, and so does the next.
                await resumes.after(proxy.cut)
            assert len(proxy.asked) > tunnels

        for scheme, cause in (("http", "the proxy said 407"), ("socks5", "SOCKS")):
            monkeypatch.setenv(
                "HTTPS_PROXY", refusing.url.replace("https://", f"{scheme}://a:secret@")
            )
            with pytest.raises(ar.BackendUnavailable, match=cause) as caught:
                await ar.list_sandboxes(spec)
            assert "secret" not in str(caught.value)
        monkeypatch.setenv("NO_PROXY", "example.com, 10.200.0.0/16")
        assert await ar.list_sandboxes(spec) == []
