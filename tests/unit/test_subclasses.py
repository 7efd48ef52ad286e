"""What becomes of a subclass's options, and of a helper sandbox's. Nothing is started."""

import pytest

import anyruntime as ar
from anyruntime._install.guest_python import helper_sandbox

TASK = {"image": "task", "user": "7", "workdir": "/w", "env": {"A": "b"}, "lifetime": 1}


def options_of(rt):
    config = helper_sandbox(rt, "lender").config
    return config.model_dump(include=config.model_fields_set - {"type", "image"})


@pytest.mark.parametrize(
    ("backend", "where", "task"),
    [
        (
            "docker",
            {"docker_context": "far", "oci_runtime": "runsc", "platform": "linux/arm64"},
            {"command": ["serve"], "ulimits": "fsize=1", "pids_limit": 3, "mounts": "/a:/b"},
        ),
        ("podman", {"podman_host": "unix:///a", "labels": {"a": "b"}}, {"tmpfs": "/usr"}),
        ("kubernetes", {"runtime_class": "gvisor", "namespace": "a"}, {"gpu": 8, "shm_gb": 9}),
        ("prime", {"region": "eu", "platform": "linux/arm64"}, {"volumes": "a:/b"}),
    ],
)
def test_a_helper_keeps_where_it_runs_and_nothing_of_the_task(backend, where, task):
    closed = {} if backend == "kubernetes" else {"network": "none"}
    assert options_of(ar.create(backend, **TASK, **where, **task)) == where | closed


def test_a_helper_s_amounts_suit_its_work():
    options = options_of(ar.create("kubernetes", cpus=64, memory_gb=0.02))
    assert options == {"cpus": 1, "memory_gb": 0.5}


def test_a_helper_keeps_the_engine_s_side_of_a_container_overlay():
    where = {"CgroupParent": "/evals", "UsernsMode": "host"}
    task = {"PortBindings": {"80/tcp": [{"HostPort": "8080"}]}, "pidsLimit": 2}
    overlay = {"Hostname": "task", "HostConfig": where | task}
    options = options_of(ar.create("docker", container_overlay=overlay))
    assert options["container_overlay"] == {"HostConfig": where}


def test_a_helper_is_of_the_user_s_subclass_if_that_takes_a_config():
    class FarConfig(ar.DockerConfig):
        tunnel: str

    class Far(ar.DockerRuntime):
        config_class = FarConfig

    class Fixed(ar.DockerRuntime):
        def __init__(self, image):
            super().__init__(ar.DockerConfig(image=image, docker_context="far"))

    helper = helper_sandbox(Far(FarConfig(tunnel="t")).bind(cwd="/"), "lender")
    assert (type(helper), helper.config.tunnel, helper.config.image) == (Far, "t", "lender")
    for rt in (Fixed("task"), ar.create("docker", compose="a.yaml", docker_context="far")):
        helper = helper_sandbox(rt, "lender")
        assert (type(helper), helper.config.docker_context) == (ar.DockerRuntime, "far")


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("subprocess", {"compose": "a.yaml"}),
        ("subprocess", {"network": "none"}),
        ("kubernetes", {"compose": "a.yaml"}),
        ("kubernetes", {"network": "none"}),
        ("podman", {"compose": "a.yaml"}),
    ],
)
def test_a_subclass_refuses_what_its_backend_lacks(backend, options):
    class Mine(ar.backend_class(backend)):
        pass

    with pytest.raises(ar.Unsupported, match=next(iter(options))):
        Mine(Mine.config_class(**options))


def test_a_mixin_leaves_the_capabilities_to_the_backend():
    class Traced(ar.Runtime):
        pass

    class Mine(Traced, ar.DockerRuntime):
        pass

    assert Mine.capabilities == ar.DockerRuntime.capabilities
