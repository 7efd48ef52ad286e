"""The Kubernetes backend's decisions that need no cluster."""

import pytest

import anyruntime as ar
from anyruntime._channel.upstream import proxy_from_environment
from anyruntime.backends.kubernetes import _status as status

ARM_NODES = {"kubernetes.io/arch": "arm64"}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"tmpfs": "/a:size=1m,noexec"}, "'tmpfs'.*at /a.*'noexec'"),
        ({"tmpfs": "/a:mode=700"}, "'tmpfs'.*'mode=700'"),
        ({"tmpfs": "/dev/shm", "shm_gb": 1}, "either shm_gb or a tmpfs"),
        ({"extra_hosts": "me:host-gateway"}, "no 'host-gateway'"),
        ({"extra_hosts": "my_db:10.0.0.1"}, "'my_db' is not a DNS name"),
        ({"extra_hosts": "a:::1", "pod_overlay": {"spec": {"hostAliases": []}}}, "hostAliases"),
        ({"platform": "linux/arm/v7"}, "variant of linux/arm/v7"),
        ({"platform": "amd64", "node_selector": ARM_NODES}, "contradicts 'arm64' in node_sel"),
        ({"platform": "amd64", "pod_overlay": {"spec": {"nodeSelector": ARM_NODES}}}, "contradic"),
        ({"container_overlay": {"Hostname": "a"}}, "Use pod_overlay"),
        ({"build_target": "test"}, "cannot honour 'build_target'"),
    ],
)
def test_what_a_pod_cannot_give_is_refused_up_front(options, reason):
    with pytest.raises(ar.ConfigError, match=reason):
        ar.create("kubernetes", **options)


@pytest.mark.parametrize(
    ("host", "no_proxy", "is_direct"),
    [
        ("api.example.com", "", False),
        ("api.example.com", "*", True),
        ("api.example.com", "other.test, Example.com ,", True),
        ("api.example.com", "*.example.com", True),
        ("api.example.com", ".api.example.com,ample.com", False),
        ("api.example.com:6443", "api.example.com:6443", True),
        ("api.example.com", "api.example.com:6443", False),
        ("10.1.2.3:6443", "10.0.0.0/8", True),
        ("10.1.2.3:6443", "10.1.2.3:6443", True),
        ("10.1.2.3", "10.2.0.0/16,fd00::/8", False),
        ("[fd00::1]:6443", "fd00::/8", True),
        ("[fd00::1]:6443", "[fd00::1]:6443", True),
        ("127.0.0.1:6443", "", True),
        ("localhost", "", True),
    ],
)
def test_no_proxy(host, no_proxy, is_direct):
    environ = {"https_proxy": " proxy.test:3128 ", "HTTP_PROXY": "other", "NO_PROXY": no_proxy}
    expected = None if is_direct else "http://proxy.test:3128"
    assert proxy_from_environment(f"https://{host}", environ) == expected


def pod(state, reason, message):
    state = {state: {"reason": reason, "message": message}}
    container = {"name": "sandbox", "image": "r.test/unauthorized:1", "state": state}
    return {"metadata": {}, "status": {"containerStatuses": [container]}}


def test_crun_s_words_for_a_missing_program():
    said = "container create failed: executable file `python3` not found in $PATH"
    assert status.lacks_program(pod("waiting", "CreateContainerError", said), "python3")
    assert not status.lacks_program(pod("waiting", "CreateContainerError", "no room"), "python3")


@pytest.mark.parametrize(
    ("cause", "is_final"),
    [
        ("r.test/unauthorized:1: not found", True),
        ("unexpected status from HEAD request: 401 Unauthorized", True),
        ("reading manifest 1 in r.test/unauthorized: manifest unknown", True),
        ("reading manifest 1 in r.test/unauthorized: 502 Bad Gateway", False),
        ("dial tcp: i/o timeout", False),
        ("pull QPS exceeded", False),
    ],
)
def test_only_a_refusal_ends_the_first_pull(cause, is_final):
    failed = pod("waiting", "ErrImagePull", f'failed to pull "r.test/unauthorized:1": {cause}')
    assert bool(status.start_failure(failed)) == is_final
